"""Python objects that depend on the index: the items of a list or a dict, and their own items.

The last row may hold anything, so each step checks that all its rows are of the example's type.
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

_MAX_UNPACKED = 64


def is_path(value: object) -> bool:
    return type(value) in (str, pathlib.PosixPath, pathlib.WindowsPath)


def texts(function: Callable[..., Any], trace: Trace, *arguments: Any) -> Any:
    """A call that makes a string or a path, and has no effect. It is made for each row."""
    parts: list[Any] = []
    for symbol in map(unwrap, arguments):
        if function is str and isinstance(symbol, Rows) and isinstance(symbol.example, Integral):
            parts.append(Items(trace, symbol.example, trace.add(list, for_each_row(trace, symbol))))
        elif isinstance(symbol, Symbol) and not is_path(symbol.typed_example()):
            symbol.refuse("makes text of")
        elif isinstance(symbol, Symbol):
            parts.append(symbol if isinstance(symbol, Items) else symbol.example)
        else:
            parts.append(constant(symbol))
    example = function(*(x.example if isinstance(x, Items) else x for x in parts))
    if not (slots := [x.slot for x in parts if isinstance(x, Items)]):
        return trace.known(example)
    fixed = [None if isinstance(x, Items) else itertools.repeat(x) for x in parts]

    def step(*columns: list[Any]) -> list[Any]:
        given = iter(columns)
        return list(map(function, *[x or next(given) for x in fixed]))

    return symbol_for_items(trace, example, trace.add(step, *slots))


def symbol_for_items(trace: Trace, example: Any, slot: int) -> Symbol:
    """`slot` has a list with an object for each row."""
    kind = type(example)
    trace.add(functools.partial(_require_all, type, kind), slot)
    if kind in (list, tuple, dict) or is_path(example):
        return Items(trace, example, slot)
    dtype, shape = dtype_of(example), shape_of(example)
    if kind not in (torch.Tensor, np.ndarray, np.memmap):
        numbers = Rows(trace, example, trace.add(functools.partial(np.array, dtype=dtype), slot))
        numbers.objects = Objects(trace, example, slot)
        return numbers
    if trace.context.form is Form.SAMPLES:
        return Objects(trace, example, slot)
    # Strides decide what a view raises, and the layout of a stack.
    strides = operator.attrgetter("strides") if kind is not torch.Tensor else kind.stride
    for getter in (operator.attrgetter("dtype"), strides):
        trace.add(functools.partial(_require_all, getter, getter(example)), slot)
    if len(shape) != 1:
        trace.add(functools.partial(_require_all, operator.attrgetter("shape"), shape), slot)
        stack = (lambda rows: torch.stack(rows).numpy()) if kind is torch.Tensor else np.stack
        return Rows(trace, example, trace.add(stack, slot))
    join = (lambda rows: torch.cat(rows).numpy()) if kind is torch.Tensor else np.concatenate
    return Rows(trace, example, trace.add(join, slot), lengths=trace.add(_lengths, slot))


def look_up(trace: Trace, container: Any, key: Any) -> Symbol:
    """`container[key]`, for a list, tuple, range or dict of the dataset's. It is read afresh."""
    example = container[example_of(key)]
    if type(key) is slice:
        starts, length = for_each_row(trace, unwrap(key.start)), window_length(trace, key)
        slot = trace.add(
            lambda rows: [container[row : row + length] for row in rows.tolist()], starts
        )
        return symbol_for_items(trace, example, slot)
    symbol, get = unwrap(key), container.__getitem__
    if isinstance(symbol, Items) and type(symbol.example) is str:
        return symbol_for_items(
            trace, example, trace.add(lambda keys: list(map(get, keys)), symbol.slot)
        )
    if not isinstance(symbol, Rows):
        symbol.refuse("takes for an index")
    slot = trace.add(lambda rows: list(map(get, rows.tolist())), for_each_row(trace, symbol))
    return symbol_for_items(trace, example, slot)


def for_each_row(trace: Trace, index: Rows) -> int:
    """A list of items has no axis that could be broadcast later."""
    slot = index.as_index()
    if slot == INDICES:
        return slot
    return trace.add(lambda rows, indices: np.broadcast_to(rows, indices.shape), slot, INDICES)


