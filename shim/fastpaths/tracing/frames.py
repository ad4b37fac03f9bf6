"""pandas: frames and series of the dataset's, and their rows and windows.

The example shows which columns an operation selects, by their names, and what it casts them to.
Those columns are then read afresh from the frame's own arrays.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch

from shim.fastpaths.base import check_range
from shim.fastpaths.tracing.gathers import window_length
from shim.fastpaths.tracing.items import symbol_for_items
from shim.fastpaths.tracing.rows import Array, Rows, dtype_of, shape_of
from shim.fastpaths.tracing.trace import INDICES, Method, Refusal, Symbol, Trace, constant, unwrap
from shim.patches import pandas

_BY_LABEL, _BY_POSITION = ("loc", "at"), ("iloc", "iat")
_WIDE = 64  # From so many columns on, pandas takes rows faster than a loop over them does.
_TEXT = ("str", "string")


class Table(Symbol):
    """Whole columns of `source`. The example has just the first row, so little is copied."""

    def __init__(self, trace: Trace, source: Any, select: Callable[[Any], Any], names: Any) -> None:
        super().__init__(trace, select(source.iloc[:1]))
        self.source, self._select, self.names = source, select, names

    @classmethod
    def of(cls, trace: Trace, source: Any) -> "Table":
        trace.context.watch(lambda: source.index)
        trace.context.watch(functools.partial(pandas.dtypes, source), by_value=True)
        if source.ndim == 1:
            return cls(trace, source, lambda table: table, None)
        columns = trace.context.watch(lambda: source.columns)
        if columns.nlevels > 1 or not columns.is_unique:
            raise Refusal("uses a frame whose columns lack plain, distinct names")
        return cls(trace, source, lambda table: table, list(columns))

    def _then(self, operation: Callable[[Any], Any]) -> "Table":
        """For an operation that keeps every row."""
        select, result = self._select, operation(self.example)
        names = self.names
        if isinstance(names, list) and not isinstance(result, np.ndarray):
            names = list(result.columns) if result.ndim == 2 else result.name
        return Table(self.trace, self.source, lambda table: operation(select(table)), names)

    def _to_numpy(self, dtype: Any = None) -> "Table":
        dtype = constant(dtype)
        # A cast to ints, or of anything but numbers, could raise for a row that no batch has.
        is_numeric = all(
            x.kind in "biuf" and isinstance(x, np.dtype) for x in pandas.dtypes(self.example)
        )
        if dtype is not None and not (is_numeric and np.dtype(dtype).kind == "f"):
            self.refuse("casts all of")
        return self._then(operator.methodcaller("to_numpy", dtype))

    def typed_example(self) -> object:
        return self.example

    def length(self) -> int:
        return len(self.source)

    def attribute(self, name: str) -> Any:
        if name == "shape":
            return (len(self.source), *self.example.shape[1:])
        if isinstance(self.example, np.ndarray):
            self.refuse(f"uses .{name} of")
        if name in (*_BY_LABEL, *_BY_POSITION):
            return _Accessor(self.trace, name, functools.partial(self._access, name))
        if name == "values":
            return self._then(operator.attrgetter(name))
        if name == "to_numpy":
            return Method(self.trace, self._to_numpy)
        if (
            self.example.ndim == 1
            or hasattr(type(self.example), name)
            or name in vars(self.example)
        ):
            self.refuse(f"uses .{name} of")
        return self.item(name)

    def item(self, key: Any) -> Symbol:
        if isinstance(self.example, np.ndarray):
            rows, *rest = key if type(key) is tuple else (key,)
            slot, head = self._rows(rows, by_label=False)
            is_window = type(rows) is slice
            selected = self._selection(slot, head if is_window else head[0], self.names)
            return selected.item((*[slice(None)] * is_window, *rest)) if rest else selected
        if self.example.ndim == 2 and type(key) is not slice:
            return self._then(operator.itemgetter(_labels(key)))
        return self._access("iloc" if type(key) is slice else "loc", key)

    def _access(self, accessor: str, key: Any) -> Symbol:
        rows, *rest = key if type(key) is tuple else (key,)
        columns = tuple(map(_labels, rest))

        def get(table: Any, first: object) -> Any:
            return getattr(table, accessor)[(first, *columns) if columns else first]

        if type(rows) is slice and rows.start is rows.stop is rows.step is None:
            return self._then(lambda table: get(table, slice(None)))
        slot, head = self._rows(rows, accessor in _BY_LABEL)
        if type(rows) is slice:
            example = get(head, slice(None))
            names = list(example.columns) if example.ndim == 2 else example.name
            return self._selection(slot, example, None if self.names is None else names)
        example, names = get(head, head.index[0] if accessor in _BY_LABEL else 0), self.names
        if pandas.is_a(example, "Series"):
            names = list(example.index)
        elif columns:
            names = head.columns[columns[0]] if accessor in _BY_POSITION else columns[0]
        return self._selection(slot, example, names)

    def _rows(self, rows: Any, by_label: bool) -> tuple[int, Any]:
        """The slot of the rows' positions, and as many of the first rows as one sample has."""
        trace, index, is_window = self.trace, self.source.index, type(rows) is slice
        start = unwrap(rows.start if is_window else rows)
        if (
            not isinstance(start, Rows)
            or type(start.example) is torch.Tensor
            or (is_window and by_label)
        ):
            self.refuse("has an unusual index into")
        slot, count = start.as_index(), window_length(trace, rows) if is_window else 1
        if by_label and not (
            pandas.is_a(index, "RangeIndex") and (index.start, index.step) == (0, 1)
        ):
            if index.dtype.kind != "i" or not index.is_unique:
                self.refuse("looks up labels that are not distinct ints in")
            slot = trace.add(index.get_indexer, slot)
        trace.add(functools.partial(check_range, length=max(len(index) - count + 1, 0)), slot)
        if is_window:
            slot = trace.add(lambda starts: starts[:, None] + np.arange(count), slot)
        return slot, self._select(self.source.iloc[:count])

    def _selection(self, slot: int, example: Any, names: Any) -> Symbol:
        source = self.source
        if isinstance(self.names, list):  # A row's dtype depends on every column's.
            every = pandas.dtypes(source)
            dtypes = {every[place] for place in _places(source, self.names)}
            # With a categorical or nullable one, it also depends on whether a value is missing.
            is_plain = all(isinstance(each, np.dtype) or each.name in _TEXT for each in dtypes)
            if np.ndim(example) and not is_plain:
                raise Refusal("takes a row of a frame with a categorical or nullable column")
        return _selected(self.trace, source, slot, example, names, ())


