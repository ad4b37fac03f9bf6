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

# This list holds the process's backend if there is one, and is empty otherwise.
claimed: list["Backend"] = []


@stored_as("Backend")
class Backend(Named):
    """One kind of device that batches can be delivered to.

    `shim.backend` makes the process's backend, which a `with` block closes at its end. A plug-in
    subclasses this class and sets `device_type`.

    Args:
        artifact_dir: The folder for the run's artifacts. The default is the current directory.
        device: An index, a name or a `torch.device`, which must be of this backend's type. None
            stands for whichever device of that type is current.
    """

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
        """The folder for the run's artifacts. It can be set to a path or a string."""
        return self._artifact_dir

    @artifact_dir.setter
    def artifact_dir(self, folder: str | os.PathLike[str]) -> None:
        self._artifact_dir = Path(folder)

    @property
    def torch_device(self) -> torch.device:
        """The torch device that this backend stands for."""
        return device_of(self.device_type, self._index)

    @property
    def device(self) -> torch.device:
        """The same device as `torch_device`."""
        return self.torch_device

    @property
    def is_tracing(self) -> bool:
        """Whether the backend is tracing the training step now, instead of running it."""
        return False

    @property
    def is_e2e_execution(self) -> bool:
        """Whether the run really executes, instead of only being compiled or validated."""
        return True

    @property
    def retrace_every_iteration(self) -> bool:
        """Whether the training step's Python code runs for every batch, and not just once."""
        return True

    @property
    def cluster_config(self) -> Any:
        """The configuration of the Cerebras cluster, or None on any other backend."""
        return None

    @property
    def is_cpu(self) -> bool:
        """Whether this is the CPU backend."""
        return self.backend_type is BackendType.CPU

    @property
    def is_gpu(self) -> bool:
        """Whether this is the CUDA backend."""
        return self.backend_type is BackendType.GPU

    is_cuda = is_gpu

    @property
    def is_xla(self) -> bool:
        """Whether this is the XLA backend."""
        return self.backend_type is BackendType.XLA

    @property
    def is_ipu(self) -> bool:
        """Whether this is the backend for Graphcore's IPU."""
        return self.backend_type is BackendType.IPU

    @property
    def is_csx(self) -> bool:
        """Whether this is the backend for a Cerebras system."""
        return self.backend_type is BackendType.CSX

    @classmethod
    def _require(cls) -> None:
        """Raise if the SDK that this backend needs is not installed."""

    @classmethod
    def _placer(cls, request: PlacerRequest) -> Placer:
        """Return the placer that puts a loader's batches on the requested device."""
        return PlainPlacer(request.device)

    def close(self) -> None:
        """Stop being the process's backend, so that another can be made."""
        claimed[:] = [each for each in claimed if each is not self]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def device_count(kind: str) -> int | None:
    """Return how many devices of this type there are, without starting CUDA.

    The result is None for the CPU, and for a type of device that torch does not count.
    """
    module = getattr(torch, kind, None)
    count = getattr(module, "device_count", None)
    if count is None or kind == "cpu":
        return None
    return int(count())


def checked_index(name: str, kind: str, device: torch.device | int | None) -> int | None:
    """Return the index of `device`, if it has one. Raise unless this machine has that device.

    Args:
        name: The backend's name, for error messages.
        kind: The type of torch device that the backend delivers to.
        device: The device that the user has asked for, if any.
    """
    if isinstance(device, torch.device) and device.type != kind:
        raise OptionsError(
            f"device='{device}' is not a device of backend='{name}'. Leave out one of the two."
        )
    index = device.index if isinstance(device, torch.device) else device
    if kind == "cpu" and index:
        raise BackendError(f"device={index} needs an accelerator, but the backend is '{name}'.")
    count = device_count(kind)
    if count == 0:
        lacks_cuda = kind == "cuda" and not torch.version.cuda
        cause = "is a build without CUDA" if lacks_cuda else "sees none"
        raise BackendError(
            f"backend='{name}' needs a {kind.upper()} device, but torch {torch.__version__} "
            f"{cause}. Use backend='cpu', or leave it out to take the best here."
        )
    if index is not None and count is not None and index >= count:
        raise BackendError(
            f"device={index} does not exist: there are {count} {kind.upper()} devices. "
            f"Use an index below {count}."
        )
    return index


def device_of(kind: str, index: int | None) -> torch.device:
    """Return the device of type `kind` with this index, or the current one if `index` is None."""
    if kind == "cpu":
        return torch.device(kind)
    if index is not None:
        return torch.device(kind, index)
    module = getattr(torch, kind, None)
    current_device = getattr(module, "current_device", None)
    if current_device is None:
        return torch.device(kind)
    current = current_device() or 0
    if current == 0 and kind == "cuda":
        current = _gpu_of_local_rank()
    return torch.device(kind, current)


def _gpu_of_local_rank() -> int:
    """Return the index of the GPU for a process whose current GPU is still the first.

    A launched process gets the GPU of its LOCAL_RANK, unless it has chosen the first one. It is
    taken to have done so if it has a CUDA context there, and none on the GPU of its rank.
    """
    text = os.environ.get("LOCAL_RANK", "")
    rank = int(text) if text.isdecimal() else 0
    if rank == 0 or rank >= (device_count("cuda") or 0):
        return 0
    has_chosen_first = not torch_cuda.has_context(rank) and torch_cuda.has_context(0)
    return 0 if has_chosen_first else rank


def require_sdk(module: str, purpose: str, install: str) -> None:
    """Raise if `module` is not installed. This does not import it."""
    try:
        found = sys.modules.get(module) or importlib.util.find_spec(module)
    except ImportError:
        found = None
    if found is None:
        raise MissingSdkError(f"{purpose} needs {module}, which is not installed. {install}")
