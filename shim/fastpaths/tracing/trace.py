"""Stand-ins, and the steps that they record.

Note [Tracing]
The user's code runs once with a stand-in for its index, for `self` and for all that it could reach
through globals, closures and builtins. Only immutable values are given to it as they are. A
stand-in passes each operation to its `Symbol`, which allows it or ends the trace, so the code has
no effect. What it read of the configuration is watched from then on.

Each symbol has an `example`: the real value for index 0, made by the real operation. So types,
dtypes, shapes and errors that do not depend on the data are the libraries' own. A symbol that
depends on the index also adds steps, which make its value for a batch. A step raises if its rows
are unlike the example, or if its result might not be exact. That batch takes the general path.
"""

import enum
import functools
import operator
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from shim.fastpaths.base import Context, Indices, Unsupported

Step = Callable[..., Any]
INDICES = 0  # The slot of the batch's indices. Each step adds one for its result.
# Code that does more than this has a loop, which is as slow in steps as it was.
_MAX_STEPS, _MAX_OPERATIONS = 500, 10_000
# For `np.errstate` around the steps. The user's own code is left to warn of these, or to raise.
STRICT: dict[str, Any] = {"divide": "raise", "over": "raise", "invalid": "raise"}
_ATOMS = (
    *(type(None), type(...), bool, int, float, str, bytes, range),
    *(torch.dtype, torch.device, torch.Size),
)


class Refusal(Unsupported):
    """Its message says what the code does, as in "calls print"."""

    site: tuple[str, int] | None = None  # For code that has not been run.


