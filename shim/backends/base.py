"""`Backend`: one kind of device, and the defaults that suit it."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from shim.backends.placer import Placer, PlacerRequest
from shim.backends.plain import PlainPlacer
from shim.errors import BackendError, MissingSdkError, OptionsError
from shim.options import check_device
from shim.options.backend_names import BackendType, Named
from shim.patches import torch_cuda
from shim.pickling import stored_as

Folder = str | os.PathLike[str] | None
Device = torch.device | str | int | None

# The process's backend, if it has one.
claimed: list["Backend"] = []


@stored_as("Backend")
class Backend(Named):
    """Make one with `shim.backend`. A plug-in subclasses this and sets `device_type`."""

    name = "custom"
    device_type: ClassVar[str] = "cpu"  # The type of the torch device that batches go to.
    backend_type: ClassVar[BackendType | None] = None

    def __init__(self, artifact_dir: Folder = None, device: Device = None) -> None:
        self.artifact_dir = Path(artifact_dir or Path.cwd())
        requested = None if device is None else check_device("device", device)
        self._index = checked_index(self.name, self.device_type, requested)

    def __repr__(self) -> str:
        return f"<{self.name} backend>"

    @property
    def artifact_dir(self) -> Path:
        return self._artifact_dir

    @artifact_dir.setter
    def artifact_dir(self, folder: str | os.PathLike[str]) -> None:
        self._artifact_dir = Path(folder)

    @property
    def torch_device(self) -> torch.device:
        return device_of(self.device_type, self._index)

    @property
    def device(self) -> torch.device:
        return self.torch_device

    @property
    def is_tracing(self) -> bool:
        return False

    @property
    def is_e2e_execution(self) -> bool:
        return True

    @property
    def retrace_every_iteration(self) -> bool:
        """Whether the Python of the training step runs for every batch."""
        return True

    @property
    def cluster_config(self) -> Any:
        return None

    is_cpu = property(lambda self: self.backend_type is BackendType.CPU)
    is_gpu = is_cuda = property(lambda self: self.backend_type is BackendType.GPU)
    is_xla = property(lambda self: self.backend_type is BackendType.XLA)
    is_ipu = property(lambda self: self.backend_type is BackendType.IPU)
    is_csx = property(lambda self: self.backend_type is BackendType.CSX)

    @classmethod
    def _require(cls) -> None:
        """Raise if its SDK is not installed."""

    @classmethod
    def _placer(cls, request: PlacerRequest) -> Placer:
        return PlainPlacer(request.device)

    def close(self) -> None:
        """Stop being the process's backend, so that another can be made."""
        claimed[:] = [each for each in claimed if each is not self]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def device_count(kind: str) -> int | None:
    """None for a type of device that torch does not count. This does not start CUDA."""
    count = getattr(getattr(torch, kind, None), "device_count", None)
    return None if count is None or kind == "cpu" else int(count())


def checked_index(name: str, kind: str, device: torch.device | int | None) -> int | None:
    """Return the index in `device`. Raise unless that device of the backend `name` is here."""
    if isinstance(device, torch.device) and device.type != kind:
        raise OptionsError(
            f"device='{device}' is not a device of backend='{name}'. Leave out one of the two."
        )
    index = device.index if isinstance(device, torch.device) else device
    if kind == "cpu" and index:
        raise BackendError(f"device={index} needs an accelerator, but the backend is '{name}'.")
    count = device_count(kind)
    if count == 0:
        build = "is a build without CUDA" if kind == "cuda" and not torch.version.cuda else ""
        raise BackendError(
            f"backend='{name}' needs a {kind.upper()} device, but torch {torch.__version__} "
            f"{build or 'sees none'}. Use backend='cpu', or leave it out to take the best here."
        )
    if index is not None and count is not None and index >= count:
        raise BackendError(
            f"device={index} does not exist: there are {count} {kind.upper()} devices. "
            f"Use an index below {count}."
        )
    return index


def device_of(kind: str, index: int | None) -> torch.device:
    """With no `index`, the device of that type that is current now."""
    current = getattr(getattr(torch, kind, None), "current_device", None)
    if kind == "cpu" or (index is None and current is None):
        return torch.device(kind)
    if index is None and current is not None:
        index = current() or (_local_rank() if kind == "cuda" else 0)
    return torch.device(kind, index or 0)


def _local_rank() -> int:
    """The GPU of a launched process that is still on the first, unless it has chosen that one."""
    text = os.environ.get("LOCAL_RANK", "")
    rank = int(text) if text.isdecimal() else 0
    if not 0 < rank < (device_count("cuda") or 0):
        return 0
    return rank if torch_cuda.has_context(rank) or not torch_cuda.has_context(0) else 0


def require_sdk(module: str, purpose: str, install: str) -> None:
    """Raise if `module` is not installed. This does not import it."""
    try:
        found = sys.modules.get(module) or importlib.util.find_spec(module)
    except ImportError:
        found = None
    if found is None:
        raise MissingSdkError(f"{purpose} needs {module}, which is not installed. {install}")