class _Accessor(Symbol):
    def __init__(self, trace: Trace, name: str, get: Callable[[Any], Symbol]) -> None:
        super().__init__(trace, name)
        self._get = get

    def item(self, key: Any) -> Symbol:
        return self._get(key)


def _places(frame: Any, names: list[Any]) -> list[int]:
    known = dict(zip(frame.columns.tolist(), itertools.count()))
    return [known[name] for name in names]


def _labels(key: Any) -> Any:
    labels = constant(key)
    is_mask = np.asarray(labels, object).ndim and any(
        isinstance(x, bool | np.bool_) for x in labels
    )
    if is_mask or callable(labels):
        raise Refusal("selects from a frame by a mask")
    return labels


def _selected(
    trace: Trace, source: Any, slot: int, example: Any, names: Any, casts: tuple[np.dtype[Any], ...]
) -> Symbol:
    """`names` is a list of columns, or one. `casts` has the dtypes that they have been through."""
    is_pandas = pandas.is_a(example, "Series", "DataFrame")
    dtype = (
        getattr(example, "dtype", None) if is_pandas or isinstance(example, np.ndarray) else None
    )
    if is_pandas or dtype == np.object_:
        later = () if dtype is None or dtype in casts[-1:] else (dtype,)
        return _Selection(trace, example, source, slot, names, (*casts, *later))
    many = isinstance(names, list)
    places = [0] if source.ndim == 1 else _places(source, names if many else [names])
    if type(example) is str and not many and all(x == np.object_ or x.name in _TEXT for x in casts):

        def cells(rows: Array, indices: Array) -> list[Any]:
            column = pandas.column(source, places[0])
            return [column[row] for row in np.broadcast_to(rows, indices.shape).tolist()]

        return symbol_for_items(trace, example, trace.add(cells, slot, INDICES))
    every = pandas.dtypes(source)
    one_of_each = {every[place]: place for place in places}.values()
    own = [dtype_of(pandas.column(source, place)) for place in one_of_each]
    first, is_whole = np.result_type(*own), places == list(range(len(every)))

    def read(rows: Array) -> Array:
        if len(places) > _WIDE:
            taken = source.take(rows.ravel())
            taken = taken if is_whole else taken.take(places, axis=1)
            return cast(Array, taken.to_numpy(first, copy=True).reshape(*rows.shape, -1))
        out = np.empty((len(places), *rows.shape), first)
        for part, place in zip(out, places, strict=True):
            part[...] = pandas.column(source, place)[rows]
        return np.moveaxis(out, 0, -1) if many else out[0]

    read_slot = trace.add(read, slot, key=(id(source), tuple(places), many))
    rows = Rows(trace, np.zeros(shape_of(example), first), read_slot)
    targets = [each for each in (*casts, dtype_of(example)) if each != np.object_]
    if first.kind == "f" != targets[0].kind and np.dtype(np.int64) in own:
        raise Refusal("converts a row of mixed columns to ints")  # They would go through floats.
    for each in targets:
        rows = rows.cast(np.zeros(rows.shape, each))
    return rows.cast(example)


