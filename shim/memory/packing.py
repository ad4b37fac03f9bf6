"""Laying a batch out in a block, in the worker, and opening it in the training process."""

import pickle
from typing import Any, NamedTuple

import numpy as np
import torch

from shim.batches.moving import plain_leaves
from shim.memory.arena import Bytes, address_of
from shim.memory.serialization import ALIGNMENT, aligned_copy, dumps, tensor_over
from shim.patches.torch_data import is_plain

# A serialized batch is a list of parts: its pickle, and then its buffers. Each part is a
# (start, size) within the block, or else the bytes themselves. A PickleBuffer goes through the
# socket as it is, and arrives as an aligned array.
BufferRef = tuple[int, int] | bytes | pickle.PickleBuffer | Bytes

# Below this many bytes, sending a batch through the socket is as quick as using a block.
SMALL_BATCH = 4 << 10
# A part below this size is copied out of its block. Callers tend to collect small tensors, such as
# labels and ids. Copying one is cheap, and keeps it from holding the whole block.
_SMALL_PART = 16 << 10


class _StaysOnHost(NamedTuple):
    """A part that is copied out of its block. See Note [Nothing stays in a locked block]."""

    start: int
    size: int


def _aligned_size(size: int) -> int:
    """Round `size` up to a multiple of the alignment."""
    return -(-size // ALIGNMENT) * ALIGNMENT


class BlockWriter:
    """A worker's view of the block that one task may fill."""

    def __init__(self, memory: Bytes | None) -> None:
        self._memory = memory
        self._size = 0 if memory is None else len(memory)
        self._used = 0

    def _allocate(self, size: int) -> int | None:
        """Set `size` bytes of the block aside. Return their offset, or None if they do not fit."""
        start = self._used
        if start + size > self._size:
            return None
        self._used += _aligned_size(size)
        return start

    def tensor(self, dtype: torch.dtype, shape: tuple[int, ...], size: int) -> torch.Tensor | None:
        """Return an empty tensor in the block, or None if it does not fit."""
        start = self._allocate(size)
        if start is None or self._memory is None:
            return None
        return tensor_over(self._memory[start : start + size], dtype, shape)

    def write(self, serialized: "SerializedBatch") -> list[BufferRef] | None:
        """Copy the parts of a batch into the block, except those that were collated into it.

        Return a reference to each part, or None if they do not all fit.
        """
        if self._memory is None:
            return None
        block_address = address_of(self._memory)
        block = self._memory.data
        parts: list[BufferRef] = []
        copies = []
        for view in serialized.views:
            size = len(view)
            is_small_pickle = not parts and size <= SMALL_BATCH
            if size == 0 or is_small_pickle:
                parts.append(bytes(view))
                continue
            if not view.readonly:
                offset = address_of(view) - block_address
                if 0 <= offset < self._size:  # This part is in the block already.
                    parts.append((offset, size))
                    continue
            start = self._allocate(size)
            if start is None:
                return None
            copies.append((start, view))
            parts.append((start, size))
        for start, view in copies:
            block[start : start + len(view)] = view
        return parts


class SerializedBatch:
    """A pickled batch that has yet to be written."""

    def __init__(self, batch: object) -> None:
        buffers: list[pickle.PickleBuffer] = []
        pickled = dumps(batch, buffers)
        self.views = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
        self.size = sum([_aligned_size(len(view)) for view in self.views])

    def for_a_locked_block(self, parts: list[BufferRef], batch: object) -> list[BufferRef]:
        """Mark the `parts` of this batch that are not sure to be moved to the device.

        Note [Nothing stays in a locked block]
        If the caller starts a non-blocking copy from page-locked memory, the device reads that
        memory later. Meanwhile torch keeps alive only the memory that it allocated itself, so a
        block of ours could be reused before the copy has read it.
        """
        leaves = plain_leaves(batch) or []
        moved_addresses = {
            leaf.data_ptr() for leaf in leaves if isinstance(leaf, torch.Tensor) and is_plain(leaf)
        }
        moved_addresses -= {leaf.ctypes.data for leaf in leaves if isinstance(leaf, np.ndarray)}
        marked = parts[:1]  # The first part is the pickle, which needs no mark.
        for part, view in zip(parts[1:], self.views[1:], strict=True):
            if isinstance(part, tuple):
                is_moved = not view.readonly and address_of(view) in moved_addresses
                if not is_moved:
                    part = _StaysOnHost(*part)
            marked.append(part)
        return marked

    def as_bytes(self) -> list[BufferRef]:
        """Return the parts in the form in which they go through the socket, without a block."""
        return [
            pickle.PickleBuffer(view) if len(view) > SMALL_BATCH else bytes(view)
            for view in self.views
        ]


def unpack(parts: list[BufferRef], memory: Bytes | None, lend: bool, lend_small: bool) -> Any:
    """Rebuild a batch from its parts.

    Args:
        parts: The pickle, and then the buffers.
        memory: The bytes of the block, if any part is in one.
        lend: Whether the batch's tensors may use `memory` itself. If not, they are copies.
        lend_small: Whether `lend` applies to small tensors too.
    """
    buffers: list[Any] = []
    for part in parts:
        is_pickle = not buffers
        if isinstance(part, bytes):
            buffers.append(part if is_pickle else aligned_copy(part))
            continue
        if not isinstance(part, tuple):
            buffers.append(part)
            continue
        assert memory is not None
        start, size = part
        view = memory[start : start + size]
        stays_on_host = type(part) is not tuple  # The only other type is `_StaysOnHost`.
        is_lent = lend and not stays_on_host and (lend_small or size >= _SMALL_PART)
        if is_pickle or is_lent:
            buffers.append(view)
        else:
            buffers.append(aligned_copy(view))
    return pickle.loads(buffers[0], buffers=buffers[1:])
