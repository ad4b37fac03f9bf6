"""Turning a batch into a small pickle and a list of raw buffers, and back."""

import io
import math
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shim.memory.arena import Bytes, address_of
from shim.patches.torch_data import is_plain
from shim.pickling import stored_as

# torch aligns its own tensors like this, and BLAS results can depend on alignment.
ALIGNMENT = 64

_NATIVE = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_AS_NUMPY = {getattr(torch, name): np.dtype(name) for name in _NATIVE}
_AS_NUMPY[torch.complex128] = np.dtype("complex128")
# NumPy has no bfloat16 or float8, so they pass through it as another type of the same width.
_DTYPE_OF_WIDTH = {
    1: torch.uint8,
    2: torch.int16,
    4: torch.int32,
    8: torch.int64,
    16: torch.complex128,
}


def tensor_over(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Return a tensor, with a storage of its own, that uses `buffer` and keeps it alive."""
    if dtype in _AS_NUMPY:
        tensor = torch.from_numpy(np.ndarray(shape, _AS_NUMPY[dtype], buffer))
        # share_memory_() moves the storage and frees its old memory, which NumPy views may still
        # use. So the storage keeps a reference of its own to the buffer.
        vars(tensor.untyped_storage())["first_buffer"] = buffer
        return tensor
    return tensor_over(buffer, _DTYPE_OF_WIDTH[dtype.itemsize], shape).view(dtype)


def aligned_empty(size: int, new: Callable[..., Bytes] = np.empty) -> Bytes:
    """Return an aligned array of `size` bytes. `new` allocates it, and may be `np.zeros`."""
    room = new(size + ALIGNMENT, np.uint8)
    start = -address_of(room) % ALIGNMENT
    return room[start : start + size]


def aligned_copy(buffer: Any) -> Bytes:
    source = np.frombuffer(buffer, np.uint8)
    copy = aligned_empty(len(source))
    copy[:] = source
    return copy


@stored_as("_tensor")
def _tensor(
    buffer: object, dtype_name: str, shape: tuple[int, ...], axes: list[int] | None, grad: bool
) -> torch.Tensor:
    dtype = getattr(torch, dtype_name)
    if math.prod(shape):
        tensor = tensor_over(buffer, dtype, shape)
    else:
        tensor = torch.empty(shape, dtype=dtype)
    if axes is not None:
        tensor = tensor.permute(axes).detach()
    return tensor.requires_grad_() if grad else tensor


@stored_as("_strided")
def _strided(
    data: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], grad: bool
) -> torch.Tensor:
    """Rebuild a tensor that has gaps or overlaps.

    `data` is either all the memory that the tensor spans, or only its distinct elements.
    """
    span = _span(shape, strides)
    if data.numel() != span:
        # The gaps cost little, as the system provides a page of zeros only once it is written to.
        room = aligned_empty(span * data.itemsize, np.zeros)
        elements = data
        data = tensor_over(room, elements.dtype, (span,))
        data.as_strided(elements.shape, strides).copy_(elements)
    return data.as_strided(shape, strides).detach().requires_grad_(grad)


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Return how many elements of memory lie from a tensor's first element to its last."""
    if not all(shape):
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def is_packed(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether `strides` are exactly those that a new tensor of this shape would have."""
    step = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if stride != step:
            return False
        step *= size or 1
    return True


def _reduce_strided(tensor: torch.Tensor, grad: bool) -> tuple[Any, ...]:
    """Reduce a tensor that has gaps or overlaps, so that it arrives with the same strides.

    The strides decide what `view` and dropout do with the tensor.
    """
    shape = tuple(tensor.shape)
    strides = tensor.stride()
    span = _span(shape, strides)
    distinct = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
    if span <= math.prod(distinct):
        data = tensor.as_strided((span,), (1,))
    else:
        data = tensor.as_strided(distinct, strides).clone(memory_format=torch.contiguous_format)
    return _strided, (data, shape, strides, grad)


@stored_as("_subclass")
def _subclass(
    data: torch.Tensor, cls: type[torch.Tensor], attributes: dict[str, Any]
) -> torch.Tensor:
    tensor = torch.Tensor.as_subclass(data.detach(), cls)
    vars(tensor).update(attributes)
    return tensor.requires_grad_() if data.requires_grad else tensor


def _reduce_plain(tensor: torch.Tensor) -> tuple[Any, ...]:
    grad = tensor.requires_grad
    if grad:
        if not tensor.is_leaf:
            raise pickle.PicklingError("autograd cannot cross processes, so detach() the tensor")
        tensor = tensor.detach()
    axes = None
    shape = tuple(tensor.shape)
    if not is_packed(shape, tensor.stride()):
        # Keep the order of the axes in memory: channels_last must arrive as channels_last.
        order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])
        permuted = tensor.permute(order)
        shape = tuple(permuted.shape)
        if not is_packed(shape, permuted.stride()):
            return _reduce_strided(tensor, grad)
        axes = [order.index(axis) for axis in range(tensor.dim())]
        tensor = permuted
    dtype = tensor.dtype
    buffer = None
    if tensor.numel():
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        if dtype not in _AS_NUMPY:
            tensor = tensor.view(_DTYPE_OF_WIDTH[dtype.itemsize])
        buffer = pickle.PickleBuffer(tensor.numpy())  # type: ignore[arg-type, unused-ignore]
    dtype_name = str(dtype).removeprefix("torch.")
    return _tensor, (buffer, dtype_name, shape, axes, grad)


def _only_adds_behaviour(cls: type[torch.Tensor]) -> bool:
    """Whether a subclass's whole state is its data and its instance dict."""
    hooks = ("__reduce_ex__", "__getstate__", "__setstate__", "__torch_dispatch__")
    return all(getattr(cls, hook) is getattr(torch.Tensor, hook) for hook in hooks)


class BatchPickler(pickle.Pickler):
    """A pickler that gives the data of tensors as raw buffers, which may be sent out of band."""

    def reducer_override(self, obj: Any) -> Any:
        # torch's own pickling copies a view's whole storage, which for a row is the entire dataset.
        cls = type(obj)
        if cls is torch.Tensor and is_plain(obj):
            return _reduce_plain(obj)
        if cls is np.ndarray and not obj.flags.writeable:
            return obj.copy("K").__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if issubclass(cls, torch.Tensor) and _only_adds_behaviour(cls) and is_plain(obj):
            data = torch.Tensor.as_subclass(obj.detach(), torch.Tensor)
            return _subclass, (data.requires_grad_(obj.requires_grad), cls, vars(obj))
        return NotImplemented


def dumps(value: object, buffers: list[pickle.PickleBuffer] | None = None) -> bytes:
    """Pickle `value`. If `buffers` is given, the data of tensors and arrays is appended to it."""
    file = io.BytesIO()
    collect = None if buffers is None else buffers.append
    BatchPickler(file, pickle.HIGHEST_PROTOCOL, buffer_callback=collect).dump(value)
    return file.getvalue()
