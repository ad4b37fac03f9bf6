"""A job's blocks, from when it is sent to a worker until its batch is delivered."""

import dataclasses
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from shim import interrupts
from shim.errors import BufferLimitError, annotate
from shim.fetch.result import Kind, Outcome
from shim.memory import packing
from shim.memory.pool import Block, Pool
from shim.sampling.plan import Job

# A job's block is sized for this many of the latest batches.
_RECENT = 64


@dataclasses.dataclass(eq=False, slots=True)
class Ticket:
    """A job, from when it is drawn until its outcome is taken."""

    job: Job
    worker: int
    block: Block | None = None
    outgrown: Block | None = None  # Holds part of the batch until the worker has moved it.
    reply: Any = None  # The value's parts, then the other fields of its Outcome, in order.
    size: int = 0  # What those parts need of a block.
    error: BaseException | None = None
    is_fatal: bool = False  # The error ends the epoch.
    counts: bool = True  # See Outcome.
    done: bool = False
    abandoned: bool = False

    @property
    def extent(self) -> tuple[int, int] | None:
        return None if self.block is None else (self.block.offset, self.block.size)


class Stores:
    """Gives tickets their blocks. One is taken back only when its worker cannot write to it."""

    def __init__(self, pool: Pool, lend_small: bool) -> None:
        self.pool, self._lend_small = pool, lend_small
        self.needs: dict[Ticket, int] = {}  # The sizes that workers are waiting for.
        self._sizes: deque[int] = deque(maxlen=_RECENT)
        self._usual_size = self._unweighed = 0

    def _note_size(self, size: int) -> None:
        """One batch far above the rest must not give every later one a block of its size."""
        self._sizes.append(size)
        self._unweighed += 1
        if size > self._usual_size or self._unweighed > min(len(self._sizes), _RECENT) // 4:
            largest, *others = sorted(self._sizes, reverse=True)
            size = others[0] if others and largest > 2 * others[0] else largest
            self._usual_size, self._unweighed = size if size > packing.SMALL_BATCH else 0, 0

    def equip(self, ticket: Ticket) -> None:
        if self._usual_size and not self.needs:
            ticket.block = self.pool.acquire(self._usual_size, ticket.worker)

    def answered(self, urgent: Ticket | None) -> Iterator[Ticket]:
        """Yield the waiting tickets that now have a block, or must do without."""
        pool = self.pool
        for ticket, size in list(self.needs.items()):
            block = pool.acquire(size, ticket.worker)
            if block is None and pool.limit is not None and size > pool.limit:
                ticket.error = BufferLimitError(
                    f"One batch takes {size:,} bytes, but max_buffer_bytes is {pool.limit:,}. "
                    "Raise max_buffer_bytes, or use a smaller batch."
                )
            elif (
                block is None
                and size <= pool.capacity
                and not (ticket is urgent or ticket.abandoned)
            ):
                continue  # The worker waits for a block, which is how prefetching slows down.
            del self.needs[ticket]
            ticket.outgrown, ticket.block = ticket.block, block
            yield ticket

    def finish(self, ticket: Ticket) -> None:
        ticket.done = True
        if ticket.reply is not None:
            ticket.size = packing.size_of(ticket.reply[0])
            self._note_size(ticket.size)
        if ticket.abandoned or ticket.error is not None:
            self.take_back(ticket)
        elif ticket.outgrown is not None:
            self.pool.release(ticket.outgrown)
            ticket.outgrown = None

    def abandon(self, ticket: Ticket) -> None:
        ticket.abandoned = True
        if ticket.done:
            self.take_back(ticket)

    def take_back(self, ticket: Ticket) -> None:
        blocks, ticket.block, ticket.outgrown = (ticket.block, ticket.outgrown), None, None
        self.needs.pop(ticket, None)
        for block in blocks:
            if block is not None:
                self.pool.release(block)

    def open(self, ticket: Ticket) -> Outcome:
        """Turn a finished ticket into its outcome."""
        outcome = self._unpack(ticket)
        outcome.job, outcome.worker = ticket.job, ticket.worker
        outcome.counts = ticket.counts and not ticket.is_fatal
        return outcome

    def _unpack(self, ticket: Ticket) -> Outcome:
        if ticket.error is not None:
            error, ticket.error = ticket.error, None
            return Outcome(Kind.ERROR, error)
        started = time.perf_counter()
        parts, kind, *rest = ticket.reply
        block, ticket.block = ticket.block, None
        lend = (
            block is not None
            and not block.is_too_large_for(ticket.size)
            and self.pool.can_lend(block.size)
        )
        memory = None if block is None else self.pool.lend(block)
        try:
            value = packing.unpack(parts, memory, lend, self._lend_small)
        except Exception as error:
            interrupts.pass_on()
            annotate(error, "Raised while unpickling a batch from a DataLoader worker.")
            return Outcome(Kind.ERROR, error)
        outcome = Outcome(Kind(kind), value, *rest)
        outcome.transfer_seconds += time.perf_counter() - started
        return outcome
