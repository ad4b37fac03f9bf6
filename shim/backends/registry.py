"""From `backend` and `device` to a torch device and its placer."""

from typing import Any

import torch

from shim.backends.base import Placer
from shim.backends.cpu import PinningPlacer
from shim.backends.cuda import CudaPlacer
from shim.backends.plain import PlainPlacer
from shim.errors import BackendError, OptionsError
from shim.options import DEVICE_TYPES, Options

_ACCELERATORS = ("cuda", "xpu", "mps")


def check(options: Options) -> None:
    """Raise if the options name a device that is not here. This does not start CUDA."""
    if options.backend is None and options.device is None:
        return
    kind, index = _requested(options)
    if kind == "cpu" and isinstance(options.device, int) and index:
        raise BackendError(f"device={index} needs an accelerator, but the backend is the CPU.")
    module = getattr(torch, kind, None)
    if kind == "cpu" or not hasattr(module, "device_count"):
        return
    count = _count(kind)
    asked = f"backend={options.backend!r}" if options.backend else f"device='{options.device}'"
    if not count:
        build = "is a build without CUDA" if kind == "cuda" and not torch.version.cuda else ""
        raise BackendError(
            f"{asked} needs a {kind.upper()} device, but torch {torch.__version__} "
            f"{build or 'sees none'}. Use backend='cpu', or leave it out to take the best here."
        )
    if index is not None and index >= count:
        raise BackendError(
            f"device='{options.device}' does not exist: there are {count} {kind.upper()} devices. "
            f"Use an index below {count}."
        )


def _count(kind: str) -> int:
    module: Any = getattr(torch, kind)
    return int(module.device_count())


def _requested(options: Options) -> tuple[str, int | None]:
    kind = None if options.backend is None else DEVICE_TYPES[options.backend]
    device = options.device
    if not isinstance(device, torch.device):
        return kind or _accelerator() or "cpu", device
    if kind not in (None, device.type):
        raise OptionsError(
            f"device='{device}' is not a device of backend={options.backend!r}. "
            "Leave out one of the two."
        )
    return device.type, device.index


def _accelerator() -> str | None:
    if not hasattr(torch, "accelerator"):  # It came with torch 2.6.
        return next((kind for kind in _ACCELERATORS if _count(kind)), None)
    found = torch.accelerator.current_accelerator()
    return found.type if found is not None and _count(found.type) else None


def current_device(options: Options, frameworks: torch.device | None = None) -> torch.device:
    """The device that an epoch which starts now delivers to. A framework's is the default."""
    if options.backend is None and options.device is None and frameworks is not None:
        options = options.replace(device=frameworks)
    if options.backend is None and options.device is None and torch.utils.data.get_worker_info():
        return torch.device("cpu")  # A dataset may use a loader, but a forked worker has no CUDA.
    kind, index = _requested(options)
    if kind == "cpu":
        return torch.device("cpu")
    current = getattr(getattr(torch, kind, None), "current_device", None)
    if index is None and current is not None:
        index = current()
    return torch.device(kind) if index is None else torch.device(kind, index)


def placer_for(device: torch.device, pin_memory: bool) -> Placer:
    if device.type == "cuda":
        return CudaPlacer(device, pin_objects=pin_memory)
    if device.type != "cpu":
        return PlainPlacer(device)
    if pin_memory and _accelerator() not in (None, "mps"):
        return PinningPlacer(device)
    return Placer(device)
