"""Stand-ins, and the steps that they record.

Note [Tracing]
The user's code runs once with a stand-in for its index, for `self` and for all that it could reach
through globals, closures and builtins. Only immutable values are given to it as they are. A
stand-in passes each operation to its `Symbol`, which allows it or ends the trace, so the code has
no effect. Whatever configuration the code has read is watched from then on.

`Symbol` itself refuses everything. A subclass allows an operation by overriding the one method
that is for it, so no operation is ever answered with the help of another's default.

Each symbol has an `example`: the real value for index 0, made by the real operation. So types,
dtypes, shapes and errors that do not depend on the data are the libraries' own. A symbol that
depends on the index also adds steps, which make its value for a batch. A step raises if its rows
are unlike the example, or if its result might not be exact. That batch takes the general path.

When the steps run, their results are kept in a list. A place in that list is called a slot, and
each step names its inputs by their slots.
"""

import enum
import functools
import operator
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch

from shim.fastpaths.base import Context, Indices, Unsupported

if TYPE_CHECKING:
    from shim.fastpaths.tracing.pictures import Chain, File

Step = Callable[..., Any]
INDICES = 0  # This slot holds the batch's indices. Each step adds a slot for its result.
# Code that exceeds these limits has a loop, which would be no faster as steps.
_MAX_STEPS = 500
_MAX_OPERATIONS = 10_000
# The steps run under this `np.errstate`. A batch with such an error then takes the general path,
# where the user's own code warns of it or raises.
STRICT: dict[str, Any] = {"divide": "raise", "over": "raise", "invalid": "raise"}
_ATOMS = (type(None), type(...), bool, int, float, str, bytes, range, torch.dtype, torch.Size)


class Refusal(Unsupported):
    """The code cannot be traced. The message says what it does, as in "calls print"."""

    # Code that is refused before it runs has no traceback, so this has its file and line.
    site: tuple[str, int] | None = None