class Trace:
    def __init__(self, context: Context, symbol_for: "Callable[[Trace, object], Symbol]") -> None:
        self.context, self._symbol_for = context, symbol_for
        self.steps: list[tuple[Step, tuple[int, ...]]] = []
        self.refusal: Exception | None = None  # The first stays, in case the code swallows it.
        self.row_bytes = 0  # Of the largest value that a step makes.
        self.calls: list[tuple[type | None, object]] = []  # Each one's class and self, for super().
        self.read: dict[int, object] = {}  # The objects whose contents the code may depend on.
        self.chain: Any = None  # See pictures.py, for this and the next.
        self.file: Any = None
        self._operations = 0
        self._once: dict[Hashable, int] = {}

    def add(self, step: Step, *slots: int, key: Hashable = None) -> int:
        """Return the slot of what `step` makes of `slots`. With a `key`, it is added only once."""
        if key is not None and (key, slots) in self._once:
            return self._once[key, slots]
        if len(self.steps) == _MAX_STEPS:
            raise Refusal("takes too many steps")
        self.steps.append((step, slots))
        self._once[key, slots] = len(self.steps)
        return len(self.steps)

    def known(self, value: object) -> Any:
        """What the code gets for a real `value` that is the same for every index."""
        is_plain = is_atom(value) and type(value) is not range  # The index may go into a range.
        if is_plain:
            return value
        if not callable(value) and not isinstance(value, types.ModuleType | tuple | enum.Enum):
            self.read[id(value)] = value
        return StandIn(self._symbol_for(self, value))

    def watched(self, getter: Callable[[], object]) -> Any:
        return self.known(self.context.watch(getter))

    def apply(self, operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            self._operations += 1
            if self.refusal is not None or self._operations > _MAX_OPERATIONS:
                raise self.refusal or Refusal("takes too many steps")
            return wrap(operation(*args, **kwargs))
        except Exception as error:
            self.refusal = self.refusal or error
            raise


def run_steps(steps: list[tuple[Step, tuple[int, ...]]], indices: Indices) -> list[Any]:
    """The value in each slot."""
    values: list[Any] = [indices]
    for step, slots in steps:
        values.append(
            step(values[slots[0]]) if len(slots) == 1 else step(*map(values.__getitem__, slots))
        )
    return values


def is_atom(value: object) -> bool:
    """Whether the value is immutable, and leads to nothing that is not."""
    if type(value) is tuple:
        return len(value) <= 64 and all(map(is_atom, value))
    if type(value) is slice:
        return is_atom((value.start, value.stop, value.step))
    return type(value) in _ATOMS or issubclass(type(value), np.number | np.bool_ | np.dtype)


class Symbol:
    """One value of the traced code. Its methods get the code's own arguments, stand-ins and all."""

    def __init__(self, trace: Trace, example: Any) -> None:
        self.trace, self.example = trace, example

    def refuse(self, doing: str) -> NoReturn:
        raise Refusal(f"{doing} {describe(self.example)}")

    def attribute(self, name: str) -> Any:
        self.refuse(f"uses .{name} of")

    def call(self, *args: Any, **kwargs: Any) -> Any:
        self.refuse("calls")

    def item(self, key: Any) -> Any:
        self.refuse("indexes")

    def length(self) -> int:
        self.refuse("takes the length of")

    def iterate(self) -> Iterator[Any]:
        self.refuse("loops over")

    def contains(self, key: Any) -> bool:
        self.refuse("searches")

    def enter(self) -> Any:
        self.refuse("has a with statement on")

    def exit(self) -> None:
        raise NotImplementedError

    def truth(self) -> bool:
        raise Refusal("branches on the index or the data")

    def equals(self, other: Any) -> bool:
        return self.truth()

    def arithmetic(self, operation: Callable[..., Any], operands: Sequence[Any]) -> Any:
        self.refuse("computes with")

    def converted(self, convert: Callable[[Any], Any]) -> "Symbol":
        """`convert` makes a tensor, an array or a number with the same elements."""
        self.refuse("converts")

    def constant(self) -> Any:
        """The real value, as an argument that must be the same for every index."""
        self.refuse("passes on")


class Method(Symbol):
    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self.example(*args, **kwargs)


def describe(value: object) -> str:
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return value.__name__
    return f"a value of type {type(value).__name__}"


class StandIn:
    """All that the traced code sees of a symbol."""

    __slots__ = ("symbol",)

    def __init__(self, symbol: Symbol) -> None:
        object.__setattr__(self, "symbol", symbol)

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":  # Only `isinstance` asks, since the traced code may not.
            return StandIn
        symbol = unwrap(self)
        return symbol.trace.apply(symbol.attribute, name)

    __array_ufunc__ = None  # A NumPy number on the left then leaves the operation to us.


def wrap(value: Any) -> Any:
    return StandIn(value) if isinstance(value, Symbol) else value


def unwrap(value: Any) -> Any:
    return object.__getattribute__(value, "symbol") if type(value) is StandIn else value


def example_of(value: Any, leaf: Callable[[Symbol], Any] = operator.attrgetter("example")) -> Any:
    """`value` with the real thing in place of each stand-in."""
    if type(value) is StandIn:
        return leaf(unwrap(value))
    if type(value) in (list, tuple):
        return type(value)([example_of(each, leaf) for each in value])
    if type(value) is dict:
        return {key: example_of(each, leaf) for key, each in value.items()}
    if type(value) is slice:
        return slice(*example_of((value.start, value.stop, value.step), leaf))
    if not is_atom(value):  # Such as a generator or a function, which may hold stand-ins.
        raise Refusal(f"passes on {describe(value)}")
    return value


constant = functools.partial(example_of, leaf=operator.methodcaller("constant"))


def _forward(name: str, handler: Callable[..., Any]) -> None:
    def method(self: StandIn, /, *args: Any, **kwargs: Any) -> Any:
        symbol = unwrap(self)
        return symbol.trace.apply(handler, symbol, *args, **kwargs)

    setattr(StandIn, f"__{name}__", method)


def _arithmetic(name: str) -> None:
    operation = getattr(operator, name)

    def in_place(symbol: Symbol, other: Any) -> Any:
        if not isinstance(symbol.example, int | float | np.generic):
            symbol.refuse("changes in place")
        return symbol.arithmetic(operation, (symbol, unwrap(other)))

    _forward(
        name, lambda symbol, *other: symbol.arithmetic(operation, (symbol, *map(unwrap, other)))
    )
    _forward(
        f"r{name}", lambda symbol, other: symbol.arithmetic(operation, (unwrap(other), symbol))
    )
    _forward(f"i{name}", in_place)


def _set_up() -> None:
    allowed = {"call": "call", "getitem": "item", "len": "length", "enter": "enter"}
    allowed |= {"iter": "iterate", "contains": "contains", "bool": "truth", "eq": "equals"}
    for name, to in allowed.items():
        _forward(
            name, lambda symbol, /, *args, _to=to, **kwargs: getattr(symbol, _to)(*args, **kwargs)
        )
    _forward("exit", lambda symbol, *error: symbol.exit())
    _forward("ne", lambda symbol, other: not symbol.equals(other))
    _forward("divmod", lambda symbol, other: (wrap(symbol) // other, wrap(symbol) % other))
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg"):
        _arithmetic(name)
    for name in ("lt", "le", "gt", "ge"):
        _forward(name, lambda symbol, other: Symbol.truth(symbol))
    refused = {
        "changes": "setattr delattr setitem delitem",
        "makes text of": "str repr format",
        "needs the value of": "index int float hash",
        "computes with": "pow rpow matmul rmatmul abs round invert and rand or ror xor rxor",
    }
    for doing, names in refused.items():
        for name in names.split():
            _forward(name, lambda symbol, *args, _doing=doing: symbol.refuse(_doing))


_set_up()
