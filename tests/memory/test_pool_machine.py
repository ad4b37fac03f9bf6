"""A state machine over the pool, in which no live batch is ever overwritten."""

import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from shim.engines.base import PendingTask
from shim.engines.process.blocks import BlockAllocator
from shim.fetch.result import FetchResult, ResultKind
from shim.memory import packing
from shim.memory.pool import Pool
from shim.sampling.plan import BatchTask
from tests.support import Filled

LIMIT = 600_000
choice = st.integers(0, 99)


def pick(items, number):
    return items.pop(number % len(items))


class PoolMachine(RuleBasedStateMachine):
    """It plays the workers and the caller, around the real pool and its blocks."""

    def __init__(self):
        super().__init__()
        self.pool = Pool(LIMIT, True)
        self.blocks = BlockAllocator(self.pool, lend_small=False)
        self.serial = itertools.count(1)
        self.working, self.finished, self.kept = [], [], []

    def memory(self, pending):
        return self.pool.arena.view(*pending.block.extent) if pending.block else None

    @rule(worker=st.integers(0, 2))
    def acquire(self, worker):
        pending = PendingTask(BatchTask(next(self.serial)), worker)
        self.blocks.assign(pending)
        self.working.append(pending)

    @precondition(lambda self: self.working)
    @rule(which=choice, width=st.sampled_from([10, 5000, 9000, 20_000, 60_000]))
    def fill_or_grow(self, which, width):
        pending = pick(self.working, which)
        packed = packing.SerializedBatch(Filled(0, width)[pending.task.position])
        parts = packing.BlockWriter(self.memory(pending)).write(packed)
        if parts is None:
            self.blocks.needs[pending] = packed.size
            assert list(self.blocks.answered(pending)) == [pending]
            parts = packing.BlockWriter(self.memory(pending)).write(packed)
        result = FetchResult(ResultKind.BATCH, parts or packed.as_bytes(), nbytes=packed.size)
        self.blocks.finish(pending, result)
        self.finished += [pending] * (not pending.is_cancelled)

    @precondition(lambda self: self.finished)
    @rule(which=choice, keep=st.sampled_from(["all", "view", "array", "nothing"]))
    def deliver(self, which, keep):
        pending = pick(self.finished, which)
        batch = self.blocks.collect(pending).value
        assert (batch == pending.task.position).all()
        if keep != "nothing":
            part = {"all": batch, "view": batch[-3:], "array": batch.numpy()[:3]}[keep]
            self.kept.append((part, pending.task.position))

    @precondition(lambda self: self.kept)
    @rule(which=choice)
    def release(self, which):
        pick(self.kept, which)

    @rule()
    def abandon_the_epoch(self):
        for pending in self.working + self.finished:
            self.blocks.cancel(pending)
        self.finished.clear()

    @rule(worker=st.integers(0, 2))
    def restart(self, worker):
        for pending in [each for each in self.working if each.worker == worker]:
            self.blocks.free(pending)
            if pending.is_cancelled:
                self.working.remove(pending)
            else:
                self.blocks.assign(pending)

    @invariant()
    def whatever_the_workers_write_no_live_batch_changes(self):
        for pending in self.working:
            if pending.block:
                self.memory(pending)[:] = 0
        assert all((part == value).all() for part, value in self.kept)
        assert self.pool.reserved_bytes <= LIMIT

    def teardown(self):
        self.kept.clear()
        for pending in self.working + self.finished:
            self.blocks.free(pending)
        assert self.pool.acquire(self.pool.capacity) is not None, "a block was never given back"


TestPool = PoolMachine.TestCase
TestPool.settings = settings(max_examples=150, stateful_step_count=60)
