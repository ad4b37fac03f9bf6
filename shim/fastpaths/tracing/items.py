"""Python objects that depend on the index: the items of a list or a dict, and their own items.

Any row may hold anything, so each step checks that all its rows are of the example's type.
"""

import functools
import itertools
import operator
import pathlib
import struct
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any, cast

import numpy as np
import torch

from shim.fastpaths.base import Form, Unsupported
from shim.fastpaths.tracing.gathers import window_length
from shim.fastpaths.tracing.rows import Array, Rows, dtype_of, shape_of
from shim.fastpaths.tracing.trace import (
    INDICES,
    Method,
    Symbol,
    Trace,
    constant,
    example_of,
    unwrap,
    wrap,
)

_MAX_UNPACKED = 64  # The traced code may loop over a row with at most so many items.


def is_path(value: object) -> bool:
    return type(value) in (str, pathlib.PosixPath, pathlib.WindowsPath)


def texts(function: Callable[..., Any], trace: Trace, *arguments: Any) -> Any:
    """Trace a call that makes a string or a path and has no effect. It is repeated for each row."""
    parts = [_text_argument(function, trace, argument) for argument in arguments]
    examples = [part.example if isinstance(part, Items) else part for part in parts]
    example = function(*examples)
    slots = [part.slot for part in parts if isinstance(part, Items)]
    if not slots:
        return trace.known(example)
    repeats = [None if isinstance(part, Items) else itertools.repeat(part) for part in parts]

    def step(*columns: list[Any]) -> list[Any]:
        remaining = iter(columns)
        iterables = [next(remaining) if repeat is None else repeat for repeat in repeats]
        return list(map(function, *iterables))

    return symbol_for_items(trace, example, trace.add(step, *slots))


def _text_argument(function: Callable[..., Any], trace: Trace, argument: Any) -> Any:
    """Return `Items` for an argument that depends on the index, and otherwise its real value."""
    symbol = unwrap(argument)
    if not isinstance(symbol, Symbol):
        return constant(symbol)
    if function is str and isinstance(symbol, Rows) and isinstance(symbol.example, Integral):
        slot = trace.add(list, for_each_row(trace, symbol))
        return Items(trace, symbol.example, slot)
    if not is_path(symbol.typed_example()):
        symbol.refuse("makes text of")
    return symbol if isinstance(symbol, Items) else symbol.example


def symbol_for_items(trace: Trace, example: Any, slot: int) -> Symbol:
    """Return the symbol for a `slot` that holds a list with one object for each row."""
    kind = type(example)
    trace.add(functools.partial(_require_all, type, kind), slot)
    if kind in (list, tuple, dict) or is_path(example):
        return Items(trace, example, slot)
    dtype = dtype_of(example)
    shape = shape_of(example)
    if kind not in (torch.Tensor, np.ndarray, np.memmap):
        array_slot = trace.add(functools.partial(np.array, dtype=dtype), slot)
        numbers = Rows(trace, example, array_slot)
        numbers.objects = Objects(trace, example, slot)
        return numbers
    if trace.context.form is Form.SAMPLES:
        return Objects(trace, example, slot)
    is_tensor = kind is torch.Tensor
    # Strides are checked too, since they decide whether a view raises, and the layout of a stack.
    strides = kind.stride if is_tensor else operator.attrgetter("strides")
    for getter in (operator.attrgetter("dtype"), strides):
        trace.add(functools.partial(_require_all, getter, getter(example)), slot)
    if len(shape) != 1:
        trace.add(functools.partial(_require_all, operator.attrgetter("shape"), shape), slot)
        stack = _stack_tensors if is_tensor else np.stack
        return Rows(trace, example, trace.add(stack, slot))
    # Rows with one axis may differ in length, so they are put end to end.
    join = _join_tensors if is_tensor else np.concatenate
    joined_slot = trace.add(join, slot)
    return Rows(trace, example, joined_slot, lengths=trace.add(_lengths, slot))


def _stack_tensors(rows: list[torch.Tensor]) -> Array:
    return torch.stack(rows).numpy()


def _join_tensors(rows: list[torch.Tensor]) -> Array:
    return torch.cat(rows).numpy()