class _Selection(Symbol):
    """A row as a series, a window of a frame or series, or an array of objects, yet unread."""

    def __init__(
        self, trace: Trace, example: Any, source: Any, slot: int, names: Any, casts: tuple[Any, ...]
    ) -> None:
        super().__init__(trace, example)
        self._names = names
        self._with = functools.partial(_selected, trace, source, slot, casts=casts)

    def attribute(self, name: str) -> Any:
        example = self.example
        if name == "values" and not isinstance(example, np.ndarray):
            return self._with(example.values, self._names)
        if name in ("to_numpy", "astype") and not (
            name == "astype" and pandas.is_a(example, "DataFrame")
        ):
            return Method(self.trace, functools.partial(self._cast, name))
        if name in ("iloc", "loc"):
            return _Accessor(
                self.trace, name, lambda key: self._pick(lambda x: getattr(x, name)[_labels(key)])
            )
        if name == "drop":
            return Method(self.trace, lambda labels: self._pick(lambda x: x.drop(_labels(labels))))
        if hasattr(type(example), name):
            self.refuse(f"uses .{name} of")
        return self.item(name)

    def typed_example(self) -> object:
        return self.example

    def _cast(self, method: str, dtype: Any = None) -> Symbol:
        example = getattr(self.example, method)(constant(dtype))
        if dtype is not None:
            # The cast can raise for any column, even one that the code does not go on to read.
            whole = self._with(np.asarray(example), self._names)
            if not isinstance(whole, Rows):
                self.refuse("casts to something other than numbers")
            whole.values()
        return self._with(example, self._names)

    def converted(self, convert: Callable[[Any], Any]) -> Symbol:
        example = convert(self.example)
        if not isinstance(example, np.ndarray) or example.shape != self.example.shape:
            self.refuse("converts")
        return self._with(example, self._names)

    def item(self, key: Any) -> Symbol:
        labels = _labels(key)
        if pandas.is_a(self.example, "DataFrame") and type(labels) is not slice:
            example = self.example[labels]
            return self._with(example, list(example.columns) if example.ndim == 2 else example.name)
        return self._pick(operator.itemgetter(labels))

    def _pick(self, select: Callable[[Any], Any]) -> Symbol:
        """The same selection from the columns' names shows which they are."""
        if self.example.ndim != 1 or not isinstance(self._names, list):
            self.refuse("selects rows of")
        is_array = isinstance(self.example, np.ndarray)
        names = select(
            np.array(self._names, object) if is_array else self.example.index.to_series()
        )
        return self._with(select(self.example), list(names) if np.ndim(names) else names)
