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
_DTYPES |= {kind: np.dtype(kind) for kind in (bool, float)} | {int: np.dtype(np.int64)}
_EXACT_AS_FLOAT = 1 << 53  # Beyond this, an int rounds differently if it goes through a double.
_MAX_UNPACKED = 64
MAX_INDEX = 1 << 36  # With this bound, most arithmetic on an index is known not to overflow.
# These keep the elements and their order. The first may change the dtype, and the second the shape.
_CASTS = frozenset(
    (
        *(
            "astype",
            "to",
            "type",
            "float",
            "double",
            "half",
            "long",
            "int",
            "short",
            "byte",
            "bool",
        ),
        *("item", "tolist", "numpy", "clone", "copy", "detach", "cpu", "contiguous"),
    )
)
_RESHAPES = frozenset(["reshape", "view", "flatten", "ravel", "squeeze", "unsqueeze"])
_IS_NUMPY_1 = np.lib.NumpyVersion(np.__version__) < "2.0.0"


def dtype_of(example: Any) -> np.dtype[Any]:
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
    if batch.size and not least <= batch.item(batch.argmin()) <= batch.item(batch.argmax()) <= most:
        raise Unsupported("a value is too large for its type, or is not a number")


def _require_small_indices(indices: Array) -> None:
    check_range(indices, MAX_INDEX)


def _require_nonzero(batch: Array) -> None:
    if not batch.all():
        raise Unsupported("a divisor is 0")


class Rows(Symbol):
    """`slot` has the batch as `stored`, and it is cast to the example's dtype when it is needed.

    With `lengths`, the rows may differ in length, and `slot` has them end to end.
    """

    bound: float = math.inf  # For an int: no row's is further from 0.
    objects: Symbol | None = None  # The items of a list that these numbers were read from.

    def __init__(
        self,
        trace: Trace,
        example: Any,
        slot: int,
        stored: object = None,
        lengths: int | None = None,
    ) -> None:
        super().__init__(trace, example)
        self.dtype, self.shape = dtype_of(example), shape_of(example)
        self.slot, self.stored, self.lengths = (
            slot,
            self.dtype if stored is None else stored,
            lengths,
        )

    def values(self) -> int:
        """The slot of the elements, in their true dtype."""
        self.trace.row_bytes = max(
            self.trace.row_bytes, self.dtype.itemsize * math.prod(self.shape)
        )
        if self.stored == self.dtype:
            return self.slot
        return self.trace.add(
            operator.methodcaller("astype", self.dtype), self.slot, key=self.dtype
        )

    def batch(self, any_dtype: bool = False) -> int:
        """The slot of the batch, whose rows all have the example's shape."""
        slot, shape = self.slot if any_dtype else self.values(), self.shape
        if self.lengths is None:
            return slot

        def rectangular(values: Array, lengths: list[int]) -> Array:
            if set(lengths) != set(shape):
                raise Unsupported("the rows differ in length from the first")
            return values.reshape(len(lengths), *shape)

        return self.trace.add(rectangular, slot, self.lengths, key="rectangular")

    def as_index(self) -> int:
        if self.shape or self.dtype.kind == "b" or type(self.example) is np.ndarray:
            self.refuse("takes for an index")
        is_mask = type(self.example) is torch.Tensor and self.dtype.kind != "i"
        if is_mask or self.dtype.kind == "f":
            self.refuse("takes for an index")
        return self.cast(0).batch()

    def cast(self, example: Any) -> "Rows":
        """The same elements as the kind of value that `example` is."""
        source, target = self.dtype, dtype_of(example)
        if source == target:
            same = copy.copy(self)
            same.example = example
            return same
        if target == np.float16 and source not in (np.float32, np.uint8, np.int8, np.bool_):
            raise Refusal(f"casts {source} to float16, which libraries round in different ways")
        slot = self.values()
        bounds: tuple[float, float] | None = None
        if target.kind in "iu" and not np.can_cast(source, target):
            bounds = np.iinfo(target).min, np.iinfo(target).max
        elif target.kind == "f" and source == np.int64:
            bounds = -_EXACT_AS_FLOAT, _EXACT_AS_FLOAT
        elif np.float16 in (source, target) and source.kind == "f":
            bounds = -math.inf, math.inf  # Libraries give a NaN different bits.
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
        slot = self.trace.add(
            lambda batch: batch.reshape(len(batch), *shape), self.batch(any_dtype=True)
        )
        return Rows(self.trace, example, slot, self.stored)

    def transposed(self, *axes: Any) -> "Rows":
        if not isinstance(self.example, np.ndarray):
            self.refuse("transposes")
        example = self.example.transpose(*constant(axes))
        # Each axis of this array has its own number for a length, which shows where it goes.
        order = np.empty(range(len(self.shape))).transpose(*constant(axes)).shape
        move = operator.methodcaller("transpose", 0, *(axis + 1 for axis in order))
        return Rows(self.trace, example, self.trace.add(move, self.batch(True)), self.stored)

    def attribute(self, name: str) -> Any:
        if name in ("dtype", "ndim"):
            return getattr(self.example, name)
        if name == "transpose":
            return Method(self.trace, self.transposed)
        if name in ("shape", "size", "dim", "numel"):
            self._require_shape()
            found = getattr(self.example, name)
            return Method(self.trace, lambda *a: found(*constant(a))) if callable(found) else found
        if name not in _CASTS and name not in _RESHAPES:
            self.refuse(f"uses .{name} of")
        getattr(self.example, name)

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
        if self.lengths is not None:
            self.batch(any_dtype=True)

    def item(self, key: Any) -> "Rows":
        key = basic_key(constant(key))
        example = self.example[key]
        slot = self.trace.add(operator.itemgetter((slice(None), *key)), self.batch(any_dtype=True))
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
        """IEEE's basic operations are exact, so it does not matter who does them, or how many."""
        rows = [each for each in operands if isinstance(each, Rows)]
        numbers = [each for each in operands if not isinstance(each, Rows)]
        if not all(type(x) in (int, float) or isinstance(x, np.number) for x in numbers):
            self.refuse("combines something other than a number with")
        example = operation(*(x.example if isinstance(x, Rows) else x for x in operands))
        dtype, rank = dtype_of(example), len(shape_of(example))
        is_tensor, is_scalar = type(example) is torch.Tensor, not hasattr(example, "__len__")
        if (
            dtype in (np.bool_, np.float16)
            or any(each.dtype.kind == "b" for each in rows)
            or (dtype.kind == "f" and operation in (operator.floordiv, operator.mod))
            or (is_tensor and any(type(x.example) not in (torch.Tensor, int, float) for x in rows))
            or (not is_tensor and any(type(x.example) is torch.Tensor for x in rows))
            # torch multiplies by the reciprocal here.
            or (
                is_tensor
                and operation is operator.truediv
                and type(getattr(operands[0], "example", None)) is not torch.Tensor
            )
            # There, the dtype of a result depends on the values of scalars.
            or (
                _IS_NUMPY_1
                and isinstance(example, np.generic | np.ndarray)
                and any(not x.shape for x in rows)
            )
            or any(
                isinstance(x, int | np.integer) and abs(int(x)) > _EXACT_AS_FLOAT for x in numbers
            )
        ):
            raise Refusal(
                f"does {operation.__name__} on values for which a batch may round differently"
            )
        slots = [each.cast(dtype.type(0)).batch() for each in rows]
        if len(slots) == 2 and dtype.kind == "f":  # Of two NaNs, either may come out.
            self.trace.add(functools.partial(require_within, -math.inf, math.inf), slots[1])
        if type(example) is float and operation is operator.truediv and operands[1] is rows[-1]:
            self.trace.add(_require_nonzero, slots[-1])  # Python raises even for inf / 0.
        shapes = [(1,) * (rank - len(each.shape)) + each.shape for each in rows]
        fixed = [None if isinstance(x, Rows) else dtype.type(x) for x in operands]
        # Python's ints have no bound, and NumPy's scalars warn at theirs.
        may_overflow, bound, most = False, math.inf, 0
        if is_scalar and dtype.kind in "iu":
            most = min(np.iinfo(dtype).max, _EXACT_AS_FLOAT)
            sizes = [x.bound if isinstance(x, Rows) else abs(int(x)) for x in operands]
            self.trace.add(_require_small_indices, INDICES, key="small")
            bound = math.prod(sizes) if operation is operator.mul else sum(sizes)
            is_division = operation in (operator.floordiv, operator.mod)
            may_overflow = not (is_division or (bound <= most and dtype.kind == "i"))

        def step(*batches: Array) -> Any:
            aligned = (x.reshape(len(x), *shape) for x, shape in zip(batches, shapes, strict=True))
            given = [next(aligned) if x is None else x for x in fixed]
            if may_overflow:
                require_within(
                    -most * (dtype.kind == "i"),
                    most,
                    operation(*[x.astype(np.float64) for x in given]),
                )
            return operation(*given)

        quick: Step = step
        if (
            len(rows) == 1 < len(operands) and not may_overflow
        ):  # The usual case: a row and a number.
            left, right = fixed
            quick = (
                (lambda x: operation(x, right)) if left is None else (lambda x: operation(left, x))
            )
        result = Rows(self.trace, example, self.trace.add(quick, *slots))
        result.bound = bound
        result.values()  # This counts its size.
        return result


