"""Numbers, arrays and tensors that depend on the index, and the exact operations on them.

Whatever the example is, a batch of them is a NumPy array with one more axis in front. That axis has
length 1 for a value that is the same in every row.
"""

import copy
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import numpy.typing as npt
import torch

from shim.batches.walk import leaves
from shim.fastpaths.base import Unsupported, check_range
from shim.fastpaths.tracing.trace import (
    INDICES,
    Method,
    Refusal,
    Step,
    Symbol,
    Trace,
    constant,
    describe,
    example_of,
    unwrap,
    wrap,
)
from shim.patches.torch_data import is_plain

Array = npt.NDArray[Any]
_DTYPES: dict[object, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name)
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32"),
        *("float16", "float32", "float64"),
    )
}
TORCH_DTYPES = {dtype: cast(torch.dtype, theirs) for theirs, dtype in _DTYPES.items()}
_DTYPES |= {bool: np.dtype(bool), float: np.dtype(float), int: np.dtype(np.int64)}
_EXACT_AS_FLOAT = 1 << 53  # Beyond this, an int rounds differently if it goes through a double.
_MAX_UNPACKED = 64  # The traced code may loop over a row with at most so many elements.
MAX_INDEX = 1 << 36  # With this bound, most arithmetic on an index is known not to overflow.
# These methods keep the elements and their order, but may change their dtype or their container.
_CASTS = frozenset(
    (
        *("astype", "to", "type"),
        *("float", "double", "half", "long", "int", "short", "byte", "bool"),
        *("item", "tolist", "numpy", "clone", "copy", "detach", "cpu", "contiguous"),
    )
)
# These methods keep the elements and their order, but may change the shape.
_RESHAPES = frozenset(["reshape", "view", "flatten", "ravel", "squeeze", "unsqueeze"])
_IS_NUMPY_1 = np.lib.NumpyVersion(np.__version__) < "2.0.0"


def dtype_of(example: Any) -> np.dtype[Any]:
    """Return the NumPy dtype for a number, array or tensor. Raise for any other value."""
    kind = type(example)
    if (
        kind is torch.Tensor
        and is_plain(example)
        and not (example.requires_grad or example.is_neg())
    ):
        dtype = _DTYPES.get(example.dtype)
    elif kind in (np.ndarray, np.memmap) or issubclass(kind, np.generic):
        dtype = example.dtype if example.dtype in TORCH_DTYPES else None
    else:
        dtype = _DTYPES.get(kind)
    if dtype is None:
        raise Refusal(f"uses {describe(example)} ({getattr(example, 'dtype', 'not a number')})")
    return dtype


def shape_of(example: object) -> tuple[int, ...]:
    return tuple(getattr(example, "shape", ()))


def require_within(least: float, most: float, batch: Array) -> None:
    """Raise unless every element is from `least` to `most`. A NaN is within no bounds."""
    if not batch.size:
        return
    smallest = batch.item(batch.argmin())
    largest = batch.item(batch.argmax())
    if not least <= smallest <= largest <= most:
        raise Unsupported("a value is too large for its type, or is not a number")


def _require_small_indices(indices: Array) -> None:
    check_range(indices, MAX_INDEX)


def _require_nonzero(batch: Array) -> None:
    if not batch.all():
        raise Unsupported("a divisor is 0")


