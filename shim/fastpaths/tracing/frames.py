"""The dataset's pandas frames and series, and their rows and windows.

The example shows which columns an operation selects, by their names, and what it casts them to.
Each batch then reads those columns afresh from the frame's own arrays.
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
from shim.fastpaths.tracing.trace import (
    INDICES,
    Method,
    Refusal,
    Step,
    Symbol,
    Trace,
    constant,
    unwrap,
)
from shim.patches import pandas

_BY_LABEL = ("loc", "at")
_BY_POSITION = ("iloc", "iat")
_WIDE = 64  # From so many columns on, pandas takes rows faster than a loop over them does.
_TEXT = ("str", "string")  # These are the names of pandas's dtypes for strings.


class Table(Symbol):
    """Whole columns of a frame or series. The example has just the first row, so little is copied.

    Args:
        trace: The trace that this symbol belongs to.
        source: The dataset's own frame or series.
        select: What the traced code has done to `source`, as a function of any of its rows.
        names: A list of the selected columns' names, or one name, or None if `source` is a series.
    """

    def __init__(self, trace: Trace, source: Any, select: Callable[[Any], Any], names: Any) -> None:
        super().__init__(trace, select(source.iloc[:1]))
        self.source = source
        self._select = select
        self.names = names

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

    def _followed_by(self, operation: Callable[[Any], Any]) -> "Table":
        """Return this table after an operation that keeps every row."""
        select = self._select
        result = operation(self.example)
        names = self.names
        if isinstance(names, list) and not isinstance(result, np.ndarray):
            names = _column_names(result)
        return Table(self.trace, self.source, lambda table: operation(select(table)), names)

    def _to_numpy(self, dtype: Any = None) -> "Table":
        dtype = constant(dtype)
        # A cast to ints, or of anything but numbers, could raise for a row that no batch has.
        dtypes = pandas.dtypes(self.example)
        is_numeric = all(each.kind in "biuf" and isinstance(each, np.dtype) for each in dtypes)
        if dtype is not None and not (is_numeric and np.dtype(dtype).kind == "f"):
            self.refuse("casts all of")
        return self._followed_by(operator.methodcaller("to_numpy", dtype))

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
            return self._followed_by(operator.attrgetter(name))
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
            return self._item_of_array(key)
        if type(key) is slice:
            return self._access("iloc", key)
        if self.example.ndim == 2:
            return self._followed_by(operator.itemgetter(_labels(key)))
        return self._access("loc", key)

    def _item_of_array(self, key: Any) -> Symbol:
        """Index a table that the traced code has converted to a NumPy array."""
        rows, *rest = key if type(key) is tuple else (key,)
        slot, head = self._locate_rows(rows, by_label=False)
        is_window = type(rows) is slice
        example = head if is_window else head[0]
        selected = self._selection(slot, example, self.names)
        if not rest:
            return selected
        if is_window:
            rest = [slice(None), *rest]
        columns: Symbol = selected.item(tuple(rest))
        return columns

    def _access(self, accessor: str, key: Any) -> Symbol:
        """Trace `table.loc[key]`, or the same with another `accessor`, such as "iloc"."""
        rows, *rest = key if type(key) is tuple else (key,)
        columns = tuple(map(_labels, rest))
        by_label = accessor in _BY_LABEL

        def get(table: Any, row_key: object) -> Any:
            full_key = (row_key, *columns) if columns else row_key
            return getattr(table, accessor)[full_key]

        is_slice = type(rows) is slice
        if is_slice and rows.start is None and rows.stop is None and rows.step is None:
            return self._followed_by(lambda table: get(table, slice(None)))
        slot, head = self._locate_rows(rows, by_label)
        if is_slice:
            example = get(head, slice(None))
            names = None if self.names is None else _column_names(example)
            return self._selection(slot, example, names)
        first_row = head.index[0] if by_label else 0
        example = get(head, first_row)
        if pandas.is_a(example, "Series"):
            names = list(example.index)
        elif not columns:
            names = self.names
        elif by_label:
            names = columns[0]
        else:
            names = head.columns[columns[0]]
        return self._selection(slot, example, names)

    def _locate_rows(self, rows: Any, by_label: bool) -> tuple[int, Any]:
        """Return the slot of the rows' positions, and the table's head, as long as one sample."""
        trace = self.trace
        index = self.source.index
        is_window = type(rows) is slice
        start = unwrap(rows.start if is_window else rows)
        if (
            not isinstance(start, Rows)
            or type(start.example) is torch.Tensor
            or (is_window and by_label)
        ):
            self.refuse("has an unusual index into")
        slot = start.as_index()
        count = window_length(trace, rows) if is_window else 1
        if by_label and not _labels_are_positions(index):
            if index.dtype.kind != "i" or not index.is_unique:
                self.refuse("looks up labels that are not distinct ints in")
            slot = trace.add(index.get_indexer, slot)
        possible_starts = max(len(index) - count + 1, 0)
        trace.add(functools.partial(check_range, length=possible_starts), slot)
        if is_window:
            slot = trace.add(lambda starts: starts[:, None] + np.arange(count), slot)
        return slot, self._select(self.source.iloc[:count])

    def _selection(self, slot: int, example: Any, names: Any) -> Symbol:
        source = self.source
        if isinstance(self.names, list):  # A row's dtype depends on every column's.
            all_dtypes = pandas.dtypes(source)
            dtypes = {all_dtypes[place] for place in _column_positions(source, self.names)}
            # With a categorical or nullable column, it also depends on whether a value is missing.
            is_plain = all(isinstance(each, np.dtype) or each.name in _TEXT for each in dtypes)
            if np.ndim(example) and not is_plain:
                raise Refusal("takes a row of a frame with a categorical or nullable column")
        return _symbol_for_selection(self.trace, source, slot, example, names, ())


class _Accessor(Symbol):
    """An attribute such as `.loc` or `.iloc`, which can only be subscripted."""

    def __init__(self, trace: Trace, name: str, get: Callable[[Any], Symbol]) -> None:
        super().__init__(trace, name)
        self._get = get

    def item(self, key: Any) -> Symbol:
        return self._get(key)


def _column_positions(frame: Any, names: list[Any]) -> list[int]:
    positions = dict(zip(frame.columns.tolist(), itertools.count()))
    return [positions[name] for name in names]


def _column_names(table: Any) -> Any:
    """Return a list of the names of a frame's columns, or the one name of a series."""
    return list(table.columns) if table.ndim == 2 else table.name


