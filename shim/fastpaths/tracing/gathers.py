"""The dataset's own arrays and tensors, and rows and windows of them.

Indexing only makes a view. Rows are gathered when they are needed, and just the parts that are.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shim.fastpaths.base import Unsupported, check_range
from shim.fastpaths.tracing.rows import Array, Rows, basic_key, dtype_of, shape_of
from shim.fastpaths.tracing.trace import Refusal, Step, Symbol, Trace, constant, example_of, unwrap


class Gather(Rows):
    """`view` has one leading axis for each of the `indices` slots, and then the row's own axes."""

    def __init__(
        self, trace: Trace, example: Any, view: Any, indices: tuple[int, ...] = ()
    ) -> None:
        Symbol.__init__(self, trace, example)
        self.view, self.indices, self.lengths = view, indices, None
        self.dtype = self.stored = dtype_of(example)
        self.shape = shape_of(example)
        if self.shape != tuple(view.shape[len(indices) :]):
            self.refuse("has an unusual index into")
        self._gathered: list[int] = []  # Its copies share this.

    @classmethod
    def of(cls, trace: Trace, data: Any) -> "Gather":
        """Its elements are read afresh for each batch, and its layout is watched."""
        if type(data) is torch.Tensor:
            dtype_of(data)
            trace.context.watch(
                lambda: (
                    data.data_ptr(),
                    data.shape,
                    data.stride(),
                    data.dtype,
                    data.requires_grad,
                ),
                by_value=True,
            )
            return cls(trace, data, data)
        trace.context.watch(lambda: (data.shape, data.strides, data.dtype), by_value=True)
        return cls(trace, data, np.asarray(data))

    def values(self) -> int:
        if not self._gathered:
            self.trace.row_bytes = max(
                self.trace.row_bytes, self.dtype.itemsize * math.prod(self.shape)
            )
            is_by_row = len(self.indices) == 1 and isinstance(self.view, np.ndarray)
            read = (_row_reader if is_by_row else _reader)(self.view)
            self._gathered.append(self.trace.add(read, *self.indices))
        return self._gathered[0]

    def batch(self, any_dtype: bool = False) -> int:
        return self.values()

    def writer(self) -> Callable[[Array, torch.Tensor], object] | None:
        """What gathers rows straight into a batch, if that saves a copy."""
        view = self.view
        if len(self.indices) != 1 or self._gathered:
            return None
        if isinstance(view, torch.Tensor):
            return lambda rows, out: torch.index_select(view, 0, torch.from_numpy(rows), out=out)
        # Otherwise `take` would copy the whole array. The default mode would copy the batch twice.
        is_plain = view.flags.c_contiguous and view.flags.aligned
        return (lambda rows, out: view.take(rows, 0, out.numpy(), "clip")) if is_plain else None

    def item(self, key: Any) -> "Gather":
        example = self.example[example_of(key)]
        parts = list(key) if type(key) is tuple else [key]
        view, indices, axis = self.view, self.indices, len(self.indices)
        library: Any = torch if isinstance(view, torch.Tensor) else np
        for place, part in enumerate(parts):
            if part is ...:
                axis = view.ndim - sum(each is not None for each in parts[place + 1 :])
                continue
            if (start := self._start_of(part)) is None:
                (fixed,) = basic_key(constant(part))
                view = view[(*[slice(None)] * axis, fixed, ...)]
                axis += fixed is None or type(fixed) is slice
                continue
            if type(part) is slice:
                view = _windows(view, axis, window_length(self.trace, part))
                view = library.moveaxis(view, -1, axis + 1)
            check = functools.partial(check_range, length=view.shape[axis])
            self.trace.add(check, start, key=("range", view.shape[axis]))
            view = library.moveaxis(view, axis, len(indices))
            indices, axis = (*indices, start), axis + 1 + (type(part) is slice)
        return Gather(self.trace, example, view, indices)

    def _start_of(self, part: Any) -> int | None:
        """The slot of the index, or of a window's start. None if it is the same for every row."""
        symbol = unwrap(part.start if type(part) is slice else part)
        return symbol.as_index() if isinstance(symbol, Rows) else None


def window_length(trace: Trace, window: slice) -> int:
    """For a slice whose start depends on the index. Every row's must be as long as the first's."""
    start, stop = unwrap(window.start), unwrap(window.stop)
    if not isinstance(stop, Rows) or window.step is not None:
        raise Refusal("takes a window with a step, or with a fixed end")
    if (length := operator.index(stop.example) - operator.index(start.example)) < 1:
        raise Refusal("takes an empty window")

    def require_length(starts: Array, stops: Array) -> None:
        if (stops - starts != length).any():
            raise Unsupported("the windows differ in length")

    trace.add(require_length, start.as_index(), stop.as_index(), key="window")
    return length


def _windows(view: Any, axis: int, length: int) -> Any:
    if isinstance(view, torch.Tensor):
        return view.unfold(axis, length, 1)
    return np.lib.stride_tricks.sliding_window_view(view, length, axis)


def _row_reader(view: Array) -> Step:
    """Both special forms copy each row at one go, which takes up to half as long as indexing."""
    if view.flags.c_contiguous and view.flags.aligned:
        return lambda rows: view.take(rows, 0, mode="clip")
    if view.ndim != 2 or view.strides[1] != view.itemsize or not view.size:
        return view.__getitem__
    whole_rows = view.view((np.void, view[0].nbytes))[:, 0]
    return lambda rows: whole_rows[rows].view(view.dtype).reshape(len(rows), -1)


def _reader(view: Any) -> Step:
    def read(*indices: Array) -> Any:
        if not isinstance(view, torch.Tensor):
            return view[indices] if indices else view[None]
        if len(indices) == 1:
            return view.index_select(0, torch.from_numpy(indices[0])).numpy()
        # A copy, since a tensor that NumPy has seen can no longer be resized.
        return (
            view[tuple(map(torch.from_numpy, indices))] if indices else view[None].clone()
        ).numpy()

    return read
