"""Laying a batch out in a block, in the worker, and opening it in the training process."""

import pickle
from typing import Any, NamedTuple

import numpy as np
import torch

from shim.batches.moving import plain_leaves
from shim.memory.arena import Bytes, address_of
from shim.memory.serialization import ALIGNMENT, aligned_copy, dumps, tensor_over
from shim.patches.torch_data import is_plain

# A part is a (start, size) within the block, or else the bytes themselves. The pickle comes first.
# A PickleBuffer goes through the socket as it is, and arrives as an aligned array.
BufferRef = tuple[int, int] | bytes | pickle.PickleBuffer | Bytes

# Below this, the socket is as quick as a block.
SMALL_BATCH = 4 << 10
# Labels and ids are what callers collect. A copy of one is cheap, and frees the block.
_SMALL_PART = 16 << 10


class _StaysOnHost(NamedTuple):
    """A part that is copied out of its block. See Note [Nothing stays in a locked block]."""

    start: int
    size: int


def _padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class BlockWriter:
    """A worker's view of the block that one task may fill."""

    def __init__(self, memory: Bytes | None) -> None:
        self._memory = memory
        self._size = 0 if memory is None else len(memory)
        self._used = 0

    def _take(self, size: int) -> int | None:
        start = self._used
        if start + size > self._size:
            return None
        self._used += _padded(size)
        return start

    def tensor(self, dtype: torch.dtype, shape: tuple[int, ...], size: int) -> torch.Tensor | None:
        """Return an empty tensor in the block, or None if it does not fit."""
        start = self._take(size)
        if start is None or self._memory is None:
            return None
        return tensor_over(self._memory[start : start + size], dtype, shape)

    def write(self, serialized: "SerializedBatch") -> list[BufferRef] | None:
        """Copy in the parts that are not here yet. Return None if they do not fit."""
        if self._memory is None:
            return None
        base, block = address_of(self._memory), self._memory.data
        parts: list[BufferRef] = []
        copies = []
        for view in serialized.views:
            size = len(view)
            if size == 0 or (not parts and size <= SMALL_BATCH):
                parts.append(bytes(view))
                continue
            start: int | None = -1 if view.readonly else address_of(view) - base
            if start is not None and not 0 <= start < self._size:
                start = self._take(size)
                copies.append((start, view))
            if start is None:
                return None
            parts.append((start, size))
        for start, view in copies:
            assert start is not None
            block[start : start + len(view)] = view
        return parts


class SerializedBatch:
    """A pickled batch that has yet to be written."""

    def __init__(self, batch: object) -> None:
        buffers: list[pickle.PickleBuffer] = []
        self.views = [memoryview(dumps(batch, buffers)), *(each.raw() for each in buffers)]
        self.size = sum([_padded(len(view)) for view in self.views])

    def for_a_locked_block(self, parts: list[BufferRef], batch: object) -> list[BufferRef]:
        """Mark the `parts` of this batch that are not sure to be moved to the device.

        Note [Nothing stays in a locked block]
        The caller's own non-blocking copy from page-locked memory reads it later, and torch keeps
        alive only memory that it allocated. So the block could be reused first.
        """
        leaves = plain_leaves(batch) or []
        moved = {x.data_ptr() for x in leaves if isinstance(x, torch.Tensor) and is_plain(x)}
        moved -= {x.ctypes.data for x in leaves if isinstance(x, np.ndarray)}
        return parts[:1] + [
            _StaysOnHost(*part)
            if isinstance(part, tuple) and (view.readonly or address_of(view) not in moved)
            else part
            for part, view in zip(parts[1:], self.views[1:], strict=True)
        ]

    def as_bytes(self) -> list[BufferRef]:
        return [
            pickle.PickleBuffer(view) if len(view) > SMALL_BATCH else bytes(view)
            for view in self.views
        ]


def unpack(parts: list[BufferRef], memory: Bytes | None, lend: bool, lend_small: bool) -> Any:
    """Rebuild a batch. Its tensors use `memory` itself if `lend`, and are copies otherwise."""
    buffers: list[Any] = []
    for part in parts:
        if isinstance(part, bytes):
            buffers.append(aligned_copy(part) if buffers else part)
            continue
        if not isinstance(part, tuple):
            buffers.append(part)
            continue
        assert memory is not None
        start, size = part
        view = memory[start : start + size]
        is_lent = lend and type(part) is tuple and (lend_small or size >= _SMALL_PART)
        as_is = not buffers or is_lent
        buffers.append(view if as_is else aligned_copy(view))
    return pickle.loads(buffers[0], buffers=buffers[1:])
