"""The states that samplers and map-style datasets keep themselves, when things go wrong."""

import itertools
import os
import random
import signal
import time
from types import SimpleNamespace

import pytest
import torch
from torch.utils import data

from tests.stored import Counting, Remembering, Rotating
from tests.support import Calls, eventually, is_running, lists, make, through_a_file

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
@pytest.mark.filterwarnings("error::UserWarning")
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


class Buckets(data.Sampler):
    """As lhotse's do, it makes its generator as it starts, and loading a state starts it."""

    epoch = given = 0
    is_loaded = False

    def set_epoch(self, epoch):
        if epoch != self.epoch:
            self.given = 0
            self.is_loaded = False
        self.epoch = epoch

    def __iter__(self):
        if not self.is_loaded:
            self.rng = random.Random(self.epoch)
            self.left = list(range(12))
            self.given = 0
        return self

    def __next__(self):
        self.is_loaded = False
        if not self.left:
            raise StopIteration
        self.given += 1
        return SimpleNamespace(rows=[self.left.pop(self.rng.randrange(len(self.left)))])

    def state_dict(self):
        return {"epoch": self.epoch, "given": self.given}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]
        self.is_loaded = False
        iter(self)
        for _ in range(state["given"]):
            next(self)
        self.is_loaded = True


def by_groups(sampler, **options):
    return make(Calls(12, lambda group: group.rows[0]), None, sampler=sampler, options=options)


@pytest.mark.parametrize("stop", [0, 1, 5])
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_sampler_that_makes_its_generator_as_it_starts_resumes_in_a_later_epoch(stop):
    first, second = (by_groups(Buckets(), **SEEDED) for _ in range(2))
    list(first)
    batches = iter(first)
    list(itertools.islice(batches, stop))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert [list(second), list(second)] == [list(batches), list(first)]


def test_another_order_of_a_samplers_own_objects_is_noticed():
    groups = [SimpleNamespace(rows=[row]) for row in range(12)]
    first, second = by_groups(groups), by_groups(groups[::-1])
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="has not repeated the order"):
        list(second)


class Costly(Remembering):
    """Its state is slow to take, and depends on the seeded draws."""

    def __getitem__(self, index):
        self.given += 1 + (torch.rand(()) < 0.5).item()
        return torch.tensor([index, self.given, os.getpid()])

    def set_epoch(self, epoch):
        self.given -= self.given % 4  # A call in the middle of an epoch would show in the rows.

    def state_dict(self):
        time.sleep(0.05)
        return super().state_dict()


def without_pids(batches):
    return [batch[:, :2].tolist() for batch in batches]


def costly(**arguments):
    return make(Costly(24), 2, True, num_workers=2, options=SEEDED, **arguments)


@pytest.mark.parametrize(("stop", "is_persistent"), [(7, False), (7, True), (None, True)])
def test_a_costly_state_is_seldom_taken_and_a_resume_makes_up_for_that(stop, is_persistent):
    first, second = (costly(persistent_workers=is_persistent) for _ in range(2))
    batches = iter(first)
    list(itertools.islice(batches, stop))
    state = through_a_file(first.state_dict())
    assert any(each["tasks"] for each in state["own"]["workers_since"])
    second.load_state_dict(state)
    expected = without_pids(batches) + without_pids(first)
    assert without_pids(second) + without_pids(second if stop else []) == expected


def kill_the_maker_of(batch):
    pid = batch[0, 2].item()
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: not is_running(pid))


@pytest.mark.parametrize("moment", [3, 11])
def test_a_restarted_worker_gets_its_datasets_state_back(moment):
    unbroken, loader = (costly(persistent_workers=True) for _ in range(2))
    batches = []
    with pytest.warns(UserWarning, match="has been restarted"):  # noqa: PT031
        for batch in itertools.chain(loader, loader):
            batches.append(batch)
            if len(batches) == moment + 1:
                kill_the_maker_of(batch)
    assert without_pids(batches) == without_pids(itertools.chain(unbroken, unbroken))


def test_without_a_seed_a_restart_says_that_the_datasets_state_is_lost():
    batches = iter(make(Costly(24), 2, num_workers=1))
    kill_the_maker_of(next(batches))
    with pytest.warns(UserWarning, match="own state in that worker is lost"):
        list(batches)


class Reseeding(data.RandomSampler):
    """Its state is only the seed, from which its generator has run on."""

    def state_dict(self):
        return {"seed": 1}

    def load_state_dict(self, state):
        self.generator.manual_seed(state["seed"])


def test_a_generator_that_loading_only_reseeds_goes_on_where_it_was():
    first, second = (
        make(range(12), 2, sampler=Reseeding(range(12), generator=torch.Generator().manual_seed(1)))
        for _ in range(2)
    )
    list(first)
    second.load_state_dict(first.state_dict())
    assert lists(second) == lists(first)
