"""`torch.stack` into memory of our choosing, with the very result that torch's collation gives."""

import math
from collections.abc import Callable
from typing import Any

import torch

# Takes a dtype, a shape and their size in bytes. None leaves the allocation to torch.
Allocate = Callable[[torch.dtype, tuple[int, ...], int], torch.Tensor | None]


def no_memory(dtype: torch.dtype, shape: tuple[int, ...], size: int) -> None:
    return None


def empty(dtype: torch.dtype, shape: tuple[int, ...], allocate: Allocate) -> torch.Tensor:
    size = dtype.itemsize * math.prod(shape)
    out = allocate(dtype, shape, size) if size else None
    return torch.empty(size=shape, dtype=dtype) if out is None else out


class Stacker:
    """Stacks rows as torch does without workers, or else as it does in one.

    Without workers, torch promotes mixed dtypes, tracks gradients and keeps channels_last. In a
    worker, it casts every row to the first one's dtype, in a contiguous tensor.
    """

    def __init__(self, promote_dtypes: bool) -> None:
        self._promote_dtypes = promote_dtypes
        self.allocate: Allocate = no_memory

    def __call__(self, rows: Any) -> torch.Tensor:
        first = rows[0]
        dtype, shape = first.dtype, (len(rows), *first.shape)
        size = first.nbytes * len(rows)
        if not self._promote_dtypes:
            out = self.allocate(dtype, shape, size) if size else None
            return torch.stack(rows, out=first.new_empty(shape) if out is None else out)
        out = self.allocate(dtype, shape, size) if size and first.is_contiguous() else None
        if out is None or any(
            type(row) is not torch.Tensor or row.dtype is not dtype or row.requires_grad
            for row in rows
        ):
            return torch.stack(rows)
        return torch.stack(rows, out=out)
