"""The rules for a tensor or a NumPy array that is used as a dataset."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from shim.fastpaths.base import (
    Column,
    Context,
    Example,
    Indices,
    Kernel,
    Unsupported,
    check_range,
    dataset_rule,
    unknown,
)
from shim.memory.allocate import Allocate, empty
from shim.patches.torch_data import is_plain


@dataset_rule("torch.Tensor")
def tensor(rows: torch.Tensor, context: Context) -> Kernel:
    if type(rows) is not torch.Tensor:
        raise unknown("dataset", rows)
    if not is_plain(rows) or rows.is_conj() or rows.is_neg() or not rows.dim():
        raise Unsupported("a tensor is not a plain one on the CPU")
    # torch.stack keeps a layout such as channels_last.
    if rows.dim() > 3 and not rows[:1].is_contiguous():
        raise Unsupported("a tensor's rows are not contiguous")
    row_bytes = rows[:1].nbytes

    def run(indices: Indices, allocate: Allocate) -> torch.Tensor:
        if rows.requires_grad:
            raise Unsupported("a tensor requires grad")
        size = len(indices) * row_bytes
        out = allocate(rows.dtype, (len(indices), *rows.shape[1:]), size) if size else None
        return torch.index_select(rows, 0, torch.from_numpy(indices), out=out)

    return Kernel(run, Column("Tensor", rows.dtype, tuple(rows.shape[1:])))


@dataset_rule("numpy.ndarray")
def array(rows: npt.NDArray[Any], context: Context) -> Kernel:
    if type(rows) not in (np.ndarray, np.memmap):
        raise unknown("dataset", rows)
    if rows.dtype.kind not in "biufc" or not rows.dtype.isnative or not rows.ndim:
        raise Unsupported(f"an array holds {rows.dtype}")
    if rows.ndim > 3 and not rows[:1].flags.c_contiguous:
        raise Unsupported("an array's rows are not contiguous")
    rows = np.asarray(rows)
    kind = "array" if rows.ndim > 1 else rows.dtype.type.__name__
    dtype = torch.from_numpy(np.empty(0, rows.dtype)).dtype
    column = Column(kind, dtype, rows.shape[1:])

    def run(indices: Indices, allocate: Allocate) -> torch.Tensor:
        check_range(indices, len(rows))
        out = empty(column.dtype, (len(indices), *column.shape), allocate)
        # With any other layout, `take` would copy the whole array.
        if rows.flags.c_contiguous and rows.flags.aligned:
            # The default mode checks the range again, at the cost of a second copy.
            rows.take(indices, 0, out.numpy(), mode="clip")
        else:
            out.numpy()[...] = rows[indices]
        return out

    return Kernel(run, column)


def examples() -> Iterator[Example]:
    for rows in (torch.arange(60.0).view(10, 6), np.arange(60).reshape(10, 6)):
        yield rows, None
        yield rows[:, ::2], None
        yield rows[:, 0], None
