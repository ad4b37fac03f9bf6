"""Running the user's Python functions in a trace, and the other functions that they may call."""

import abc
import builtins
import functools
import math
import os
import pathlib
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shim.batches.walk import leaves
from shim.fastpaths.tracing.code import traceable
from shim.fastpaths.tracing.items import texts
from shim.fastpaths.tracing.rows import require_dtypes, rows_from, stacked
from shim.fastpaths.tracing.trace import Refusal, StandIn, Trace, constant, describe, unwrap


class TracedGlobals(dict[str, Any]):
    """The globals of a traced function. A name is looked up and watched only once it is used."""

    def __init__(self, trace: Trace, real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self._trace = trace
        self._real = real

    def __missing__(self, name: str) -> Any:
        builtin = vars(builtins).get(name, _MISSING)
        value = self._trace.context.watch(functools.partial(self._real.get, name, builtin))
        if value is _MISSING:
            raise Refusal(f"uses the undefined name {name}")
        return self.setdefault(name, self._trace.apply(self._trace.known, value))


_MISSING = object()
# These versions of `isinstance` answer from a value's type alone.
_CHECKS_OF_TYPE: tuple[object, ...] = (type.__instancecheck__, abc.ABCMeta.__instancecheck__)


def call_python(trace: Trace, function: types.FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """Call a copy of `function` that has stand-ins for its globals, closure and defaults."""
    code = trace.context.watch(lambda: function.__code__)
    traced_code = traceable(function)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    closure = [
        trace.watched(functools.partial(getattr, cell, "cell_contents")) for cell in cells.values()
    ]
    defaults = trace.context.watch(lambda: function.__defaults__)
    copy = types.FunctionType(
        traced_code,
        TracedGlobals(trace, function.__globals__),
        argdefs=tuple(map(trace.known, defaults or ())),
        closure=tuple(map(types.CellType, closure)),
    )
    keyword_defaults = function.__kwdefaults__ or {}
    copy.__kwdefaults__ = {name: trace.known(value) for name, value in keyword_defaults.items()}
    owner = cells["__class__"].cell_contents if "__class__" in cells else None
    instance = args[0] if args else None
    trace.calls.append((owner, instance))
    try:
        return copy(*args, **kwargs)
    finally:
        trace.calls.pop()


def _convert(function: Any, trace: Trace, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Trace a call that converts a value to a tensor, an array or a number."""
    require_dtypes(kwargs.get("device", "cpu"))
    args = constant(args)
    kwargs = constant(kwargs)
    if function in (int, float) and type(value) is not StandIn:
        return function(constant(value), *args, **kwargs)
    if kwargs.keys() - {"dtype", "copy", "device"} or len(args) > 1:
        raise Refusal(f"passes {describe(function)} more than a dtype")

    def convert(example: Any) -> Any:
        if function is torch.tensor and isinstance(example, torch.Tensor):
            # This gives the same result without the warning that `torch.tensor` would issue.
            return torch.as_tensor(example, *args, **kwargs).clone()
        return function(example, *args, **kwargs)

    if type(value) in (list, tuple):
        return stacked(trace, value, convert)
    symbol = unwrap(value) if type(value) is StandIn else rows_from(trace, value)
    return symbol.converted(convert)


def _reshape(function: Any, trace: Trace, value: Any, *args: Any, **kwargs: Any) -> Any:
    def reshape(example: Any) -> Any:
        return function(example, *constant(args), **constant(kwargs))

    return rows_from(trace, value).reshaped(reshape, *args, *kwargs.values())


def _transpose(function: Any, trace: Trace, value: Any, axes: Any = None) -> Any:
    return rows_from(trace, value).transposed(constant(axes))


def _check_type(function: Any, trace: Trace, value: Any, *classes: Any) -> Any:
    """Answer a question such as `isinstance` from the example, since every row has its type."""
    real = unwrap(value).typed_example() if type(value) is StandIn else value
    classes = constant(classes)
    for cls in leaves(classes):
        # Another metaclass may answer from the value, as that of `torch.FloatTensor` does.
        if type(cls).__instancecheck__ not in _CHECKS_OF_TYPE:
            raise Refusal(f"asks whether a value is {describe(cls)}")
    return function(real, *classes)


def _sum(function: Any, trace: Trace, values: Any) -> Any:
    """Sum only constants, since Python's `sum` of floats is more exact than adding one by one."""
    return function(constant(list(values)))


def _call_directly(function: Any, trace: Trace, *args: Any, **kwargs: Any) -> Any:
    """Call a function that has no effect, and uses a stand-in only through its special methods."""
    return function(*args, **kwargs)


_NUMPY_NUMBERS = (
    np.float16,
    np.float32,
    np.float64,
    np.uint8,
    np.int8,
    np.int16,
    np.int32,
    np.int64,
)
# Each key is the handler that traces a call of any function in its group.
_GROUPS: dict[Any, tuple[object, ...]] = {
    _convert: (
        *(torch.tensor, torch.as_tensor, torch.from_numpy, torch.Tensor, torch.clone),
        *(torch.FloatTensor, torch.DoubleTensor, torch.LongTensor, torch.IntTensor),
        *(np.array, np.asarray, np.ascontiguousarray, np.copy, int, float, *_NUMPY_NUMBERS),
    ),
    _reshape: (
        *(torch.reshape, torch.flatten, torch.squeeze, torch.unsqueeze),
        *(np.reshape, np.ravel, np.squeeze, np.expand_dims),
    ),
    _transpose: (np.transpose,),
    texts: (str, os.path.join, os.fspath, pathlib.Path),
    _check_type: (isinstance, callable, torch.is_tensor),
    _sum: (sum,),
    _call_directly: (
        *(len, range, enumerate, zip, map, reversed, tuple, list, dict, slice, divmod, bool),
        *(min, max, abs, any, all, sorted, round, math.ceil, math.floor, math.sqrt, math.prod),
    ),
}
# A function's handler is found by its id, since not everything that code calls can be hashed.
ALLOWED: dict[int, Callable[..., Any]] = {
    id(each): functools.partial(handler, each)
    for handler, group in _GROUPS.items()
    for each in group
}
