"""The states that samplers and map-style datasets keep themselves, when things go wrong."""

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
