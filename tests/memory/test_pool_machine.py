"""A state machine over the pool, in which no live batch is ever overwritten."""

import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from shim.engines.process.blocks import BlockAllocator, PendingTask
from shim.fetch.result import ResultKind
from shim.memory import packing
from shim.memory.pool import Pool
from shim.sampling.plan import BatchTask
from tests.support import Filled

LIMIT = 600_000
choice = st.integers(0, 99)


def pick(items, number):
    return items.pop(number % len(items))


class PoolMachine(RuleBasedStateMachine):
    """It plays the workers and the caller, around the real pool, stores and parcels."""

    def __init__(self):
        super().__init__()
        self.pool = Pool(LIMIT, True)
        self.stores = BlockAllocator(self.pool, lend_small=False)
        self.serial = itertools.count(1)
        self.working, self.finished, self.kept = [], [], []

    def memory(self, ticket):
        return self.pool.arena.view(*ticket.extent) if ticket.extent else None

    @rule(worker=st.integers(0, 2))
    def acquire(self, worker):
        ticket = PendingTask(BatchTask(next(self.serial)), worker)
        self.stores.assign(ticket)
        self.working.append(ticket)

    @precondition(lambda self: self.working)
    @rule(which=choice, width=st.sampled_from([10, 5000, 9000, 20_000, 60_000]))
    def fill_or_grow(self, which, width):
        ticket = pick(self.working, which)
        packed = packing.SerializedBatch(Filled(0, width)[ticket.task.position])
        parts = packing.BlockWriter(self.memory(ticket)).place(packed)
        if parts is None:
            self.stores.needs[ticket] = packed.size
            assert list(self.stores.answered(urgent=ticket)) == [ticket]
            parts = packing.BlockWriter(self.memory(ticket)).place(packed)
        ticket.reply = (parts or packed.as_bytes(), ResultKind.BATCH)
        self.stores.finish(ticket)
        self.finished += [ticket] * (not ticket.abandoned)

    @precondition(lambda self: self.finished)
    @rule(which=choice, keep=st.sampled_from(["all", "view", "array", "nothing"]))
    def deliver(self, which, keep):
        ticket = pick(self.finished, which)
        batch = self.stores.open(ticket).value
        assert (batch == ticket.task.position).all()
        if keep != "nothing":
            part = {"all": batch, "view": batch[-3:], "array": batch.numpy()[:3]}[keep]
            self.kept.append((part, ticket.task.position))

    @precondition(lambda self: self.kept)
    @rule(which=choice)
    def release(self, which):
        pick(self.kept, which)

    @rule()
    def abandon_the_epoch(self):
        for ticket in self.working + self.finished:
            self.stores.abandon(ticket)
        self.finished.clear()

    @rule(worker=st.integers(0, 2))
    def restart(self, worker):
        for ticket in [each for each in self.working if each.worker == worker]:
            self.stores.free(ticket)
            if ticket.abandoned:
                self.working.remove(ticket)
            else:
                self.stores.assign(ticket)

    @invariant()
    def whatever_the_workers_write_no_live_batch_changes(self):
        for ticket in self.working:
            if ticket.extent:
                self.memory(ticket)[:] = 0
        assert all((part == value).all() for part, value in self.kept)
        assert self.pool.reserved_bytes <= LIMIT

    def teardown(self):
        self.kept.clear()
        for ticket in self.working + self.finished:
            self.stores.free(ticket)
        assert self.pool.acquire(self.pool.capacity) is not None, "a block was never given back"


TestPool = PoolMachine.TestCase
TestPool.settings = settings(max_examples=150, stateful_step_count=60)
