"""`torch.stack` into memory of our choosing, with the very result that torch's collation gives."""

import math
from collections.abc import Callable
from typing import Any

import torch

# An allocator takes a dtype, a shape and the tensor's size in bytes. It returns an empty tensor, or
# None to leave the allocation to torch.
Allocate = Callable[[torch.dtype, tuple[int, ...], int], torch.Tensor | None]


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
        if not size or not first.is_contiguous():
            return torch.stack(rows)
        out = self.allocate(dtype, shape, size)
        if out is None or any(
            type(row) is not torch.Tensor or row.dtype is not dtype or row.requires_grad
            for row in rows
        ):
            return torch.stack(rows)
        return torch.stack(rows, out=out)