class Trace:
    """The record of one run of the user's code on stand-ins."""

    def __init__(self, context: Context, symbol_for: "Callable[[Trace, object], Symbol]") -> None:
        self.context = context
        self._symbol_for = symbol_for
        self.steps: list[tuple[Step, tuple[int, ...]]] = []  # Each comes with its inputs' slots.
        # The first error is kept, in case the traced code swallows it.
        self.refusal: Exception | None = None
        self.row_bytes = 0  # This is the size of one row of the largest value that a step makes.
        # `super()` needs the class and the `self` of each call that is in progress.
        self.calls: list[tuple[type | None, object]] = []
        self.read: dict[int, object] = {}  # The code may depend on the contents of these objects.
        self.chain: Chain | None = None  # This is the image that the code has opened, if any.
        self.file: File | None = None  # This is the file that the code has opened, if any.
        self._operations = 0
        self._slots_by_key: dict[Hashable, int] = {}

    def add(self, step: Step, *slots: int, key: Hashable = None) -> int:
        """Add a step that is called with the values in `slots`, and return its result's slot.

        A step with a `key` is added only once for the same `slots`.
        """
        if key is not None and (key, slots) in self._slots_by_key:
            return self._slots_by_key[key, slots]
        if len(self.steps) == _MAX_STEPS:
            raise Refusal("takes too many steps")
        self.steps.append((step, slots))
        result_slot = len(self.steps)
        self._slots_by_key[key, slots] = result_slot
        return result_slot

    def known(self, value: object) -> Any:
        """Return what the traced code gets for a real `value` that is the same for every index."""
        # Even a range needs a stand-in, since the code may subscript it with the index.
        if is_atom(value) and type(value) is not range:
            return value
        if not callable(value) and not isinstance(value, types.ModuleType | tuple | enum.Enum):
            self.read[id(value)] = value
        return StandIn(self._symbol_for(self, value))

    def watched(self, getter: Callable[[], object]) -> Any:
        """Watch `getter`, and return what the traced code gets for its value."""
        return self.known(self.context.watch(getter))

    def apply(self, operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Do one operation for the traced code. Once one has failed, every later one fails too."""
        try:
            self._operations += 1
            if self.refusal is not None:
                raise self.refusal
            if self._operations > _MAX_OPERATIONS:
                raise Refusal("takes too many steps")
            return wrap(operation(*args, **kwargs))
        except Exception as error:
            if self.refusal is None:
                self.refusal = error
            raise


def run_steps(steps: list[tuple[Step, tuple[int, ...]]], indices: Indices) -> list[Any]:
    """Run the steps for one batch, and return the value in each slot."""
    values: list[Any] = [indices]
    for step, slots in steps:
        if len(slots) == 1:
            values.append(step(values[slots[0]]))
        else:
            values.append(step(*map(values.__getitem__, slots)))
    return values


def is_atom(value: object) -> bool:
    """Return whether the value is immutable, and refers to nothing that is mutable."""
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
        self.trace = trace
        self.example = example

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
        """Compare this value with `other`. `operation` is a comparison such as `operator.ne`."""
        self.refuse("compares")

    def arithmetic(self, operation: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Apply `operation` to `operands`, which are symbols or real values, and include `self`."""
        self.refuse("computes with")

    def in_place(self, operation: Callable[..., Any], other: Any) -> Any:
        """Do an augmented assignment, such as `+=`."""
        self.refuse("changes in place")

    def divmod(self, other: Any) -> tuple[Any, Any]:
        self.refuse("computes with")

    def typed_example(self) -> object:
        """Return a real value of the type that this value has for every index."""
        self.refuse("asks for the type of")

    def first_row(self) -> Any:
        """Return the real value for index 0, if a library can take it without running user code."""
        self.refuse("passes on")

    def converted(self, convert: Callable[[Any], Any]) -> "Symbol":
        """Apply `convert`, which makes a tensor, an array or a number with the same elements."""
        self.refuse("converts")

    def constant(self) -> Any:
        """Return the real value, for use as an argument that must be the same for every index."""
        self.refuse("passes on")


class Method(Symbol):
    """A method of another symbol. Its `example` is our function that traces a call of it."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self.example(*args, **kwargs)


def describe(value: object) -> str:
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return value.__name__
    return f"a value of type {type(value).__name__}"


class StandIn:
    """What the traced code holds in place of a value. It passes every operation to its symbol."""

    __slots__ = ("symbol",)

    def __init__(self, symbol: Symbol) -> None:
        object.__setattr__(self, "symbol", symbol)

    def __getattribute__(self, name: str) -> Any:
        # Only `isinstance` asks for `__class__`, since code that reads it is refused.
        if name == "__class__":
            return StandIn
        symbol = unwrap(self)
        return symbol.trace.apply(symbol.attribute, name)

    __array_ufunc__ = None  # A NumPy number on the left then leaves the operation to us.


def wrap(value: Any) -> Any:
    return StandIn(value) if isinstance(value, Symbol) else value


def unwrap(value: Any) -> Any:
    return object.__getattribute__(value, "symbol") if type(value) is StandIn else value


def _replace_stand_ins(replace: Callable[[Symbol], Any], value: Any) -> Any:
    """Return `value` with each stand-in inside it replaced by what `replace` gives for it."""
    if type(value) is StandIn:
        return replace(unwrap(value))
    if type(value) in (list, tuple):
        return type(value)([_replace_stand_ins(replace, each) for each in value])
    if type(value) is dict:
        return {key: _replace_stand_ins(replace, each) for key, each in value.items()}
    if type(value) is slice:
        return slice(*_replace_stand_ins(replace, (value.start, value.stop, value.step)))
    if not is_atom(value):  # A generator or a function, for example, may hold stand-ins.
        raise Refusal(f"passes on {describe(value)}")
    return value


def example_of(value: Any) -> Any:
    """Return what one of the traced code's values really is for index 0."""
    return _replace_stand_ins(operator.methodcaller("first_row"), value)


def constant(value: Any) -> Any:
    """Return what one of the traced code's values really is. Raise if it depends on the index."""
    return _replace_stand_ins(operator.methodcaller("constant"), value)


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
# No symbol allows these special methods, and each key is the report's wording for them. A stand-in
# still defines them all, or else Python would use `object`'s method or try another one.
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