def _require_all(getter: Callable[[Any], object], expected: object, rows: list[Any]) -> None:
    if list(map(getter, rows)).count(expected) != len(rows):
        raise Unsupported("a row differs in type or size from the first")


def _first_type(row: Sequence[object]) -> type:
    return type(row[0])


def _lengths(rows: list[Any]) -> list[int]:
    return list(map(len, rows))


class Objects(Symbol):
    """Each row's own object, of any size. It is converted row by row, by the real operation."""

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
    """Lists, tuples, dicts, strings or paths."""

    def _require(self, getter: Callable[[Any], object]) -> Any:
        expected = getter(self.example)
        self.trace.add(functools.partial(_require_all, getter, expected), self.slot, key=getter)
        return expected

    def item(self, key: Any) -> Symbol:
        get = operator.itemgetter(constant(key))
        example = get(self.example)
        slot = self.trace.add(lambda rows: list(map(get, rows)), self.slot)
        return symbol_for_items(self.trace, example, slot)

    def length(self) -> int:
        return int(self._require(len))

    def keys(self) -> Sequence[Any]:
        """Those of a dict, or the places in a sequence."""
        if self.length() > _MAX_UNPACKED or type(self.example) is str:
            self.refuse("loops over")
        keys = self._require(tuple) if type(self.example) is dict else range(len(self.example))
        return cast(Sequence[Any], constant(keys))

    def iterate(self) -> Iterator[Any]:
        is_dict = type(self.example) is dict
        return iter([key if is_dict else wrap(self.item(key)) for key in self.keys()])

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
        if shape_of(example) != rows.shape or rows.dtype.kind == "f" != dtype_of(example).kind:
            self.refuse("changes the shape or kind of")
        return rows.cast(example)

    def for_a_collator(self) -> Rows:
        """Collators pad only lists, and some take the dtype from the first number."""
        if type(self.example) is not list or isinstance(self.example[0], list | tuple):
            self.refuse("gives a collator")
        self._require(_first_type)
        return self.as_numbers()

    def as_numbers(self) -> Rows:
        """For lists of ints or of floats, perhaps nested. Only flat ones may differ in length."""
        example = np.array(self.example) if type(self.example) in (list, tuple) else np.array("")
        if example.dtype not in (np.int64, np.float64) or not example.size:
            self.refuse("converts")
        pack, shape = _ints if example.dtype == np.int64 else _floats, example.shape
        if len(shape) == 1:
            lengths = self.trace.add(_lengths, self.slot)
            return Rows(self.trace, example, self.trace.add(pack, self.slot), lengths=lengths)

        def nested(rows: list[Any]) -> Array:
            for size in shape:
                _require_all(len, size, inner := rows)
                if not set(map(type, rows)) <= {list, tuple}:
                    raise Unsupported("a list holds something other than lists")
                rows = list(itertools.chain.from_iterable(rows))
            return pack(inner).reshape(-1, *shape)

        return Rows(self.trace, example, self.trace.add(nested, self.slot))


def joined(symbol: Symbol, operation: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """`folder / name`, or `name + suffix`."""
    if not is_path(symbol.example) or operation not in (operator.add, operator.truediv):
        symbol.refuse("computes with")
    return texts(operation, symbol.trace, *operands)


def dict_method(symbol: Symbol, name: str) -> Method:
    """Those that only read, for a symbol that has a dict's keys and items."""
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


def _ints(rows: list[Any]) -> Array:
    # A sum is an int only if every term is an int or a bool. That is the quickest check.
    _require_all(_first_type, int, rows)
    _require_all(type, int, list(map(sum, rows)))
    try:
        return np.frombuffer(
            b"".join([struct.pack(f"{len(row)}q", *row) for row in rows]), np.int64
        ).copy()
    except struct.error:
        raise Unsupported("a list of ints holds something else") from None


def _floats(rows: list[Any]) -> Array:
    values = list(itertools.chain.from_iterable(rows))
    kinds = set(map(type, values))
    if not kinds <= {int, float} or not all(float in map(type, row) for row in rows):
        raise Unsupported("a list of floats holds something else")
    return np.frombuffer(struct.pack(f"{len(values)}d", *values), np.float64).copy()
