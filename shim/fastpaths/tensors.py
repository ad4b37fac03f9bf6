"""Default collation of tensors and arrays as one gather for each column, through torch's wrappers.

A gather's `kind` says what its batches are like. Gathers of equal kinds can share a batch.
"""

import operator
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import torch

from shim.batches.walk import leaves, map_leaves
from shim.memory.allocate import Allocate, no_memory
from shim.patches.torch_data import is_plain

Indices = npt.NDArray[np.int64]
_INTEGERS = frozenset({int, np.int64, np.int32})


class Unsupported(Exception):
    """A gather might not give torch's result. The message says why, for the report."""


class Gather(Protocol):
    kind: Any

    def __call__(self, indices: Indices, allocate: Allocate) -> Any: ...


class Rows(NamedTuple):
    """The kind of one column."""

    is_array: bool
    dtype: torch.dtype
    shape: tuple[int, ...]


def as_indices(indices: Any) -> Indices:
    if type(indices) is array and indices.typecode == "q":
        return np.frombuffer(indices, np.int64)
    if type(indices) in (torch.Tensor, np.ndarray):
        indices = np.asarray(indices)
        if indices.ndim == 1 and indices.dtype.type in _INTEGERS:
            return indices.astype(np.int64)  # type: ignore[no-any-return]
    elif type(indices) in (list, tuple, range) and _INTEGERS.issuperset(map(type, indices)):
        return np.array(indices, np.int64)
    raise Unsupported("the indices are not plain ints")


def check_range(indices: Indices, length: int) -> None:
    # Read as unsigned, a negative index is a very large one.
    if indices.view(np.uint64).max() >= length:
        raise Unsupported("an index is negative or out of range")


def empty(dtype: torch.dtype, shape: tuple[int, ...], allocate: Allocate) -> torch.Tensor:
    size = dtype.itemsize
    for length in shape:
        size *= length
    out = allocate(dtype, shape, size) if size else None
    return torch.empty(shape, dtype=dtype) if out is None else out


class TensorGather:
    def __init__(self, tensor: torch.Tensor) -> None:
        if not is_plain(tensor) or tensor.is_conj() or tensor.is_neg() or not tensor.dim():
            raise Unsupported("a tensor is not a plain one on the CPU")
        # torch.stack keeps a layout such as channels_last.
        if tensor.dim() > 3 and not tensor[:1].is_contiguous():
            raise Unsupported("a tensor's rows are not contiguous")
        self._tensor = tensor
        self.kind = Rows(False, tensor.dtype, tuple(tensor.shape[1:]))
        self._row_bytes = tensor[:1].nbytes

    def __call__(self, indices: Indices, allocate: Allocate) -> torch.Tensor:
        tensor, count = self._tensor, len(indices)
        if tensor.requires_grad:
            raise Unsupported("a tensor requires grad")
        size = count * self._row_bytes
        out = allocate(tensor.dtype, (count, *tensor.shape[1:]), size) if size else None
        return torch.index_select(tensor, 0, torch.from_numpy(indices), out=out)


class ArrayGather:
    def __init__(self, values: npt.NDArray[Any]) -> None:
        if values.dtype.kind not in "biufc" or not values.dtype.isnative or not values.ndim:
            raise Unsupported(f"an array holds {values.dtype}")
        if values.ndim > 3 and not values[:1].flags.c_contiguous:
            raise Unsupported("an array's rows are not contiguous")
        self._values = np.asarray(values)
        dtype = torch.from_numpy(np.empty(0, values.dtype)).dtype
        self.kind = Rows(True, dtype, values.shape[1:])
        # Otherwise `take` would first copy the whole array.
        self._can_take = values.flags.c_contiguous and values.flags.aligned

    def __call__(self, indices: Indices, allocate: Allocate) -> torch.Tensor:
        check_range(indices, len(self._values))
        out = empty(self.kind.dtype, (len(indices), *self.kind.shape), allocate)
        if self._can_take:
            # The default mode checks the range again, at the cost of a second copy.
            self._values.take(indices, 0, out.numpy(), mode="clip")
        else:
            out.numpy()[...] = self._values[indices]
        return out


class ListGather:
    """Rows that are tuples, which torch collates to a list."""

    def __init__(self, parts: list[Gather]) -> None:
        self._parts = parts
        self.kind = [part.kind for part in parts]

    def __call__(self, indices: Indices, allocate: Allocate) -> list[Any]:
        return [part(indices, allocate) for part in self._parts]


class DictGather:
    def __init__(self, parts: dict[str, Gather]) -> None:
        self._parts = parts
        self.kind = tuple((name, part.kind) for name, part in parts.items())

    def __call__(self, indices: Indices, allocate: Allocate) -> dict[str, Any]:
        return {name: part(indices, allocate) for name, part in self._parts.items()}


class SubsetGather:
    """It looks rows up in the subset's own sequence, which the caller may shuffle in place."""

    def __init__(self, inner: Gather, rows: Any) -> None:
        if type(rows) not in (list, tuple, range, np.ndarray, torch.Tensor):
            raise Unsupported(f"a Subset's indices are a {type(rows).__name__}")
        self._inner, self.kind = inner, inner.kind
        self._rows = np.asarray(rows) if isinstance(rows, torch.Tensor) else rows

    def __call__(self, indices: Indices, allocate: Allocate) -> Any:
        rows = self._rows
        chosen: Any
        if isinstance(rows, np.ndarray):
            chosen = rows[indices]
        elif len(indices) > 1:
            chosen = operator.itemgetter(*indices.tolist())(rows)
        else:
            chosen = [rows[indices.item()]]
        return self._inner(as_indices(chosen), allocate)


class ConcatGather:
    def __init__(self, parts: list[Gather], ends: Sequence[int]) -> None:
        self._parts, self.kind = parts, parts[0].kind
        if any(part.kind != self.kind for part in parts):
            raise Unsupported("the parts of a ConcatDataset differ in type or shape")
        self._starts = np.array([0, *ends], np.int64)

    def __call__(self, indices: Indices, allocate: Allocate) -> Any:
        check_range(indices, self._starts[-1])
        owners = self._starts.searchsorted(indices, "right") - 1
        local = indices - self._starts[owners]
        numbers = np.unique(owners).tolist()
        if len(numbers) == 1:
            return self._parts[numbers[0]](local, allocate)
        places = [np.flatnonzero(owners == number) for number in numbers]
        pieces = [
            self._parts[number](local[place], no_memory)
            for number, place in zip(numbers, places, strict=True)
        ]
        order = torch.from_numpy(np.concatenate(places).argsort())
        columns = zip(*map(leaves, pieces), strict=True)

        def join(first: torch.Tensor) -> torch.Tensor:
            out = empty(first.dtype, (len(indices), *first.shape[1:]), allocate)
            return torch.index_select(torch.cat(next(columns)), 0, order, out=out)

        return map_leaves(join, pieces[0])