def look_up(trace: Trace, container: Any, key: Any) -> Symbol:
    """Trace `container[key]`, where the key depends on the index.

    The container is a list, tuple, range or dict of the dataset's. Each batch reads it afresh.
    """
    example = container[example_of(key)]
    if type(key) is slice:
        starts = for_each_row(trace, unwrap(key.start))
        length = window_length(trace, key)

        def windows(rows: Array) -> list[Any]:
            return [container[row : row + length] for row in rows.tolist()]

        return symbol_for_items(trace, example, trace.add(windows, starts))
    symbol = unwrap(key)
    get = container.__getitem__
    if isinstance(symbol, Items) and type(symbol.example) is str:
        slot = trace.add(lambda keys: list(map(get, keys)), symbol.slot)
        return symbol_for_items(trace, example, slot)
    if not isinstance(symbol, Rows):
        symbol.refuse("takes for an index")
    slot = trace.add(lambda rows: list(map(get, rows.tolist())), for_each_row(trace, symbol))
    return symbol_for_items(trace, example, slot)


def for_each_row(trace: Trace, index: Rows) -> int:
    """Return a slot with one index for each row, even if that index is the same for all rows.

    It is broadcast now, since a list of items has no axis that could be broadcast later.
    """
    slot = index.as_index()
    if slot == INDICES:
        return slot
    return trace.add(lambda rows, indices: np.broadcast_to(rows, indices.shape), slot, INDICES)


def _require_all(getter: Callable[[Any], object], expected: object, rows: list[Any]) -> None:
    """Raise unless `getter` gives `expected` for every row."""
    if list(map(getter, rows)).count(expected) != len(rows):
        raise Unsupported("a row differs in type or size from the first")


def _first_type(row: Sequence[object]) -> type:
    return type(row[0])


def _lengths(rows: list[Any]) -> list[int]:
    return list(map(len, rows))


class Objects(Symbol):
    """An object of any size for each row. It is converted row by row, by the real operation."""

    def __init__(self, trace: Trace, example: Any, slot: int) -> None:
        super().__init__(trace, example)
        self.slot = slot

    def typed_example(self) -> object:
        return self.example

    def first_row(self) -> Any:
        return self.example

    def converted(self, convert: Callable[[Any], Any]) -> Symbol:
        slot = self.trace.add(lambda rows: list(map(convert, rows)), self.slot)
        return Objects(self.trace, convert(self.example), slot)

    def attribute(self, name: str) -> Any:
        if name not in ("float", "long", "int", "clone") or type(self.example) is not torch.Tensor:
            self.refuse(f"uses .{name} of")
        return Method(self.trace, lambda: self.converted(operator.methodcaller(name)))


