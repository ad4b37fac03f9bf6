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

# By default the pool may take this share of the available memory. It takes only what it needs.
_SHARE_OF_MEMORY = 4
# A caller who holds this many batches is collecting them. Copies keep the pool from growing.
_MAX_LOANS = 32
# A block this many times too large is left for the outliers that it was made for. It is given back
# once it has been passed over this often.
_TOO_LARGE, _PATIENCE = 4, 16


class PageLock(Protocol):
    """Makes host memory fit for a device to copy from."""

    def lock(self, address: int, size: int) -> None: ...

    def unlock(self, address: int) -> None: ...


@dataclasses.dataclass(eq=False, slots=True)
class Block:
    offset: int
    size: int
    writer: int = -1
    passed_over: int = 0
    guards: list[fork_guard.Guard] = dataclasses.field(default_factory=list)
    least: int = dataclasses.field(init=False)  # It is too large for a batch below this size.
    extent: tuple[int, int] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.least, self.extent = (self.size - (1 << 20)) // _TOO_LARGE, (self.offset, self.size)


class _Loan(weakref.ref[Bytes]):
    __slots__ = ("block",)
    block: Block


class Pool:
    """Hands out blocks. One comes back by `release`, or by itself at the end of a `lend`."""

    def __init__(self, limit: int | None, shared: bool, page_lock: PageLock | None = None) -> None:
        self.limit = limit
        room = int(min(limits.available_bytes(), limits.address_space_left()))
        self.arena = Arena.create(limit or room // _SHARE_OF_MEMORY, shared)
        self.capacity = self.arena.size - self.arena.size % mmap.PAGESIZE if self.arena else 0
        self._page_lock = page_lock
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._blocks: list[Block] = []  # By offset.
        self._free: list[Block] = []  # Oldest first.
        self._guarded: list[Block] = []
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
            self._collect()
            fitting = []
            for age, each in enumerate(self._free[::-1]):
                if size < each.least:
                    each.passed_over += 1
                    if each.passed_over > _PATIENCE:
                        self._discard(each)
                elif each.size >= size:
                    # A writer has mapped the pages of its own blocks, and may have them cached.
                    fitting.append((each.size // (2 * size), each.writer != writer, age, each))
            block = min(fitting)[-1] if fitting else self._grow(size)
            if fitting and block is not None:
                self._free.remove(block)
            if block is not None:
                block.writer, block.passed_over = writer, 0
            return block

    def release(self, block: Block) -> None:
        self._returned.append(block)

    def lend(self, block: Block) -> Bytes:
        """Return the block's bytes. It is released when they, and all views of them, are gone."""
        assert self.arena is not None
        memory = self.arena.view(block.offset, block.size)
        # A callback written in Python could swallow a Ctrl-C.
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

    def _collect(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            if isinstance(block, _Loan):
                block = self._loans.pop(block.block).block
            (self._guarded if block.guards else self._free).append(block)
        for block in list(self._guarded):
            # See Note [Forked readers].
            block.guards[:] = filter(None, block.guards)
            if not block.guards:
                self._guarded.remove(block)
                self._free.append(block)

    def _grow(self, size: int) -> Block | None:
        if self.arena is None or size > self.capacity:
            return None
        # Keeping the free blocks that are too small would let memory creep up as batches grow.
        for block in [each for each in self._free if each.size < size]:
            self._discard(block)
        size = min(_size_class(size), self.capacity)
        offset = index = 0
        for block in self._blocks:
            if block.offset - offset >= size:
                break
            offset, index = block.offset + block.size, index + 1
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
                self._collect()
                while self._free:
                    self._discard(self._free[-1])
            finally:
                self._lock.release()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # Batches that the caller still holds keep the file, so free the rest of it now.
        if is_exiting() or getattr(self, "_pid", None) != os.getpid() or self.arena is None:
            return
        self.discard_free()
        if self._page_lock is not None:
            for block in self._blocks:
                self._page_lock.unlock(self.arena.address(block.offset, block.size))


def _size_class(size: int) -> int:
    """Round up by at most an eighth, so that batches of nearly one size share blocks."""
    step = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 4, 0))
    return -(-size // step) * step
