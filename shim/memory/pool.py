"""Blocks of an arena, reused from batch to batch, and never while anybody can still read them."""

import dataclasses
import mmap
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Protocol

from shim.memory import fork_guard, limits
from shim.memory.arena import Arena, Bytes

# By default the pool may take a quarter of the available memory. It takes only what it needs.
_MEMORY_DIVISOR = 4
# A caller who holds this many batches is collecting them. Further batches are copied out of their
# blocks, which keeps the pool from growing.
_MAX_LOANS = 32
# A block that is this many times larger than a batch, and then larger by this margin, is not used
# for that batch. It is left for the outliers that it was made for.
_OVERSIZE_FACTOR = 4
_OVERSIZE_MARGIN_BYTES = 1 << 20
# An oversized block is given back to the system once it has been passed over this many times.
_MAX_TIMES_PASSED_OVER = 16


class PageLock(Protocol):
    """Makes host memory fit for a device to copy from."""

    def lock(self, address: int, size: int) -> None: ...

    def unlock(self, address: int) -> None: ...


@dataclasses.dataclass(eq=False, slots=True)
class Block:
    """A range of the arena that holds one batch at a time."""

    offset: int
    size: int
    writer: int = -1  # The worker that the block was last acquired for.
    passed_over: int = 0  # How often the block has been too large since it was last acquired.
    guards: list[fork_guard.Guard] = dataclasses.field(default_factory=list)
    least: int = dataclasses.field(init=False)  # The block is too large for a smaller batch.
    extent: tuple[int, int] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.least = (self.size - _OVERSIZE_MARGIN_BYTES) // _OVERSIZE_FACTOR
        self.extent = (self.offset, self.size)


class _Loan(weakref.ref[Bytes]):
    """A weak reference to the bytes of a block that has been lent."""

    __slots__ = ("block",)
    block: Block


class Pool:
    """Hands out the blocks of one arena.

    A block comes back through `release`. After `lend` it comes back by itself, once nothing uses
    its bytes.
    """

    def __init__(self, limit: int | None, shared: bool, page_lock: PageLock | None = None) -> None:
        self.limit = limit
        room = int(min(limits.available_bytes(), limits.address_space_left()))
        self.arena = Arena.create(limit or room // _MEMORY_DIVISOR, shared)
        arena_size = 0 if self.arena is None else self.arena.size
        self.capacity = arena_size - arena_size % mmap.PAGESIZE
        self._page_lock = page_lock
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._blocks: list[Block] = []  # These are all the blocks, sorted by offset.
        self._free: list[Block] = []  # The block that has been free for longest comes first.
        self._guarded: list[Block] = []  # These are free, but a forked child may still read them.
        # Finalizers run in any thread and at any point, so they take no lock and only append here.
        self._returned: deque[Block | _Loan] = deque()
        self._loans: dict[Block, _Loan] = {}
        if shared:
            fork_guard.lenders.add(self)

    @property
    def reserved_bytes(self) -> int:
        return sum(block.size for block in self._blocks)

    def acquire(self, size: int, writer: int = -1) -> Block | None:
        """Return a block of at least `size` bytes, or None if there is no room just now."""
        with self._lock:
            self._collect_returned()
            candidates = []
            for age, free in enumerate(self._free[::-1]):
                if size < free.least:
                    free.passed_over += 1
                    if free.passed_over > _MAX_TIMES_PASSED_OVER:
                        self._discard(free)
                elif free.size >= size:
                    # The closest fit wins. Next comes a block that this writer had last, since the
                    # writer has mapped its pages and may have them cached. Next comes the newest.
                    excess = free.size // (2 * size)
                    had_other_writer = free.writer != writer
                    candidates.append((excess, had_other_writer, age, free))
            block: Block | None
            if candidates:
                block = min(candidates)[-1]
                self._free.remove(block)
            else:
                block = self._grow(size)
            if block is not None:
                block.writer = writer
                block.passed_over = 0
            return block

    def release(self, block: Block) -> None:
        self._returned.append(block)

    def lend(self, block: Block) -> Bytes:
        """Return the block's bytes. The block is released once they and their views are gone."""
        assert self.arena is not None
        memory = self.arena.view(block.offset, block.size)
        # The callback is a built-in method, because one written in Python could swallow a Ctrl-C.
        loan = _Loan(memory, self._returned.append)
        loan.block = block
        self._loans[block] = loan
        return memory

    def can_lend(self, block_size: int) -> bool:
        """Whether one more loan would leave room for the batches to come."""
        sizes = [loan.block.size for loan in list(self._loans.values()) if loan() is not None]
        return len(sizes) < _MAX_LOANS and 2 * (sum(sizes) + block_size) <= self.capacity

    def guard_lists(self) -> list[list[fork_guard.Guard]]:
        return [loan.block.guards for loan in list(self._loans.values()) if loan() is not None]

    def _collect_returned(self) -> None:
        """Move the blocks that have come back to the free list, unless a fork may read them."""
        while self._returned:
            block = self._returned.popleft()
            if isinstance(block, _Loan):
                block = block.block
                del self._loans[block]
            if block.guards:
                self._guarded.append(block)
            else:
                self._free.append(block)
        for block in list(self._guarded):
            # See Note [Forked readers].
            block.guards[:] = filter(None, block.guards)
            if not block.guards:
                self._guarded.remove(block)
                self._free.append(block)

    def _grow(self, size: int) -> Block | None:
        """Add a block of at least `size` bytes. With no room, return an oversized one or None."""
        if self.arena is None or size > self.capacity:
            return None
        # Keeping the free blocks that are too small would let memory creep up as batches grow.
        for block in [each for each in self._free if each.size < size]:
            self._discard(block)
        size = min(_size_class(size), self.capacity)
        # Find the first gap between the blocks that is large enough.
        offset = 0
        index = 0
        for block in self._blocks:
            if block.offset - offset >= size:
                break
            offset = block.offset + block.size
            index += 1
        if offset + size > self.capacity or not self.arena.reserve(offset, size):
            return self._free.pop() if self._free else None
        block = Block(offset, size)
        self._blocks.insert(index, block)
        if self._page_lock is not None:
            self._page_lock.lock(self.arena.address(offset, size), size)
        return block

    def _discard(self, block: Block) -> None:
        assert self.arena is not None
        self._free.remove(block)
        self._blocks.remove(block)
        if self._page_lock is not None:
            self._page_lock.unlock(self.arena.address(block.offset, block.size))
        self.arena.discard(block.offset, block.size)

    def discard_free(self) -> None:
        """Give back the pages that no batch is using."""
        if self._pid == os.getpid() and self._lock.acquire(blocking=False):
            try:
                self._collect_returned()
                while self._free:
                    self._discard(self._free[-1])
            finally:
                self._lock.release()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # Batches that the caller still holds keep the whole file alive, so the pages that they do
        # not use are freed now.
        if is_exiting() or getattr(self, "_pid", None) != os.getpid() or self.arena is None:
            return
        self.discard_free()
        if self._page_lock is not None:
            for block in self._blocks:
                self._page_lock.unlock(self.arena.address(block.offset, block.size))


def _size_class(size: int) -> int:
    """Round `size` up by at most an eighth, so that batches of nearly one size share blocks."""
    step = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 4, 0))
    return -(-size // step) * step
