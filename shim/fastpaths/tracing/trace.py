"""Stand-ins, and the steps that they record.

Note [Tracing]
The user's code runs once with a stand-in for its index, for `self` and for all that it could reach
through globals, closures and builtins. Only immutable values are given to it as they are. A
stand-in passes each operation to its `Symbol`, which allows it or ends the trace, so the code has
no effect. What it read of the configuration is watched from then on.

`Symbol` itself refuses everything. A subclass allows an operation by overriding the one method
that is for it, so no operation is ever answered with the help of another's default.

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
_ATOMS = (type(None), type(...), bool, int, float, str, bytes, range, torch.dtype, torch.Size)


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
    if issubclass(type(value), np.number | np.bool_ | np.dtype):
        return type(value).__module__.partition(".")[0] == "numpy"  # A subclass may do anything.
    return type(value) in _ATOMS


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
        self.refuse("has a with statement on")

    def truth(self) -> bool:
        self.refuse("branches on")

    def compare(self, operation: Callable[[Any, Any], Any], other: Any) -> bool:
        """`operation` is one of the six comparisons, such as `operator.ne`."""
        self.refuse("compares")

    def arithmetic(self, operation: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """This symbol is one of the `operands`. They are symbols or real values."""
        self.refuse("computes with")

    def in_place(self, operation: Callable[..., Any], other: Any) -> Any:
        """This is for an augmented assignment, such as `+=`."""
        self.refuse("changes in place")

    def divmod(self, other: Any) -> tuple[Any, Any]:
        self.refuse("computes with")

    def typed_example(self) -> object:
        """A real value of the type that this one has for every index."""
        self.refuse("asks for the type of")

    def first_row(self) -> Any:
        """The real value for index 0, if no code of the user's runs when a library is given it."""
        self.refuse("passes on")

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


def _replaced(leaf: Callable[[Symbol], Any], value: Any) -> Any:
    """`value` with what `leaf` gives in place of each stand-in."""
    if type(value) is StandIn:
        return leaf(unwrap(value))
    if type(value) in (list, tuple):
        return type(value)([_replaced(leaf, each) for each in value])
    if type(value) is dict:
        return {key: _replaced(leaf, each) for key, each in value.items()}
    if type(value) is slice:
        return slice(*_replaced(leaf, (value.start, value.stop, value.step)))
    if not is_atom(value):  # Such as a generator or a function, which may hold stand-ins.
        raise Refusal(f"passes on {describe(value)}")
    return value


def example_of(value: Any) -> Any:
    """What one of the code's values really is for index 0."""
    return _replaced(operator.methodcaller("first_row"), value)


def constant(value: Any) -> Any:
    """What one of the code's values really is, if that is the same for every index."""
    return _replaced(operator.methodcaller("constant"), value)


# A stand-in passes each of these special methods on to this method of its symbol.
_PASSED_ON = {
    "call": "call",
    "getitem": "item",
    "len": "length",
    "iter": "iterate",
    "contains": "contains",
    "bool": "truth",
    "enter": "enter",
    "divmod": "divmod",
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod")
_OTHER_ARITHMETIC = ("pow", "matmul", "lshift", "rshift", "and", "or", "xor")
# No symbol allows these. If a stand-in lacked one, Python would use `object`'s or try another.
_REFUSED = {
    "changes": ("setattr", "delattr", "setitem", "delitem"),
    "makes text of": ("str", "repr", "format", "bytes", "fspath"),
    "needs the value of": ("index", "int", "float", "complex", "hash"),
    "rounds": ("round", "trunc", "floor", "ceil"),
    "loops over": ("reversed", "next", "aiter", "anext", "await"),
    "looks into": ("dir", "sizeof", "reduce", "reduce_ex", "instancecheck", "subclasscheck"),
    "computes with": (
        *("pos", "abs", "invert", "rdivmod"),
        *(prefix + name for name in _OTHER_ARITHMETIC for prefix in ("", "r", "i")),
    ),
}


def _define(name: str, handler: Callable[..., Any]) -> None:
    """Give stand-ins a special method, which calls `handler` with the symbol and the arguments."""

    def method(self: StandIn, /, *args: Any, **kwargs: Any) -> Any:
        symbol = unwrap(self)
        return symbol.trace.apply(handler, symbol, *args, **kwargs)

    setattr(StandIn, f"__{name}__", method)


def _pass_on(method: str, symbol: Symbol, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(symbol, method)(*args, **kwargs)


def _refuse(doing: str, symbol: Symbol, /, *args: Any) -> NoReturn:
    symbol.refuse(doing)


def _define_comparison(name: str) -> None:
    operation = getattr(operator, name)
    _define(name, lambda symbol, other: symbol.compare(operation, unwrap(other)))


def _define_arithmetic(name: str) -> None:
    operation = getattr(operator, name)
    _define(name, lambda symbol, other: symbol.arithmetic(operation, (symbol, unwrap(other))))
    _define(f"r{name}", lambda symbol, other: symbol.arithmetic(operation, (unwrap(other), symbol)))
    _define(f"i{name}", lambda symbol, other: symbol.in_place(operation, unwrap(other)))


def _define_special_methods() -> None:
    for name, method in _PASSED_ON.items():
        _define(name, functools.partial(_pass_on, method))
    _define("exit", lambda symbol, *error: symbol.exit())
    _define("neg", lambda symbol: symbol.arithmetic(operator.neg, (symbol,)))
    for name in _COMPARISONS:
        _define_comparison(name)
    for name in _ARITHMETIC:
        _define_arithmetic(name)
    for doing, names in _REFUSED.items():
        for name in names:
            _define(name, functools.partial(_refuse, doing))


_define_special_methods()
