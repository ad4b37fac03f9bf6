"""`torch.stack` into memory of our choosing, with the very result that torch's collation gives."""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shim.patches.torch_modes import is_eager

# An allocator takes a dtype, a shape and the tensor's size in bytes. It returns an empty tensor, or
# None to leave the allocation to torch.
Allocate = Callable[[torch.dtype, tuple[int, ...], int], torch.Tensor | None]

# Given an `out`, torch takes longer over each row that is not contiguous. For a row of this size,
# the page faults that a block saves outweigh that.
_LARGE_ROW_BYTES = 1 << 16
_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_DTYPES = {np.dtype(name): getattr(torch, name) for name in _NAMES}
_dtype_and_grad = operator.attrgetter("dtype", "requires_grad")
_layout_of = operator.attrgetter("dtype", "shape", "strides")
_this_module = sys.modules[__name__]


def no_memory(dtype: torch.dtype, shape: tuple[int, ...], size: int) -> None:
    """An allocator that always leaves the allocation to torch."""
    return None


def empty(dtype: torch.dtype, shape: tuple[int, ...], allocate: Allocate) -> torch.Tensor:
    """Return an empty tensor from `allocate`, or from torch if `allocate` declines."""
    size = dtype.itemsize * math.prod(shape)
    out = allocate(dtype, shape, size) if size else None
    if out is None:
        return torch.empty(size=shape, dtype=dtype)
    return out


class Stacker:
    """Stacks rows as torch does without workers if `promote_dtypes`, or else as in a worker.

    Without workers, torch promotes mixed dtypes, tracks gradients and keeps channels_last. In a
    worker, it casts every row to the first one's dtype, in a contiguous tensor.
    """

    def __init__(self, promote_dtypes: bool) -> None:
        self._promote_dtypes = promote_dtypes
        self.allocate: Allocate = no_memory

    def __call__(self, rows: Any) -> torch.Tensor:
        first = rows[0]
        dtype = first.dtype
        shape = (len(rows), *first.shape)
        size = first.nbytes * len(rows)
        if not self._promote_dtypes:
            out = self.allocate(dtype, shape, size) if size else None
            if out is None:
                out = first.new_empty(shape)
            return torch.stack(rows, out=out)
        is_worth_a_block = first.is_contiguous() or first.nbytes >= _LARGE_ROW_BYTES
        if not (size and is_worth_a_block and stacks_contiguously(first)):
            return torch.stack(rows)
        out = self.allocate(dtype, shape, size)
        if out is None or set(map(type, rows)) != {torch.Tensor}:
            return torch.stack(rows)
        if set(map(_dtype_and_grad, rows)) != {(dtype, False)}:
            return torch.stack(rows)
        return torch.stack(rows, out=out)

    def arrays(self, rows: Any) -> torch.Tensor | None:
        """Stack NumPy arrays as torch's collation does, or return None unless they are plain."""
        first = rows[0]
        dtype = _DTYPES.get(first.dtype)
        may_keep_its_layout = first.ndim > 3 and not first.flags.c_contiguous
        if dtype is None or not first.size or may_keep_its_layout:
            return None
        if set(map(type, rows)) != {np.ndarray} or not is_eager():
            return None
        for row_dtype, shape, strides in set(map(_layout_of, rows)):
            # torch raises for a negative stride.
            if row_dtype != first.dtype or shape != first.shape or min(strides, default=0) < 0:
                return None
        out = empty(dtype, (len(rows), *first.shape), self.allocate)
        # A call through the module can be replaced, and is then audited. See Note [Rebinding].
        batch: torch.Tensor = _this_module.stack_arrays(rows, out)
        return batch


def stack_arrays(rows: Any, out: torch.Tensor) -> torch.Tensor:
    return torch.stack([torch.as_tensor(row) for row in rows], out=out)


def stacks_contiguously(first: torch.Tensor) -> bool:
    """Whether torch is sure to give a contiguous stack of rows that begin with this one.

    It keeps channels_last, for rows of four or five axes that all have such strides.
    """
    if first.dim() not in (4, 5) or first.is_contiguous():
        return True
    return first.stride(1) > first.stride(-1)
