"""The states that samplers and map-style datasets keep themselves, when things go wrong."""

import signal

import pytest

from tests.stored import Remembering, Rotating
from tests.support import lists, make

SEEDED = {"seed": 0}


class Versioned(Remembering):
    def load_state_dict(self, state):
        self.given = state["given"]
        raise ValueError("another version of the data")


class Frozen(Rotating):
    epoch = 0

    def set_epoch(self, epoch):
        raise ValueError("another version of the data")


@pytest.mark.parametrize(("dataset", "sampler"), [(Versioned, Rotating), (Remembering, Frozen)])
def test_a_load_that_fails_changes_nothing(dataset, sampler):
    saved, loader, untouched = (make(dataset(12), 2, sampler=sampler()) for _ in range(3))
    list(saved)
    next(iter(saved))
    state = saved.state_dict()
    with pytest.raises(ValueError, match="another version"):
        loader.load_state_dict(state)
    assert loader.state_dict() == untouched.state_dict()
    assert lists(loader) == lists(untouched)


def with_a_typo(cls):
    return type(f"Broken{cls.__name__}", (cls,), {"state_dict": lambda self: self.levl})


BROKEN = {
    "sampler": lambda: (range(12), {"sampler": with_a_typo(Rotating)()}),
    "dataset": lambda: (with_a_typo(Remembering)(12), {}),
    "stream": lambda: (with_a_typo(Counting)(), {}),
}


@pytest.mark.fork
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", BROKEN)
@pytest.mark.filterwarnings("error")
def test_an_error_from_a_users_state_dict_is_told_when_the_state_is_saved(name, workers):
    dataset, arguments = BROKEN[name]()
    loader = make(dataset, 2, num_workers=workers, options=SEEDED, **arguments)
    batches = iter(loader)
    next(batches)
    with pytest.warns(UserWarning, match=r"Broken.*state_dict\(\) raised .*levl"):
        loader.state_dict()


@pytest.mark.parametrize("cls", [Remembering, Counting])
def test_a_signal_handlers_exception_in_a_users_state_dict_is_raised(cls):
    def handler(*_):
        raise TimeoutError

    members = {"state_dict": lambda self: signal.raise_signal(signal.SIGUSR1)}
    slow = type("Slow", (cls,), members)
    dataset = slow(12) if cls is Remembering else slow()
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError):
            make(dataset, 2).state_dict()
    finally:
        signal.signal(signal.SIGUSR1, before)