def _labels_are_positions(index: Any) -> bool:
    return pandas.is_a(index, "RangeIndex") and index.start == 0 and index.step == 1


def _labels(key: Any) -> Any:
    """Return the real labels that `key` selects by. Raise if it is a mask or a function."""
    labels = constant(key)
    is_sequence = np.asarray(labels, object).ndim > 0
    is_mask = is_sequence and any(isinstance(label, bool | np.bool_) for label in labels)
    if is_mask or callable(labels):
        raise Refusal("selects from a frame by a mask")
    return labels


def _symbol_for_selection(
    trace: Trace, source: Any, slot: int, example: Any, names: Any, casts: tuple[np.dtype[Any], ...]
) -> Symbol:
    """Return the symbol for some rows and columns. They are read once they are numbers or text.

    Args:
        trace: The trace to add steps to.
        source: The dataset's own frame or series.
        slot: The slot that holds the rows' positions.
        example: The real selection for index 0.
        names: A list of the columns' names, or the name of a single column.
        casts: The dtypes that the values have been cast to so far, in order.
    """
    is_pandas = pandas.is_a(example, "Series", "DataFrame")
    dtype = None
    if is_pandas or isinstance(example, np.ndarray):
        dtype = getattr(example, "dtype", None)
    if is_pandas or dtype == np.object_:
        if dtype is not None and dtype not in casts[-1:]:
            casts = (*casts, dtype)
        return _Selection(trace, example, source, slot, names, casts)

    has_many = isinstance(names, list)
    if source.ndim == 1:
        places = [0]
    elif has_many:
        places = _column_positions(source, names)
    else:
        places = _column_positions(source, [names])
    is_one_string = type(example) is str and not has_many
    if is_one_string and all(each == np.object_ or each.name in _TEXT for each in casts):
        step = _cell_reader(source, places[0])
        return symbol_for_items(trace, example, trace.add(step, slot, INDICES))

    all_dtypes = pandas.dtypes(source)
    place_by_dtype = {all_dtypes[place]: place for place in places}
    column_dtypes = [dtype_of(pandas.column(source, place)) for place in place_by_dtype.values()]
    common_dtype = np.result_type(*column_dtypes)
    step = _number_reader(source, places, common_dtype, has_many)
    read_slot = trace.add(step, slot, key=(id(source), tuple(places), has_many))
    rows = Rows(trace, np.zeros(shape_of(example), common_dtype), read_slot)
    targets = [each for each in (*casts, dtype_of(example)) if each != np.object_]
    ints_become_floats = common_dtype.kind == "f" and np.dtype(np.int64) in column_dtypes
    if ints_become_floats and targets[0].kind != "f":
        # We would take the ints through floats, which cannot hold them all.
        raise Refusal("converts a row of mixed columns to ints")
    for target in targets:
        rows = rows.cast(np.zeros(rows.shape, target))
    return rows.cast(example)


