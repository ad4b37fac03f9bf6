"""Managing a task's shared memory, from when it is sent to a worker until its batch is taken."""

import time
from collections import deque
from collections.abc import Iterator

from shim import interrupts
from shim.engines.base import PendingTask
from shim.errors import BufferLimitError, annotate
from shim.fetch.result import FetchResult, ResultKind
from shim.memory import packing
from shim.memory.pool import Pool

# A task's block is sized for this many of the latest batches.
_RECENT = 64


class BlockAllocator:
    """Gives tasks their blocks. A block is taken back only when its worker cannot write to it."""

    def __init__(self, pool: Pool, lend_small: bool) -> None:
        self.pool = pool
        self._lend_small = lend_small
        # This has each task whose worker is waiting for a block, with the size that it needs.
        self.needs: dict[PendingTask, int] = {}
        self._sizes: deque[int] = deque(maxlen=_RECENT)
        self._usual_size = 0
        self._batches_since_sizing = 0

    def assign(self, pending: PendingTask) -> None:
        """Give a new task a block of the usual size, unless a worker is waiting for one."""
        if self._usual_size and not self.needs:
            pending.block = self.pool.acquire(self._usual_size, pending.worker)

    def answered(self, needed: PendingTask | None) -> Iterator[PendingTask]:
        """Yield the waiting tasks that now have a block, or must do without one.

        `needed` is the task that the caller is waiting for, so it is never left waiting.
        """
        pool = self.pool
        for pending, size in list(self.needs.items()):
            block = pool.acquire(size, pending.worker)
            if block is None and pool.limit is not None and size > pool.limit:
                pending.error = BufferLimitError(
                    f"One batch takes {size:,} bytes, but max_buffer_bytes is {pool.limit:,}. "
                    "Raise max_buffer_bytes, or use a smaller batch."
                )
            elif block is None and size <= pool.capacity:
                can_wait = pending is not needed and not pending.is_cancelled
                if can_wait:
                    continue  # The worker waits for a block, which is how prefetching slows down.
            del self.needs[pending]
            pending.previous_block = pending.block
            pending.block = block
            yield pending

    def finish(self, pending: PendingTask, result: FetchResult) -> None:
        """Give a task its worker's result, and release the blocks that it no longer needs."""
        if pending.error is not None:
            result = FetchResult(ResultKind.ERROR, pending.error)
            pending.error = None
        pending.result = result
        if pending.is_cancelled or result.kind is ResultKind.ERROR:
            self.free(pending)
        elif pending.previous_block is not None:
            self.pool.release(pending.previous_block)
            pending.previous_block = None
        size = result.nbytes
        if size:
            self._sizes.append(size)
            self._batches_since_sizing += 1
            is_larger = size > max(self._usual_size, packing.SMALL_BATCH)
            if is_larger or self._batches_since_sizing > len(self._sizes) // 4:
                self._choose_size()

    def _choose_size(self) -> None:
        """Set the usual size of a block from the sizes of the latest batches."""
        size, *others = sorted(self._sizes, reverse=True)
        # One batch far above the rest must not give every later batch a block of its size.
        if others and size > 2 * others[0]:
            size = others[0]
        self._usual_size = size if size > packing.SMALL_BATCH else 0
        self._batches_since_sizing = 0

    def cancel(self, pending: PendingTask) -> None:
        pending.is_cancelled = True
        if pending.result is not None:
            self.free(pending)

    def free(self, pending: PendingTask) -> None:
        blocks = pending.block, pending.previous_block
        pending.block = None
        pending.previous_block = None
        self.needs.pop(pending, None)
        for block in filter(None, blocks):
            self.pool.release(block)

    def collect(self, pending: PendingTask) -> FetchResult:
        """Rebuild a finished task's batch from its parts."""
        result = pending.result
        started = time.perf_counter()
        assert result is not None
        if not result.nbytes:
            return result
        block = pending.block
        pending.block = None
        lend = False
        memory = None
        if block is not None:
            lend = result.nbytes >= block.least and self.pool.can_lend(block.size)
            memory = self.pool.lend(block)
        try:
            result.value = packing.unpack(result.value, memory, lend, self._lend_small)
        except Exception as error:
            interrupts.pass_on()
            annotate(error, "Raised while unpickling a batch from a DataLoader worker.")
            return FetchResult(ResultKind.ERROR, error)
        result.transfer_seconds += time.perf_counter() - started
        return result