def for_each_index(batch: Array, indices: Array) -> Array:
    return batch if len(batch) == len(indices) else batch.repeat(len(indices), 0)


def require_dtypes(*arguments: Any) -> None:
    """Even the example of a move to a device would start that device."""
    if not all(isinstance(each, torch.dtype) or str(each) == "cpu" for each in constant(arguments)):
        raise Refusal("moves or converts a tensor by something other than a dtype")


def basic_key(key: Any) -> tuple[Any, ...]:
    parts: tuple[Any, ...] = key if type(key) is tuple else (key,)
    for part in parts:
        if type(part) not in (int, slice, type(None), type(...)) and not isinstance(
            part, np.integer
        ):
            raise Refusal("indexes with something other than ints and slices")
    return parts


def rows_from(trace: Trace, value: Any) -> Rows:
    """For one of the code's own values: a stand-in, a number, or a list or tuple of such."""
    if isinstance(symbol := unwrap(value), Rows):
        return symbol
    batch = np.array([constant(value)], dtype_of(example_of(value)))
    return Rows(trace, example_of(value), trace.add(lambda: batch))


def stacked(trace: Trace, parts: Sequence[Any], convert: Callable[[Any], Any]) -> Rows:
    """For `torch.tensor([a, b])` and its like, where the code has made the list."""
    example = convert(example_of(parts))
    columns = [rows_from(trace, each) for each in parts]
    if shape_of(example) != (len(parts),) or not parts or any(each.shape for each in columns):
        raise Refusal("converts a list of something other than numbers")
    slots = [each.cast(dtype_of(example).type(0)).batch() for each in columns]
    slot = trace.add(lambda *batches: np.stack(np.broadcast_arrays(*batches), 1), *slots)
    return Rows(trace, example, slot)
