"""torchvision's transforms, and the functions that convert, normalize and rotate tensors."""

import functools
import sys
from array import array
from typing import Any

import numpy as np
import torch

from shim import native
from shim.calls import colour_jitter, pillow
from shim.calls.base import Call, Plan, Wrapper, size_class
from shim.calls.compose import ComposeHandler, is_rgb_array, kind_of_array
from shim.fastpaths.images import steps
from shim.fastpaths.images.runs import Run
from shim.memory.buffers import buffer_of, is_readable
from shim.memory.serialization import is_packed
from shim.patches import torchvision
from shim.patches.torch_modes import is_eager

_V1 = "torchvision.transforms"
_V2 = f"{_V1}.v2"
_FUNCTIONAL = f"{_V1}.functional"
_ZEROS = {"0", "0.0"}  # These are told by their text, since -0.0 equals them but is another fill.
_FLOATS = {np.dtype(np.float32): torch.float32, np.dtype(np.float64): torch.float64}
_REAL = (int, float)


@functools.cache
def _conversion(name: str, default_dtype: torch.dtype) -> Run:
    """Return a run of one function. Its lookup table holds for this default dtype."""
    function = getattr(sys.modules[_FUNCTIONAL], name)
    return Run([steps.conversion(function)], is_stacked=False)


def _converted(name: str, pic: Any) -> Plan | None:
    if not is_eager():
        return None
    if type(pic) is np.ndarray:
        kind = kind_of_array(pic)
    elif pillow.is_known(pic):
        pillow.load(pic)
        kind = pic.mode, size_class(pic.width * pic.height)
    else:
        return None
    return kind, functools.partial(_conversion(name, torch.get_default_dtype()), pic)


def _to_tensor(pic: Any) -> Plan | None:
    if type(pic) is not np.ndarray or is_rgb_array(pic):
        return _converted("to_tensor", pic)
    if pic.dtype not in _FLOATS or pic.ndim != 3 or 1 in pic.shape or not is_eager():
        return None
    planes = pic.transpose(2, 0, 1)
    if planes.flags.c_contiguous:  # The real function then shares the array's memory.
        return None

    def transpose() -> torch.Tensor:
        out = torch.empty(size=planes.shape, dtype=_FLOATS[pic.dtype])
        native.kernels.copy_rows((planes,), buffer_of(out[None]))
        return out

    return (pic.dtype, kind_of_array(pic)), transpose


def _pil_to_tensor(pic: Any) -> Plan | None:
    return None if type(pic) is np.ndarray else _converted("pil_to_tensor", pic)


def _by_channel(value: Any, dtype: torch.dtype) -> "array[float] | None":
    """Return a mean or a deviation as floats, rounded as in a tensor of this dtype."""
    values = value if type(value) in (list, tuple) else [value]
    if not all(type(each) in _REAL for each in values):
        return None
    return array("d", array("f", values) if dtype is torch.float32 else values)


def _normalize(tensor: Any, mean: Any, std: Any, inplace: Any = False) -> Plan | None:
    if inplace is not False or not is_readable(tensor) or tensor.dtype not in _FLOATS.values():
        return None
    if tensor.dim() < 3 or not tensor.is_contiguous() or not is_eager():
        return None
    means = _by_channel(mean, tensor.dtype)
    deviations = _by_channel(std, tensor.dtype)
    if means is None or deviations is None or not all(deviations):
        return None

    def normalize() -> torch.Tensor:
        out = torch.empty_like(tensor)
        source = buffer_of(tensor)
        native.kernels.normalize(source, means, deviations, buffer_of(out), native.USE_AVX2)
        return out

    return (tensor.dtype, tensor.dim(), size_class(tensor.numel())), normalize


def _normalize_v2(inpt: Any, mean: Any, std: Any, inplace: Any = False) -> Plan | None:
    """Unlike v1, this does not keep an unusual stride of an axis of length one."""
    if type(inpt) is not torch.Tensor or not is_packed(inpt.shape, inpt.stride()):
        return None
    return _normalize(inpt, mean, std, inplace)


def _without_fill(name: str, img: Any, *, fill: Any, **settings: Any) -> Plan | None:
    """Sampling the nearest pixel gives zeros outside the image, so a fill of zero needs no mask."""
    if not is_readable(img) or settings["interpolation"] != "nearest" or not is_eager():
        return None
    is_one_image = img.dim() == 3 or (img.dim() == 4 and len(img) == 1)
    if not is_one_image or img.dtype not in (torch.uint8, *_FLOATS.values()):
        return None
    channels = img.shape[-3]
    if type(fill) is not list or len(fill) not in (1, channels) or set(map(repr, fill)) - _ZEROS:
        return None
    function = getattr(sys.modules[torchvision.TENSOR_FUNCTIONS], name)

    def sample() -> Any:
        result = function(img, fill=None, **settings)
        if result.dim() == 3 or not result.is_floating_point():
            return result
        # The real result is a view that leaves out the mask's channel.
        _, plane, *within = result.stride()
        return result.as_strided(result.shape, ((channels + 1) * plane, plane, *within))

    return (img.dtype, img.dim(), size_class(img.numel())), sample


CALLS = [
    Wrapper(_V1, "Compose.__call__", ComposeHandler),
    Wrapper(_V2, "Compose.forward", ComposeHandler),
    Call(_V1, "ColorJitter.forward", colour_jitter.plan_v1, draws_from=(torch.default_generator,)),
    Call(_V2, f"ColorJitter.{torchvision.v2_method()}", colour_jitter.plan_v2),
    Call(_FUNCTIONAL, "to_tensor", _to_tensor),
    Call(_FUNCTIONAL, "pil_to_tensor", _pil_to_tensor),
    Call(f"{_V2}.functional", "normalize", _normalize_v2),
    # v1's functions call these for a tensor, however they were imported.
    Call(torchvision.TENSOR_FUNCTIONS, "normalize", _normalize),
    Call(torchvision.TENSOR_FUNCTIONS, "rotate", functools.partial(_without_fill, "rotate")),
    Call(torchvision.TENSOR_FUNCTIONS, "affine", functools.partial(_without_fill, "affine")),
]