def _cell_reader(source: Any, place: int) -> Step:
    """Return a step that lists each row's object from the column at position `place`."""

    def read_cells(rows: Array, indices: Array) -> list[Any]:
        column = pandas.column(source, place)
        return [column[row] for row in np.broadcast_to(rows, indices.shape).tolist()]

    return read_cells


def _number_reader(source: Any, places: list[int], dtype: np.dtype[Any], has_many: bool) -> Step:
    """Return a step that reads the columns at `places`. With `has_many`, they are its last axis."""
    has_all_columns = places == list(range(len(pandas.dtypes(source))))

    def read_numbers(rows: Array) -> Array:
        if len(places) > _WIDE:
            taken = source.take(rows.ravel())
            if not has_all_columns:
                taken = taken.take(places, axis=1)
            return cast(Array, taken.to_numpy(dtype, copy=True).reshape(*rows.shape, -1))
        out = np.empty((len(places), *rows.shape), dtype)
        for part, place in zip(out, places, strict=True):
            part[...] = pandas.column(source, place)[rows]
        return np.moveaxis(out, 0, -1) if has_many else out[0]

    return read_numbers


class _Selection(Symbol):
    """Rows that are yet to be read: a row as a series, a window, or an array of objects."""

    def __init__(
        self, trace: Trace, example: Any, source: Any, slot: int, names: Any, casts: tuple[Any, ...]
    ) -> None:
        super().__init__(trace, example)
        self._names = names
        self._symbol_for = functools.partial(
            _symbol_for_selection, trace, source, slot, casts=casts
        )

    def attribute(self, name: str) -> Any:
        example = self.example
        if name == "values" and not isinstance(example, np.ndarray):
            return self._symbol_for(example.values, self._names)
        if name == "to_numpy" or (name == "astype" and not pandas.is_a(example, "DataFrame")):
            return Method(self.trace, functools.partial(self._cast, name))
        if name in ("iloc", "loc"):
            return _Accessor(self.trace, name, functools.partial(self._access, name))
        if name == "drop":
            return Method(self.trace, self._drop)
        if hasattr(type(example), name):
            self.refuse(f"uses .{name} of")
        return self.item(name)

    def _access(self, accessor: str, key: Any) -> Symbol:
        return self._pick(lambda row: getattr(row, accessor)[_labels(key)])

    def _drop(self, labels: Any) -> Symbol:
        return self._pick(lambda row: row.drop(_labels(labels)))

    def typed_example(self) -> object:
        return self.example

    def _cast(self, method: str, dtype: Any = None) -> Symbol:
        example = getattr(self.example, method)(constant(dtype))
        if dtype is not None:
            # The cast can raise for any column, even one that the code does not go on to read.
            whole = self._symbol_for(np.asarray(example), self._names)
            if not isinstance(whole, Rows):
                self.refuse("casts to something other than numbers")
            whole.values()
        return self._symbol_for(example, self._names)

    def converted(self, convert: Callable[[Any], Any]) -> Symbol:
        example = convert(self.example)
        if not isinstance(example, np.ndarray) or example.shape != self.example.shape:
            self.refuse("converts")
        return self._symbol_for(example, self._names)

    def item(self, key: Any) -> Symbol:
        labels = _labels(key)
        if pandas.is_a(self.example, "DataFrame") and type(labels) is not slice:
            example = self.example[labels]
            return self._symbol_for(example, _column_names(example))
        return self._pick(operator.itemgetter(labels))

    def _pick(self, select: Callable[[Any], Any]) -> Symbol:
        """Select some columns of one row. Applying `select` to their names shows which they are."""
        if self.example.ndim != 1 or not isinstance(self._names, list):
            self.refuse("selects rows of")
        if isinstance(self.example, np.ndarray):
            names = select(np.array(self._names, object))
        else:
            names = select(self.example.index.to_series())
        example = select(self.example)
        if np.ndim(names):
            names = list(names)
        return self._symbol_for(example, names)