class Rows(Symbol):
    """A number, an array or a tensor that each row has its own value of.

    Attributes:
        slot: The slot that holds the batch.
        stored: The dtype that the batch has there. It is cast to the example's only when needed.
        lengths: If the rows may differ in length, the slot that holds their lengths. `slot` then
            has the rows end to end.
    """

    bound: float = math.inf  # If the value is an int, no row's value is further from 0 than this.
    objects: Symbol | None = None  # If the numbers were read from a list, these are its items.

    def __init__(
        self,
        trace: Trace,
        example: Any,
        slot: int,
        stored: object = None,
        lengths: int | None = None,
    ) -> None:
        super().__init__(trace, example)
        self.dtype = dtype_of(example)
        self.shape = shape_of(example)
        self.slot = slot
        self.stored = self.dtype if stored is None else stored
        self.lengths = lengths

    def _note_row_bytes(self) -> None:
        """Tell the trace how large one row is, which decides how many are made at a time."""
        row_bytes = self.dtype.itemsize * math.prod(self.shape)
        self.trace.row_bytes = max(self.trace.row_bytes, row_bytes)

    def values(self) -> int:
        """Return the slot that holds the elements in the example's dtype."""
        self._note_row_bytes()
        if self.stored == self.dtype:
            return self.slot
        convert = operator.methodcaller("astype", self.dtype)
        return self.trace.add(convert, self.slot, key=self.dtype)

    def batch(self, any_dtype: bool = False) -> int:
        """Return the slot that holds the batch, with every row in the example's shape.

        With `any_dtype`, the batch may still be in its `stored` dtype.
        """
        slot = self.slot if any_dtype else self.values()
        shape = self.shape
        if self.lengths is None:
            return slot

        def rectangular(values: Array, lengths: list[int]) -> Array:
            if set(lengths) != set(shape):
                raise Unsupported("the rows differ in length from the first")
            return values.reshape(len(lengths), *shape)

        return self.trace.add(rectangular, slot, self.lengths, key="rectangular")

    def as_index(self) -> int:
        """Return the slot that holds these rows as int64. Raise unless each row is one int."""
        if self.shape or self.dtype.kind == "b" or type(self.example) is np.ndarray:
            self.refuse("takes for an index")
        is_mask = type(self.example) is torch.Tensor and self.dtype.kind != "i"
        if is_mask or self.dtype.kind == "f":
            self.refuse("takes for an index")
        return self.cast(0).batch()

    def cast(self, example: Any) -> "Rows":
        """Return the same elements, with the type and dtype that `example` has."""
        source = self.dtype
        target = dtype_of(example)
        if source == target:
            same = copy.copy(self)
            same.example = example
            return same
        if target == np.float16 and source not in (np.float32, np.uint8, np.int8, np.bool_):
            raise Refusal(f"casts {source} to float16, which libraries round in different ways")
        slot = self.values()
        bounds = _bounds_of_exact_cast(source, target)
        if bounds is not None:
            self.trace.add(functools.partial(require_within, *bounds), slot, key=bounds)
        result = Rows(self.trace, example, slot, source, self.lengths)
        result.shape = self.shape
        return result

    def converted(self, convert: Callable[[Any], Any]) -> "Rows":
        example = convert(self.example)
        if type(example) in (int, float, bool) and self.shape:
            return self._reshaped(self.example.reshape(())).cast(example)
        if shape_of(example) != self.shape:
            raise Refusal("converts rows to lists, or to a tensor of a given size")
        return self.cast(example)

    def _reshaped(self, example: Any) -> "Rows":
        shape = shape_of(example)
        source = self.batch(any_dtype=True)
        slot = self.trace.add(lambda batch: batch.reshape(len(batch), *shape), source)
        return Rows(self.trace, example, slot, self.stored)

    def transposed(self, *axes: Any) -> "Rows":
        if not isinstance(self.example, np.ndarray):
            self.refuse("transposes")
        example = self.example.transpose(*constant(axes))
        # Each axis of this array has its own number for a length, which shows where it goes.
        order = np.empty(range(len(self.shape))).transpose(*constant(axes)).shape
        move = operator.methodcaller("transpose", 0, *(axis + 1 for axis in order))
        slot = self.trace.add(move, self.batch(any_dtype=True))
        return Rows(self.trace, example, slot, self.stored)

    def attribute(self, name: str) -> Any:
        if name in ("dtype", "ndim"):
            return getattr(self.example, name)
        if name == "transpose":
            return Method(self.trace, self.transposed)
        if name in ("shape", "size", "dim", "numel"):
            self._require_shape()
            found = getattr(self.example, name)
            if callable(found):
                return Method(self.trace, lambda *args: found(*constant(args)))
            return found
        if name not in _CASTS and name not in _RESHAPES:
            self.refuse(f"uses .{name} of")
        getattr(self.example, name)  # This raises if the real value has no such method.

        def method(*args: Any, **kwargs: Any) -> Rows:
            call = operator.methodcaller(name, *constant(args), **constant(kwargs))
            if name in _RESHAPES:
                return self.reshaped(call, *args, *kwargs.values())
            if name in ("to", "type"):
                require_dtypes(*args, *kwargs.values())
            return self.converted(call)

        return Method(self.trace, method)

    def reshaped(self, reshape: Callable[[Any], Any], *arguments: Any) -> "Rows":
        if any(type(each) is not int for each in leaves(constant(arguments))):
            raise Refusal("reshapes with more than sizes and axes")
        return self._reshaped(reshape(self.example))

    def _require_shape(self) -> None:
        """Add a check that every row has the example's shape, if the rows could differ."""
        if self.lengths is not None:
            self.batch(any_dtype=True)

    def item(self, key: Any) -> "Rows":
        key = basic_key(constant(key))
        example = self.example[key]
        index_each_row = operator.itemgetter((slice(None), *key))
        slot = self.trace.add(index_each_row, self.batch(any_dtype=True))
        return Rows(self.trace, example, slot, self.stored)

    def length(self) -> int:
        self._require_shape()
        return len(self.example)

    def iterate(self) -> Iterator[Any]:
        if self.length() > _MAX_UNPACKED:
            self.refuse("loops over")
        return iter([wrap(self.item(place)) for place in range(len(self.example))])

    def typed_example(self) -> object:
        return self.example

    def first_row(self) -> Any:
        return self.example

    def in_place(self, operation: Callable[..., Any], other: Any) -> "Rows":
        """A number is immutable, so `a += b` is `a = a + b`."""
        if not isinstance(self.example, int | float | np.generic):
            self.refuse("changes in place")
        return self.arithmetic(operation, (self, other))

    def divmod(self, other: Any) -> tuple[Any, Any]:
        quotient = self.arithmetic(operator.floordiv, (self, unwrap(other)))
        remainder = self.arithmetic(operator.mod, (self, unwrap(other)))
        divmod(self.example, example_of(other))  # Tensors have `//` and `%`, but raise here.
        return wrap(quotient), wrap(remainder)

    def arithmetic(self, operation: Callable[..., Any], operands: Sequence[Any]) -> "Rows":
        """Do the operation with NumPy, for a whole batch.

        IEEE's basic operations are exactly rounded, so their results depend neither on the library
        that does them nor on how many it does at once.
        """
        rows = [each for each in operands if isinstance(each, Rows)]
        numbers = [each for each in operands if not isinstance(each, Rows)]
        if not all(type(each) in (int, float) or isinstance(each, np.number) for each in numbers):
            self.refuse("combines something other than a number with")
        examples = [each.example if isinstance(each, Rows) else each for each in operands]
        example = operation(*examples)
        dtype = dtype_of(example)
        if _may_round_differently(operation, operands, example):
            raise Refusal(
                f"does {operation.__name__} on values for which a batch may round differently"
            )

        slots = [each.cast(dtype.type(0)).batch() for each in rows]
        if len(slots) == 2 and dtype.kind == "f":
            # If both operands are NaN, the result may have the bits of either.
            self.trace.add(functools.partial(require_within, -math.inf, math.inf), slots[1])
        if type(example) is float and operation is operator.truediv and operands[1] is rows[-1]:
            self.trace.add(_require_nonzero, slots[-1])  # Python raises even for inf / 0.

        rank = len(shape_of(example))
        shapes = [(1,) * (rank - len(each.shape)) + each.shape for each in rows]
        constants = [None if isinstance(each, Rows) else dtype.type(each) for each in operands]
        bound = math.inf
        limits = None
        # A batch of ints wraps around silently, whereas Python's ints have no bound and NumPy's
        # scalars warn at theirs. So a scalar result needs a check unless it is known to be small.
        is_scalar = not hasattr(example, "__len__")
        if is_scalar and dtype.kind in "iu":
            self.trace.add(_require_small_indices, INDICES, key="small")
            bound = _bound_of_result(operation, operands)
            limits = _limits_to_check(operation, dtype, bound)

        step = _arithmetic_step(operation, constants, shapes, limits)
        result = Rows(self.trace, example, self.trace.add(step, *slots))
        result.bound = bound
        result._note_row_bytes()
        return result


