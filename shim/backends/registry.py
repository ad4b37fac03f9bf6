"""Turning the options `backend` and `device` into a `Backend`, a torch device and a placer."""

import warnings

import torch

from shim.backends import base, default_device
from shim.backends.base import Backend
from shim.backends.cpu import CpuBackend
from shim.backends.csx import CsxBackend
from shim.backends.cuda import GpuBackend
from shim.backends.ipu import IpuBackend
from shim.backends.mps import MpsBackend
from shim.backends.placer import Placer, PlacerRequest
from shim.backends.xla import XlaBackend
from shim.backends.xpu import XpuBackend
from shim.errors import BackendError
from shim.options import Options, backend_names
from shim.options.backend_names import BackendType
from shim.pickling import stored_as

_ACCELERATORS = ("cuda", *backend_names.PLAIN)
_BUILT_IN = (CpuBackend, GpuBackend, MpsBackend, XpuBackend, XlaBackend, IpuBackend, CsxBackend)
_CLASSES: dict[str, type[Backend]] = {cls.name: cls for cls in _BUILT_IN}
for _cls in _BUILT_IN:
    stored_as(f"_{_cls.__name__}")(_cls)


def class_of(name: str) -> type[Backend]:
    """Return the class of a built-in backend or a plug-in. `name` comes from `canonical_name`."""
    if name in _CLASSES:
        return _CLASSES[name]
    entry = backend_names.plug_ins()[name]
    try:
        cls = entry.load()
    except Exception as error:
        raise BackendError(
            f"The backend {name!r} ({entry.value}) failed to load: {error}"
        ) from error
    if not (isinstance(cls, type) and issubclass(cls, Backend)):
        raise BackendError(f"The backend {name!r} ({entry.value}) is not a shim.Backend subclass.")
    return cls


def _chosen_backend(options: Options) -> Backend | str | None:
    """Return the backend, or its name, that the options or the process have chosen, if any."""
    if options.backend is not None:
        assert isinstance(options.backend, Backend | str)
        return options.backend
    if isinstance(options.device, torch.device):
        # A device names its own backend.
        return {"cuda": "gpu", "xla": "xla"}.get(options.device.type)
    return base.claimed[0] if base.claimed else None


def type_of(options: Options) -> BackendType | None:
    """Return the type of the chosen backend, or None if none is chosen or it has no type."""
    chosen = _chosen_backend(options)
    if isinstance(chosen, Backend):
        return chosen.backend_type
    return None if chosen is None else class_of(chosen).backend_type


def check(options: Options) -> None:
    """Raise if the options name a device or an SDK that is not here. This starts neither."""
    if options.backend is None and options.device is None:
        return
    chosen = _chosen_backend(options)
    if chosen is None:
        kind = default_kind(options)
        base.checked_index(kind, kind, options.device)
        return
    cls = class_of(chosen) if isinstance(chosen, str) else type(chosen)
    name = chosen if isinstance(chosen, str) else chosen.name
    cls._require()
    base.checked_index(name, cls.device_type, options.device)


def default_kind(options: Options) -> str:
    """Return the type of torch device to deliver to when no backend has been chosen."""
    if isinstance(options.device, torch.device):
        return options.device.type
    return _accelerator() or "cpu"


def _accelerator() -> str | None:
    """Return the type of this machine's accelerator, or None. This does not start it."""
    if not hasattr(torch, "accelerator"):  # That module came with torch 2.6.
        return next((kind for kind in _ACCELERATORS if base.device_count(kind)), None)
    try:
        found = torch.accelerator.current_accelerator()
    except RuntimeError:  # Where there is none, torch 2.6 raises. Later releases return None.
        return None
    if found is None or not base.device_count(found.type):
        return None
    return found.type


def _usable_accelerator() -> str | None:
    """Start this machine's accelerator, and return its type. Return None if that is not possible.

    A GPU may be listed, and yet have too old a driver, or be taken by another process.
    """
    kind = _accelerator()
    module = getattr(torch, kind or "cpu", None)
    try:
        if module is not None and hasattr(module, "init"):
            module.init()
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        warnings.warn(
            f"Batches stay in plain host memory: {kind} cannot start. {reason}", stacklevel=1
        )
        return None
    return kind


def current_device(options: Options, frameworks: torch.device | None = None) -> torch.device:
    """Return the device that an epoch which starts now delivers to.

    Args:
        options: The loader's options.
        frameworks: The device of the framework that reads the loader, if any. It is used if neither
            the options nor the process's backend choose a device.
    """
    if options.backend is None and options.device is None:
        if torch.utils.data.get_worker_info():
            return torch.device("cpu")  # A dataset may use a loader, but a worker has no device.
        if frameworks is not None and not base.claimed:
            return base.device_of(frameworks.type, frameworks.index)
        if not base.claimed:
            default = base.device_of(_usable_accelerator() or "cpu", None)
            default_device.note_use(default)
            return default
    if type_of(options) in (BackendType.CSX, BackendType.IPU):
        return torch.device("cpu")  # Their executors take batches from the host.
    chosen = _chosen_backend(options)
    device = options.device
    if chosen is None:
        index = device.index if isinstance(device, torch.device) else device
        return base.device_of(default_kind(options), index)
    if isinstance(chosen, Backend) and device is None:
        return chosen.torch_device
    cls = class_of(chosen) if isinstance(chosen, str) else type(chosen)
    backend = cls() if device is None else cls(device=device)
    return backend.torch_device


def class_for(device: torch.device) -> type[Backend]:
    """Return the first built-in backend that delivers to this type of device, or else `Backend`."""
    for cls in _CLASSES.values():
        if cls.device_type == device.type:
            return cls
    return Backend


def placer_for(device: torch.device, pin_memory: bool, has_workers: bool, vendor: object) -> Placer:
    if not pin_memory:
        pin_for = None
    elif device.type == "cpu":
        pin_for = _usable_accelerator()
    else:
        pin_for = device.type
    request = PlacerRequest(device, pin_for, has_workers, vendor)
    return class_for(device)._placer(request)  # noqa: SLF001
