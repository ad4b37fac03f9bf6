"""The dataset's own arrays and tensors, and rows and windows of them.

Indexing only makes a view. Rows are gathered when a step needs them, and then only the parts of
them that it needs.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shim.fastpaths.base import Unsupported, check_range
from shim.fastpaths.tracing.rows import Array, Rows, basic_key, dtype_of, shape_of
from shim.fastpaths.tracing.trace import Refusal, Step, Symbol, Trace, constant, example_of, unwrap


class Gather(Rows):
    """A part of one of the dataset's arrays or tensors, which is yet to be copied out of it.

    `view` has one leading axis for each of the slots in `indices`, and then the row's own axes.
    """

    def __init__(
        self, trace: Trace, example: Any, view: Any, indices: tuple[int, ...] = ()
    ) -> None:
        Symbol.__init__(self, trace, example)
        self.view = view
        self.indices = indices
        self.lengths = None
        self.dtype = dtype_of(example)
        self.stored = self.dtype
        self.shape = shape_of(example)
        if self.shape != tuple(view.shape[len(indices) :]):
            self.refuse("has an unusual index into")
        # This gets the slot of the gathered rows. It is a list so that copies of `self` share it.
        self._gathered: list[int] = []

    @classmethod
    def of(cls, trace: Trace, data: Any) -> "Gather":
        """Watch the layout of an array or tensor. Its elements are read afresh for each batch."""
        if type(data) is torch.Tensor:
            dtype_of(data)  # This refuses a tensor that is not a plain one.

            def layout() -> tuple[object, ...]:
                return data.data_ptr(), data.shape, data.stride(), data.dtype, data.requires_grad

            trace.context.watch(layout, by_value=True)
            return cls(trace, data, data)
        trace.context.watch(lambda: (data.shape, data.strides, data.dtype), by_value=True)
        return cls(trace, data, np.asarray(data))

    def values(self) -> int:
        if not self._gathered:
            self._note_row_bytes()
            if len(self.indices) == 1 and isinstance(self.view, np.ndarray):
                read = _row_reader(self.view)
            else:
                read = _general_reader(self.view)
            self._gathered.append(self.trace.add(read, *self.indices))
        return self._gathered[0]

    def batch(self, any_dtype: bool = False) -> int:
        return self.values()

    def writer(self) -> Callable[[Array, torch.Tensor], object] | None:
        """Return a function that gathers rows straight into a batch, if that saves a copy."""
        view = self.view
        if len(self.indices) != 1 or self._gathered:
            return None
        if isinstance(view, torch.Tensor):
            return lambda rows, out: torch.index_select(view, 0, torch.from_numpy(rows), out=out)
        if not (view.flags.c_contiguous and view.flags.aligned):
            return None  # `take` would copy the whole array.
        # In its default mode, `take` would copy the batch twice.
        return lambda rows, out: view.take(rows, 0, out.numpy(), "clip")

    def item(self, key: Any) -> "Gather":
        example = self.example[example_of(key)]
        parts = list(key) if type(key) is tuple else [key]
        view = self.view
        indices = self.indices
        axis = len(indices)  # The next part of the key applies to this axis of the view.
        library: Any = torch if isinstance(view, torch.Tensor) else np
        for place, part in enumerate(parts):
            if part is ...:
                later_axes = sum(each is not None for each in parts[place + 1 :])
                axis = view.ndim - later_axes
                continue
            start = self._start_of(part)
            if start is None:  # This part is the same for every row, so it applies to the view now.
                (fixed,) = basic_key(constant(part))
                earlier_axes = [slice(None)] * axis
                view = view[(*earlier_axes, fixed, ...)]
                if fixed is None or type(fixed) is slice:
                    axis += 1
                continue
            # This part depends on the index, so its axis joins the leading ones.
            is_window = type(part) is slice
            if is_window:
                view = _windows(view, axis, window_length(self.trace, part))
                view = library.moveaxis(view, -1, axis + 1)
            check = functools.partial(check_range, length=view.shape[axis])
            self.trace.add(check, start, key=("range", view.shape[axis]))
            view = library.moveaxis(view, axis, len(indices))
            indices = (*indices, start)
            axis += 2 if is_window else 1
        return Gather(self.trace, example, view, indices)

    def _start_of(self, part: Any) -> int | None:
        """Return the slot of an index or of a window's start, or None if all rows share it."""
        symbol = unwrap(part.start if type(part) is slice else part)
        return symbol.as_index() if isinstance(symbol, Rows) else None


def window_length(trace: Trace, window: slice) -> int:
    """Return the length of a slice whose start depends on the index.

    This also adds a step which checks that every row's slice is as long as the first row's.
    """
    start = unwrap(window.start)
    stop = unwrap(window.stop)
    if not isinstance(stop, Rows) or window.step is not None:
        raise Refusal("takes a window with a step, or with a fixed end")
    length = operator.index(stop.example) - operator.index(start.example)
    if length < 1:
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
    """Return a step that gathers rows of an array by one index.

    `take`, and viewing each row as one element, both copy a row in one move. That can halve the
    time that plain indexing takes.
    """
    if view.flags.c_contiguous and view.flags.aligned:
        return lambda rows: view.take(rows, 0, mode="clip")
    if view.ndim != 2 or view.strides[1] != view.itemsize or not view.size:
        return view.__getitem__
    whole_rows = view.view((np.void, view[0].nbytes))[:, 0]
    return lambda rows: whole_rows[rows].view(view.dtype).reshape(len(rows), -1)


def _general_reader(view: Any) -> Step:
    """Return a step that gathers from an array or a tensor by any number of indices."""

    def read(*indices: Array) -> Any:
        if not isinstance(view, torch.Tensor):
            return view[indices] if indices else view[None]
        if len(indices) == 1:
            return view.index_select(0, torch.from_numpy(indices[0])).numpy()
        if indices:
            return view[tuple(map(torch.from_numpy, indices))].numpy()
        # The user's tensor is copied, since one that NumPy has seen can no longer be resized.
        return view[None].clone().numpy()

    return read
