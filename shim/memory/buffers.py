"""Giving the memory of a tensor to the C kernels."""

from typing import Any

import torch

from shim import native


def is_readable(tensor: Any) -> bool:
    """Whether this is a plain CPU tensor whose memory holds its values, and that has no grad."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_neg() or tensor.is_conj())
    )


def buffer_of(tensor: torch.Tensor) -> Any:
    """Return a buffer over a readable tensor that is not empty. It has ints of the dtype's size.

    Unlike `Tensor.numpy`, this takes any dtype, and leaves the tensor able to be resized.
    """
    address = tensor.data_ptr()
    return native.kernels.Memory(tensor, address, tensor.itemsize, tensor.shape, tensor.stride())