def _bounds_of_exact_cast(
    source: np.dtype[Any], target: np.dtype[Any]
) -> tuple[float, float] | None:
    """Return the range of values that all libraries cast alike, or None if every value is safe."""
    if target.kind in "iu" and not np.can_cast(source, target):
        return np.iinfo(target).min, np.iinfo(target).max
    if target.kind == "f" and source == np.int64:
        return -_EXACT_AS_FLOAT, _EXACT_AS_FLOAT
    if np.float16 in (source, target) and source.kind == "f":
        return -math.inf, math.inf  # This excludes NaN, to which libraries give different bits.
    return None


def _may_round_differently(
    operation: Callable[..., Any], operands: Sequence[Any], example: Any
) -> bool:
    """Return whether NumPy's result for a batch might differ from the real one for some row.

    `example` is the real result for index 0.
    """
    rows = [each for each in operands if isinstance(each, Rows)]
    dtype = dtype_of(example)
    if dtype in (np.bool_, np.float16) or any(each.dtype.kind == "b" for each in rows):
        return True
    if dtype.kind == "f" and operation in (operator.floordiv, operator.mod):
        return True

    row_types = [type(each.example) for each in rows]
    if type(example) is torch.Tensor:
        if any(kind not in (torch.Tensor, int, float) for kind in row_types):
            return True
        # To divide a number by a tensor, torch multiplies by the reciprocal.
        first_is_tensor = type(getattr(operands[0], "example", None)) is torch.Tensor
        if operation is operator.truediv and not first_is_tensor:
            return True
    elif torch.Tensor in row_types:
        return True

    # In NumPy 1, the dtype of a result depends on the values of scalars.
    has_scalar_rows = any(not each.shape for each in rows)
    if _IS_NUMPY_1 and has_scalar_rows and isinstance(example, np.generic | np.ndarray):
        return True
    ints = [each for each in operands if isinstance(each, int | np.integer)]
    return any(abs(int(each)) > _EXACT_AS_FLOAT for each in ints)


