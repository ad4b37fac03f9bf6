"""Under any loops, breaks, looks, saves, loads and set_epoch, a resumed run is an unbroken one.

Two loaders get the same calls. One is never interrupted. The other is replaced at any moment by a
new loader, over a new dataset and sampler, which loads its state.
"""

import itertools

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch.utils import data

from tests.loader.test_own_states import Buckets
from tests.loader.test_stream_state import KnowsItsEpoch, Passes
from tests.stored import Holding, Remembering, Rotating, WithCursor, noisy_row
from tests.support import Calls, Noisy, Stream, make, through_a_file


class SavesItsEpoch(data.DistributedSampler):
    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


def generator():
    return torch.Generator().manual_seed(1)


KINDS = {
    "shuffled": lambda: (Noisy(7), {"shuffle": True}),
    "own generator": lambda: (Holding(7), {"shuffle": True, "generator": generator()}),
    "weighted": lambda: (Noisy(7), {"sampler": data.WeightedRandomSampler([1] * 7, 7)}),
    "distributed": lambda: (Noisy(14), {"sampler": data.DistributedSampler(range(14), 2, 1)}),
    "sampler that saves its epoch": lambda: (Noisy(7), {"sampler": SavesItsEpoch(range(7), 1, 0)}),
    "sampler with a state": lambda: (Noisy(12), {"sampler": Rotating(), "batch_size": 5}),
    "bucketing sampler": lambda: (
        Calls(12, lambda group: torch.tensor(group.rows)),
        {"sampler": Buckets(), "batch_size": 5},
    ),
    "dataset with a state": lambda: (Remembering(7), {"shuffle": True}),
    "stream": lambda: (Stream(7, noisy_row), {}),
    "stream with a state": lambda: (Passes(), {}),
    "stream with an epoch": lambda: (KnowsItsEpoch(), {}),
    "iterator with a state": lambda: (WithCursor(), {"batch_size": 4}),
}
# A look moves what these share between their loops, so it spoils the loop around it in torch too.
SHARES_A_CURSOR = {
    "own generator",
    "bucketing sampler",
    "stream with a state",
    "stream with an epoch",
}


class Resuming(RuleBasedStateMachine):
    def __init__(self, kind, workers):
        super().__init__()
        self.kind, self.workers = kind, workers
        self.unbroken, self.resumed = self.new(), self.new()
        self.loops = None  # These are the two iterators, while a loop is under way.

    def new(self):
        dataset, arguments = KINDS[self.kind]()
        arguments = {"batch_size": 2} | self.workers | arguments
        return make(dataset, options={"seed": 0}, **arguments)

    def same_batches(self, loops, count):
        got, expected = ([b.tolist() for b in itertools.islice(each, count)] for each in loops)
        assert got == expected
        return len(got)

    @rule(count=st.integers(1, 5))
    def read(self, count):
        if self.loops is None:
            self.loops = iter(self.resumed), iter(self.unbroken)
        if self.same_batches(self.loops, count) < count:
            self.loops = None

    @precondition(lambda self: self.loops)
    @rule()
    def leave_the_loop(self):
        self.loops = None

    @precondition(lambda self: self.loops and self.kind not in SHARES_A_CURSOR)
    @rule()
    def look(self):
        self.same_batches((self.resumed, self.unbroken), 1)

    @precondition(lambda self: self.loops is None)
    @rule(epoch=st.integers(0, 3))
    def set_epoch(self, epoch):
        self.unbroken.set_epoch(epoch)
        self.resumed.set_epoch(epoch)

    @rule()
    def save(self):
        self.resumed.state_dict()

    @rule(is_same_process=st.booleans(), times=st.integers(1, 2))
    def resume(self, is_same_process, times):
        state = self.resumed.state_dict()
        if self.loops is None and state["batches"]:
            return  # A state from a loop that was left goes on with that loop.
        unbroken_loop = self.loops and self.loops[1]
        self.loops = None
        for _ in range(times):
            self.resumed = self.resumed if is_same_process else self.new()
            self.resumed.load_state_dict(through_a_file(state))
            state = self.resumed.state_dict()
        if unbroken_loop is not None:
            self.resumed.set_epoch(state["epoch"])
            self.loops = iter(self.resumed), unbroken_loop
            self.read(1)

    def teardown(self):
        self.read(99)
        self.read(99)
        self.unbroken.close()
        self.resumed.close()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_resumed_run_equals_an_unbroken_one(kind):
    run_state_machine_as_test(
        lambda: Resuming(kind, {}), settings=settings(max_examples=25, stateful_step_count=12)
    )


@pytest.mark.parametrize("is_persistent", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.fork
def test_it_does_so_with_workers(kind, is_persistent):
    machine = Resuming(kind, {"num_workers": 2, "persistent_workers": is_persistent})
    machine.read(2)
    machine.resume(is_same_process=False, times=2)
    machine.read(99)
    machine.resume(is_same_process=False, times=1)
    machine.read(1)
    machine.resume(is_same_process=True, times=1)
    machine.teardown()