class Items(Objects):
    """A list, a tuple, a dict, a string or a path for each row."""

    def _require_uniform(self, getter: Callable[[Any], object]) -> Any:
        """Return what `getter` gives for the example, and add a check that every row agrees."""
        expected = getter(self.example)
        self.trace.add(functools.partial(_require_all, getter, expected), self.slot, key=getter)
        return expected

    def item(self, key: Any) -> Symbol:
        get = operator.itemgetter(constant(key))
        example = get(self.example)
        slot = self.trace.add(lambda rows: list(map(get, rows)), self.slot)
        return symbol_for_items(self.trace, example, slot)

    def length(self) -> int:
        return int(self._require_uniform(len))

    def keys(self) -> Sequence[Any]:
        """Return the keys of a dict, or the positions in a sequence."""
        if self.length() > _MAX_UNPACKED or type(self.example) is str:
            self.refuse("loops over")
        keys = (
            self._require_uniform(tuple) if type(self.example) is dict else range(len(self.example))
        )
        return cast(Sequence[Any], constant(keys))

    def iterate(self) -> Iterator[Any]:
        keys = self.keys()
        if type(self.example) is dict:
            return iter(list(keys))
        return iter([wrap(self.item(key)) for key in keys])

    def contains(self, key: Any) -> bool:
        if type(self.example) is not dict:
            self.refuse("searches")
        return constant(key) in dict.fromkeys(self.keys())

    def attribute(self, name: str) -> Any:
        if type(self.example) is not dict:
            self.refuse(f"uses .{name} of")
        return dict_method(self, name)

    def arithmetic(self, operation: Callable[..., Any], operands: Sequence[Any]) -> Any:
        return joined(self, operation, operands)

    def converted(self, convert: Callable[[Any], Any]) -> Symbol:
        if self.trace.context.form is Form.SAMPLES:
            return super().converted(convert)
        example = convert(self.example)
        rows = self.as_numbers()
        if shape_of(example) != rows.shape:
            self.refuse("changes the shape or kind of")
        if rows.dtype.kind == "f" and dtype_of(example).kind != "f":
            self.refuse("changes the shape or kind of")
        return rows.cast(example)

    def for_a_collator(self) -> Rows:
        """Return these lists as numbers for a collator.

        They must be flat lists, since collators pad nothing else. Their first numbers must be of
        one type, since some collators take the dtype from the first number.
        """
        if type(self.example) is not list or isinstance(self.example[0], list | tuple):
            self.refuse("gives a collator")
        self._require_uniform(_first_type)
        return self.as_numbers()

    def as_numbers(self) -> Rows:
        """Return lists of ints or of floats as an array. Only flat lists may differ in length."""
        if type(self.example) not in (list, tuple):
            self.refuse("converts")
        example = np.array(self.example)
        if example.dtype not in (np.int64, np.float64) or not example.size:
            self.refuse("converts")
        pack = _pack_ints if example.dtype == np.int64 else _pack_floats
        shape = example.shape
        if len(shape) == 1:
            lengths = self.trace.add(_lengths, self.slot)
            return Rows(self.trace, example, self.trace.add(pack, self.slot), lengths=lengths)

        def pack_nested(rows: list[Any]) -> Array:
            for size in shape:
                innermost_lists = rows
                _require_all(len, size, rows)
                if not set(map(type, rows)) <= {list, tuple}:
                    raise Unsupported("a list holds something other than lists")
                rows = list(itertools.chain.from_iterable(rows))
            return pack(innermost_lists).reshape(-1, *shape)

        return Rows(self.trace, example, self.trace.add(pack_nested, self.slot))


def joined(symbol: Symbol, operation: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Trace `folder / name` or `name + suffix`."""
    if not is_path(symbol.example) or operation not in (operator.add, operator.truediv):
        symbol.refuse("computes with")
    return texts(operation, symbol.trace, *operands)


def dict_method(symbol: Symbol, name: str) -> Method:
    """Return a method of a symbol that acts as a dict. Only methods that just read are allowed."""
    mapping = wrap(symbol)
    methods: dict[str, Callable[..., Any]] = {
        "keys": lambda: dict.fromkeys(iter(mapping)).keys(),
        "values": lambda: {key: mapping[key] for key in mapping}.values(),
        "items": lambda: {key: mapping[key] for key in mapping}.items(),
        "get": lambda key, default=None, /: mapping[key] if key in mapping else default,  # noqa: SIM401
    }
    if type(symbol.example) is dict:  # Another mapping's copy is of its own class.
        methods["copy"] = lambda: {key: mapping[key] for key in mapping}
    if name not in methods:
        symbol.refuse(f"uses .{name} of")
    return Method(symbol.trace, methods[name])


def _pack_ints(rows: list[Any]) -> Array:
    # A sum is an int only if every term is an int or a bool. That is the quickest check.
    _require_all(_first_type, int, rows)
    _require_all(type, int, list(map(sum, rows)))
    try:
        packed = b"".join([struct.pack(f"{len(row)}q", *row) for row in rows])
    except struct.error:
        raise Unsupported("a list of ints holds something else") from None
    return np.frombuffer(packed, np.int64).copy()


def _pack_floats(rows: list[Any]) -> Array:
    values = list(itertools.chain.from_iterable(rows))
    kinds = set(map(type, values))
    if not kinds <= {int, float} or not all(float in map(type, row) for row in rows):
        raise Unsupported("a list of floats holds something else")
    packed = struct.pack(f"{len(values)}d", *values)
    return np.frombuffer(packed, np.float64).copy()
