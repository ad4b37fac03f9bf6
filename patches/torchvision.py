"""torchvision's transforms and datasets, and timm's transforms. torchvision >= 0.19."""

import sys
import types
from typing import Any

import torch
from torch.nn.modules import module as modules

from shim.patches import versions

FROM_ARRAY = "torchvision.utils._Image_fromarray"
TENSOR_FUNCTIONS = "torchvision.transforms._functional_tensor"
_LIBRARIES = ("torchvision.", "timm.")
_MODULE_METHODS = ("__call__", "_call_impl", "_wrapped_call_impl")


def v2_method() -> str:
    """Return the name of the method with which a v2 transform changes one input."""
    return "transform" if versions.of("torchvision") >= (0, 21) else "_transform"


def is_image_tensor(value: object) -> bool:
    image = getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)
    return type(value) is torch.Tensor or type(value) is image


def keeps_tensor_types() -> bool:
    """Whether `set_return_type` has been used, so that even a batch is a `tv_tensors.Image`."""
    helpers = sys.modules.get("torchvision.tv_tensors._torch_function_helpers")
    return getattr(helpers, "_TORCHFUNCTION_SUBCLASS", False)


def hooks(step: Any) -> list[dict[Any, Any]]:
    """Return the tables of the hooks that also run when this transform is called."""
    if not isinstance(step, torch.nn.Module):
        return []
    shared = [modules._global_forward_hooks, modules._global_forward_pre_hooks]
    return [step._forward_hooks, step._forward_pre_hooks, *shared]


def is_released(step: Any) -> bool:
    """Whether a transform runs its library's own code, with no hook, patch or compilation."""
    if any(hooks(step)) or getattr(step, "_compiled_call_impl", None):
        return False
    for cls in type(step).__mro__:
        if not cls.__module__.startswith(_LIBRARIES):
            continue
        for name, value in vars(cls).items():
            if isinstance(value, types.FunctionType | staticmethod):
                function = value.__func__ if isinstance(value, staticmethod) else value
                defined_in = getattr(function, "__globals__", {}).get("__name__", "")
                if name in vars(step) or not defined_in.startswith(_LIBRARIES):
                    return False
            elif callable(value) and not isinstance(value, type):
                return False
    return not any(name in vars(step) for name in _MODULE_METHODS)


def fill_of(step: Any) -> Any:
    """Return a transform's fill value.

    A v2 transform keeps a table of values by input type. If that has more than the default in it,
    the whole table is returned.
    """
    table = getattr(step, "_fill", {"others": step.fill})
    return table["others"] if table.keys() == {"others"} else table


def log_ratio(step: Any) -> list[float]:
    """Return the bounds of a `RandomResizedCrop`'s second draw."""
    computed = torch.tensor(step.ratio).log()
    # A v2 transform works the bounds out when it is built, and keeps them.
    bounds: list[float] = getattr(step, "_log_ratio", computed).tolist()
    return bounds


def resized_size(height: int, width: int, size: list[int], max_size: int | None) -> list[int]:
    functional = sys.modules["torchvision.transforms.functional"]
    return list(functional._compute_resized_output_size((height, width), size, max_size))