def _bound_of_result(operation: Callable[..., Any], operands: Sequence[Any]) -> float:
    """Return how far from 0 the result of an operation on ints can be."""
    bounds = [each.bound if isinstance(each, Rows) else abs(int(each)) for each in operands]
    if operation is operator.mul:
        return math.prod(bounds)
    return sum(bounds)


def _limits_to_check(
    operation: Callable[..., Any], dtype: np.dtype[Any], bound: float
) -> tuple[int, int] | None:
    """Return the range that an int result must be checked against. None means that it is safe."""
    if operation in (operator.floordiv, operator.mod):
        return None
    most = min(np.iinfo(dtype).max, _EXACT_AS_FLOAT)
    if dtype.kind == "u":
        return 0, most
    if bound <= most:
        return None
    return -most, most


def _arithmetic_step(
    operation: Callable[..., Any],
    constants: list[Any],
    shapes: list[tuple[int, ...]],
    limits: tuple[int, int] | None,
) -> Step:
    """Return a step that does `operation`. It is given a batch for each operand that has rows.

    Args:
        operation: A function of `operator`.
        constants: For each operand, its number, or None if it depends on the index.
        shapes: For each batch, the shape that lets its rows broadcast against the others.
        limits: If given, the step raises for a result outside this range.
    """
    # The usual case is a row and a number, which needs no reshaping.
    if len(constants) == 2 and len(shapes) == 1 and limits is None:
        left, right = constants
        if left is None:
            return lambda batch: operation(batch, right)
        return lambda batch: operation(left, batch)

    def step(*batches: Array) -> Any:
        pairs = zip(batches, shapes, strict=True)
        aligned = (batch.reshape(len(batch), *shape) for batch, shape in pairs)
        given = [next(aligned) if number is None else number for number in constants]
        if limits is not None:
            least, most = limits
            as_floats = [each.astype(np.float64) for each in given]
            require_within(least, most, operation(*as_floats))
        return operation(*given)

    return step


def for_each_index(batch: Array, indices: Array) -> Array:
    """Return the batch with one row for each index, even if it has one row that stands for all."""
    return batch if len(batch) == len(indices) else batch.repeat(len(indices), 0)


def require_dtypes(*arguments: Any) -> None:
    """Raise unless each argument is a dtype or the CPU.

    A move to another device cannot be traced, since even making its example would start the device.
    """
    if not all(isinstance(each, torch.dtype) or str(each) == "cpu" for each in constant(arguments)):
        raise Refusal("moves or converts a tensor by something other than a dtype")


def basic_key(key: Any) -> tuple[Any, ...]:
    """Return a subscript as a tuple. Raise unless it is what NumPy calls basic indexing."""
    parts: tuple[Any, ...] = key if type(key) is tuple else (key,)
    for part in parts:
        is_builtin = type(part) in (int, slice, type(None), type(...))
        if not is_builtin and not isinstance(part, np.integer):
            raise Refusal("indexes with something other than ints and slices")
    return parts


def rows_from(trace: Trace, value: Any) -> Rows:
    """Return the rows for a value of the traced code: a stand-in, a number, or a list of such."""
    symbol = unwrap(value)
    if isinstance(symbol, Rows):
        return symbol
    batch = np.array([constant(value)], dtype_of(example_of(value)))
    return Rows(trace, example_of(value), trace.add(lambda: batch))


def stacked(trace: Trace, parts: Sequence[Any], convert: Callable[[Any], Any]) -> Rows:
    """Trace `torch.tensor([a, b])` or a call like it, where the traced code has made the list."""
    example = convert(example_of(parts))
    columns = [rows_from(trace, each) for each in parts]
    if shape_of(example) != (len(parts),) or not parts or any(each.shape for each in columns):
        raise Refusal("converts a list of something other than numbers")
    slots = [each.cast(dtype_of(example).type(0)).batch() for each in columns]
    slot = trace.add(lambda *batches: np.stack(np.broadcast_arrays(*batches), 1), *slots)
    return Rows(trace, example, slot)
