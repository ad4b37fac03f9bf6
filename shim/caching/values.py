"""Turning a call's result into bytes, and back without running any code. It is format 1.

The bytes are the length of a JSON text, that text, and then the contents of the arrays. In the
text, a number, a string, a bool or null stands for itself. Anything else is a list that starts
with its kind. docs/formats.md has the rule for changing this.
"""

import ctypes
import json
from typing import Any

import numpy as np
import torch

from shim.memory.buffers import is_readable

_LENGTH_BYTES = 4
_PLAIN = (type(None), bool, int, float, str)
_SEQUENCES = {"list": list, "tuple": tuple}
_NUMERIC_KINDS = "biufc"
_TENSOR_DTYPES = {
    str(dtype): dtype
    for dtype in (
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64),
    )
}


class NotStorable(Exception):
    """The value would not come back exactly as it is."""


def encode(value: object) -> list[Any]:
    """Return the pieces that, once joined, store `value`. They may share its memory."""
    writer = _Writer()
    text = json.dumps(writer.node(value), separators=(",", ":")).encode()
    return [len(text).to_bytes(_LENGTH_BYTES, "little"), text, *writer.buffers]


class _Writer:
    def __init__(self) -> None:
        self.buffers: list[memoryview] = []
        self._size = 0
        self._seen: set[int] = set()  # A copy would lose the sharing of an object or its memory.

    def node(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is bytes:
            return ["bytes", *self._place(value)]
        if kind is tuple:
            return ["tuple", list(map(self.node, value))]
        if isinstance(value, np.generic) and value.dtype.kind in _NUMERIC_KINDS:
            return ["scalar", self._array(np.asarray(value))]
        self._require_unshared(id(value))
        if kind is list:
            return ["list", list(map(self.node, value))]
        if kind is dict:
            return ["dict", list(map(self.node, value.items()))]
        if kind is np.ndarray:
            return self._array(value)
        if is_readable(value) and str(value.dtype) in _TENSOR_DTYPES and not vars(value):
            return self._tensor(value)
        raise NotStorable

    def _require_unshared(self, address: int) -> None:
        if address in self._seen:
            raise NotStorable
        self._seen.add(address)

    def _place(self, data: Any) -> tuple[int, int]:
        """Add a buffer of bytes, and return where it starts and ends."""
        self.buffers.append(memoryview(data))
        start = self._size
        self._size += len(data)
        return start, self._size

    def _array(self, array: Any) -> list[Any]:
        if array.dtype.kind not in _NUMERIC_KINDS or not array.size:
            raise NotStorable
        start, _ = self._place(_memory_of(array))
        return ["array", array.dtype.str, array.shape, array.strides, start, array.flags.writeable]

    def _tensor(self, tensor: torch.Tensor) -> list[Any]:
        if not tensor.numel():
            raise NotStorable
        self._require_unshared(tensor.untyped_storage().data_ptr())
        ints = _as_ints(tensor)
        start, _ = self._place(_memory_of(ints))
        return ["tensor", str(tensor.dtype), list(tensor.shape), tensor.stride(), start]


def _memory_of(array: Any) -> Any:
    """Return the bytes of an array that has no gaps, in the order in which its memory has them."""
    slowest_first = np.argsort([-stride for stride in array.strides], kind="stable")
    in_order = array.transpose(slowest_first)
    if not in_order.flags.c_contiguous or min(array.strides, default=0) < 0:
        raise NotStorable
    return in_order.reshape(-1).view(np.uint8)


def _as_ints(tensor: torch.Tensor) -> Any:
    """Return an array over a tensor's memory. Unlike `Tensor.numpy`, this leaves it resizable."""
    ints = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    return np.from_dlpack(tensor.view(ints))


def decode(data: memoryview, is_copied: bool = True) -> Any:
    """Return the value that `data` stores. Unless it `is_copied`, its arrays are views of that."""
    text_end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    tree = json.loads(bytes(data[_LENGTH_BYTES:text_end]))
    return _value(tree, data[text_end:], is_copied)


def _value(node: Any, data: memoryview, is_copied: bool) -> Any:
    if type(node) is not list:
        return node
    kind, *fields = node
    if kind == "array":
        return _array(data, is_copied, *fields)
    if kind == "tensor":
        return _tensor(data, *fields)
    if kind == "bytes":
        return bytes(data[slice(*fields)])
    if kind == "scalar":
        return _value(fields[0], data, False)[()]
    items = [_value(item, data, is_copied) for item in fields[0]]
    return dict(items) if kind == "dict" else _SEQUENCES[kind](items)


def _array(
    data: memoryview,
    is_copied: bool,
    dtype_name: str,
    shape: list[int],
    strides: list[int],
    start: int,
    is_writeable: bool,
) -> Any:
    dtype = np.dtype(dtype_name)
    if dtype.kind not in _NUMERIC_KINDS:  # An array of objects would be read as pointers.
        raise ValueError(f"{dtype} is not numeric")
    array: Any = np.ndarray(shape, dtype, data, start, strides)
    if not is_copied:
        return array
    copy = array.copy("K")
    if copy.strides != array.strides:  # They differ only for axes of length one.
        copy = np.ndarray(shape, dtype, _memory_of(copy), 0, strides)
    copy.flags.writeable = is_writeable
    return copy


def _tensor(
    data: memoryview, dtype_name: str, shape: list[int], strides: list[int], start: int
) -> torch.Tensor:
    dtype = _TENSOR_DTYPES[dtype_name]
    count = int(np.prod(shape))
    source = np.frombuffer(data, np.uint8, count * dtype.itemsize, start)
    tensor = torch.empty(count, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), source.ctypes.data, source.nbytes)
    return tensor.as_strided(shape, strides).detach()
