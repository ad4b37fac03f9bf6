"""A task's blocks, from when it is sent to a worker until its batch is delivered."""

import dataclasses
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from shim import interrupts
from shim.errors import BufferLimitError, annotate
from shim.fetch.result import FetchResult, ResultKind
from shim.memory import packing
from shim.memory.pool import Block, Pool
from shim.sampling.plan import BatchTask

# A task's block is sized for this many of the latest batches.
_RECENT = 64


@dataclasses.dataclass(eq=False, slots=True)
class PendingTask:
    """A task, from when it is drawn until its result is taken."""

    task: BatchTask
    worker: int
    block: Block | None = None
    previous_block: Block | None = None  # Holds part of the batch until the worker has moved it.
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


class BlockAllocator:
    """Gives tasks their blocks. One is taken back only when its worker cannot write to it."""

    def __init__(self, pool: Pool, lend_small: bool) -> None:
        self.pool, self._lend_small = pool, lend_small
        self.needs: dict[PendingTask, int] = {}  # The sizes that workers are waiting for.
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

    def assign(self, ticket: PendingTask) -> None:
        if self._usual_size and not self.needs:
            ticket.block = self.pool.acquire(self._usual_size, ticket.worker)

    def answered(self, urgent: PendingTask | None) -> Iterator[PendingTask]:
        """Yield the waiting tasks that now have a block, or must do without."""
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
            ticket.previous_block, ticket.block = ticket.block, block
            yield ticket

    def finish(self, ticket: PendingTask) -> None:
        ticket.done = True
        if ticket.reply is not None:
            ticket.size = packing.size_of(ticket.reply[0])
            self._note_size(ticket.size)
        if ticket.abandoned or ticket.error is not None:
            self.free(ticket)
        elif ticket.previous_block is not None:
            self.pool.release(ticket.previous_block)
            ticket.previous_block = None

    def abandon(self, ticket: PendingTask) -> None:
        ticket.abandoned = True
        if ticket.done:
            self.free(ticket)

    def free(self, ticket: PendingTask) -> None:
        blocks, ticket.block, ticket.previous_block = (
            (ticket.block, ticket.previous_block),
            None,
            None,
        )
        self.needs.pop(ticket, None)
        for block in blocks:
            if block is not None:
                self.pool.release(block)

    def open(self, ticket: PendingTask) -> FetchResult:
        """Turn a finished task into its result."""
        result = self._unpack(ticket)
        result.task, result.worker = ticket.task, ticket.worker
        result.counts = ticket.counts and not ticket.is_fatal
        return result

    def _unpack(self, ticket: PendingTask) -> FetchResult:
        if ticket.error is not None:
            error, ticket.error = ticket.error, None
            return FetchResult(ResultKind.ERROR, error)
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
            return FetchResult(ResultKind.ERROR, error)
        result = FetchResult(ResultKind(kind), value, *rest)
        result.transfer_seconds += time.perf_counter() - started
        return result
