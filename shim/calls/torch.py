"""torch's calls that make a tensor from Python numbers, and that stack or pad rows."""

import functools
import math
import operator
from typing import Any, cast

import numpy as np
import torch

from shim import native
from shim.calls.base import Call, Plan, size_class
from shim.memory import allocate
from shim.memory.buffers import buffer_of, is_readable
from shim.patches import torch_data
from shim.patches.torch_modes import is_eager

# These are the dtypes that `pack_list` writes, with its number for each.
_PACKED = {
    torch.int64: 0,
    torch.int32: 1,
    torch.uint8: 2,
    torch.bool: 3,
    torch.float32: 4,
    torch.float64: 5,
}
_DTYPE_OF_NUMBER = {int: torch.int64, bool: torch.bool}
_DTYPE_OF_SCALAR = {
    np.int64: torch.int64,
    np.int32: torch.int32,
    np.uint8: torch.uint8,
    np.float32: torch.float32,
    np.float64: torch.float64,
}
_dtype_of = operator.attrgetter("dtype")


def _tensor(data: Any, /, *, dtype: Any = None, device: Any = None) -> Plan | None:
    """The first number decides the dtype. Packing raises for a later one that would change it."""
    layout = native.kernels.list_layout(data)
    if layout is None or device is not None:
        return None
    shape, count, first_type = layout
    if first_type is float:
        inferred = torch.get_default_dtype()
    elif first_type in _DTYPE_OF_NUMBER:
        inferred = _DTYPE_OF_NUMBER[first_type]
    elif first_type in _DTYPE_OF_SCALAR and not shape:
        inferred = _DTYPE_OF_SCALAR[first_type]
        data = data.item()
    else:
        return None
    if dtype is None:
        dtype = inferred
    if dtype not in _PACKED or not is_eager():
        return None

    def pack() -> torch.Tensor:
        out = torch.empty(size=shape, dtype=dtype)
        native.kernels.pack_list(data, shape, _PACKED[dtype], out.data_ptr())
        return out

    return (first_type, dtype, len(shape), size_class(count)), pack


def _typed_tensor(dtype: torch.dtype, data: Any, /) -> Plan | None:
    """These classes take anything but a list, such as an int or a `torch.Size`, for a size."""
    return _tensor(data, dtype=dtype) if type(data) is list else None


def _have_one_dtype(rows: Any) -> bool:
    return len(set(map(_dtype_of, rows))) == 1


def _stack(tensors: Any, dim: Any = 0, *, out: Any = None) -> Plan | None:
    """torch is quick for contiguous rows, but copies the others an element at a time."""
    if type(tensors) not in (list, tuple) or type(tensors[0]) is not torch.Tensor:
        return None
    first = tensors[0]
    if first.is_contiguous() or type(dim) is not int or dim != 0 or not is_eager():
        return None

    def stack() -> torch.Tensor:
        if not (all(map(is_readable, tensors)) and _have_one_dtype(tensors)):
            raise ValueError("torch must stack these rows")
        batch = out
        if batch is None:
            shape = (len(tensors), *first.shape)
            batch = torch.empty_strided(shape, _stacked_strides(tensors), dtype=first.dtype)
        elif not (is_readable(batch) and batch.is_contiguous() and batch.dtype is first.dtype):
            raise ValueError("torch must write to this tensor")
        native.kernels.copy_rows(tuple(map(buffer_of, tensors)), buffer_of(batch))
        return cast(torch.Tensor, batch)

    order = tuple(sorted(range(first.dim()), key=first.stride().__getitem__))
    return (first.dtype, order, out is None, size_class(first.numel())), stack


def _stacked_strides(rows: Any) -> tuple[int, ...]:
    """Return the strides that `torch.stack` gives for these rows. Raise if we cannot be sure."""
    first = rows[0]
    if allocate.stacks_contiguously(first):
        strides = [math.prod(first.shape[axis + 1 :]) for axis in range(first.dim())]
        return first.numel(), *strides
    layout = torch.channels_last if first.dim() == 4 else torch.channels_last_3d
    if 1 not in first.shape and all(row.is_contiguous(memory_format=layout) for row in rows):
        return first.numel(), *first.stride()
    raise ValueError("torch must choose the layout")


def _stack_arrays(rows: Any, out: torch.Tensor) -> Plan:
    """The caller has made `out` for these rows, which are all arrays of its dtype."""

    def stack() -> torch.Tensor:
        native.kernels.copy_rows(tuple(rows), buffer_of(out))
        return out

    # torch warns once of a read-only array, which it can do in that kind's first comparison.
    flags = rows[0].flags
    return (out.dtype, flags.c_contiguous, flags.writeable, size_class(rows[0].size)), stack


def _pad_sequence(
    sequences: Any, batch_first: Any, padding_value: Any, padding_side: Any = "right", /
) -> Plan | None:
    """One `cat` checks and reads all the rows, where torch makes three calls for each."""
    if type(batch_first) is not bool or padding_side not in ("left", "right"):
        return None
    if type(sequences) not in (list, tuple) or type(sequences[0]) is not torch.Tensor:
        return None
    if type(padding_value) not in (int, float) or not is_eager():
        return None
    first = sequences[0]

    def pad() -> torch.Tensor:
        if set(map(type, sequences)) != {torch.Tensor} or not _have_one_dtype(sequences):
            raise ValueError("torch must pad these rows")
        lengths = [row.shape[0] for row in sequences]
        joined = torch.cat(sequences)
        # `cat` passes over an empty row of one axis, whatever the other rows' shapes are.
        if not is_readable(joined) or 0 in lengths:
            raise ValueError("torch must pad these rows")
        counts = (len(lengths), max(lengths))
        shape = (*(counts if batch_first else counts[::-1]), *joined.shape[1:])
        # torch also takes the value as a float.
        out = torch.full(shape, float(padding_value), dtype=joined.dtype)
        by_row = out if batch_first else out.transpose(0, 1)
        native.kernels.pad(buffer_of(joined), lengths, padding_side == "left", buffer_of(by_row))
        return out

    return (first.dtype, first.dim(), batch_first, size_class(len(sequences))), pad


CALLS = [
    Call("torch", "tensor", _tensor),
    Call("torch", "as_tensor", _tensor),
    Call("torch", "LongTensor", functools.partial(_typed_tensor, torch.int64)),
    Call("torch", "IntTensor", functools.partial(_typed_tensor, torch.int32)),
    Call("torch", "FloatTensor", functools.partial(_typed_tensor, torch.float32)),
    Call("torch", "stack", _stack),
    # `torch.nn.utils.rnn.pad_sequence` calls this, however it was imported.
    Call(torch_data.NN_FUNCTIONS, "pad_sequence", _pad_sequence),
    Call("shim.memory.allocate", "stack_arrays", _stack_arrays),
]
