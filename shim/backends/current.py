"""The process's one backend."""

import inspect
import threading
from collections.abc import Mapping
from typing import Any, Literal, overload

import torch

from shim.backends import registry
from shim.backends.base import Backend, claimed
from shim.errors import BackendError, BackendMismatchError, OptionsError, OptionsTypeError
from shim.options.backend_names import canonical_name

_lock = threading.Lock()


@overload
def backend(backend_type: None = None, /) -> Backend | None: ...


@overload
def backend(backend_type: str, /, **arguments: Any) -> Backend: ...


def backend(backend_type: str | None = None, /, **arguments: Any) -> Backend | None:
    """Make the process's backend, which loaders use if they name no backend, and return it.

    A process has one backend at a time. Close it before making another.

    Args:
        backend_type: A name such as "gpu". If it is None, nothing is made, and the result is the
            process's backend, or None if there is none.
        **arguments: The arguments of that backend's constructor. `get_backend_args` lists them.
    """
    if backend_type is None:
        if arguments:
            raise OptionsTypeError(
                f"{', '.join(arguments)} needs a backend type, as in shim.backend('gpu', ...)."
            )
        return claimed[0] if claimed else None
    name = canonical_name(backend_type)
    cls = registry.class_of(name)
    try:
        inspect.signature(cls).bind(**arguments)
    except TypeError as error:
        known = ", ".join(get_backend_args(name))
        raise OptionsTypeError(f"The '{name}' backend {error}. It takes {known}.") from None
    with _lock:
        if claimed:
            raise BackendError(
                f"This process already has the '{claimed[0].name}' backend. shim.backend() returns "
                "it, and its close() makes way for another."
            )
        made = cls(**arguments)
        made.name = name
        claimed.append(made)
    return made


@overload
def current_backend(raise_exception: Literal[True] = True) -> Backend: ...


@overload
def current_backend(raise_exception: bool) -> Backend | None: ...


def current_backend(raise_exception: bool = True) -> Backend | None:
    """Return the process's backend.

    Args:
        raise_exception: Whether to raise if the process has no backend. If False, the result is
            then None.
    """
    if raise_exception and not claimed:
        raise BackendError("This process has no backend. Make one, as in shim.backend('cpu').")
    return backend()


def current_torch_device() -> torch.device:
    """Return the device of the process's backend, or the CPU if it has none."""
    return claimed[0].torch_device if claimed else torch.device("cpu")


def use_cs() -> bool:
    """Whether the process's backend is a Cerebras system."""
    if not claimed:
        return False
    return bool(claimed[0].is_csx)


def get_backend_args(backend_type: str) -> Mapping[str, inspect.Parameter]:
    """Return the parameters that `backend` takes for a type of backend, by name.

    This does not need the backend's SDK.

    Args:
        backend_type: The name of a built-in backend or of a plug-in, such as "gpu".
    """
    cls = registry.class_of(canonical_name(backend_type))
    return inspect.signature(cls).parameters


class BackendCallback:
    """A callback that gives a trainer its backend. Pass exactly one of the two arguments.

    Args:
        backend: The backend to give to the trainer.
        device: The name of a type of backend, such as "gpu". If the process has no backend, one of
            this type is made.
    """

    def __init__(self, backend: Backend | None = None, device: str | None = None) -> None:
        self.backend = backend
        self.device = device

    def pre_setup(self, trainer: Any) -> None:
        """Set `trainer.backend`, and point that backend's `artifact_dir` at the trainer's folder.

        If the process has a backend of the requested type, the trainer gets that one. If it has one
        of another type, this raises.

        Args:
            trainer: Any trainer. Its folder is the first that it has of `artifact_dir`,
                `args.output_dir` and `default_root_dir`.
        """
        if (self.backend is None) == (self.device is None):
            raise OptionsError(
                f"BackendCallback got backend={self.backend!r} and device={self.device!r}. "
                "Pass exactly one of the two."
            )
        if self.backend is not None and not isinstance(self.backend, Backend):
            raise OptionsTypeError(f"backend={self.backend!r} is not a shim.Backend. Use device=.")
        name = canonical_name(self.device) if self.backend is None else self.backend.name
        if claimed and claimed[0].name != name:
            raise BackendMismatchError(
                f"The trainer asks for the '{name}' backend, but this process has "
                f"'{claimed[0].name}'. Close that one first: shim.backend().close()."
            )
        chosen = backend() or self.backend or backend(name)
        trainer.backend = chosen
        hugging_face_args = getattr(trainer, "args", None)
        folders = (
            getattr(trainer, "artifact_dir", None),
            getattr(hugging_face_args, "output_dir", None),
            getattr(trainer, "default_root_dir", None),  # Lightning's trainer has this one.
        )
        for folder in folders:
            if folder:
                chosen.artifact_dir = folder
                break


def offer_to(trainer: object) -> None:
    """Give the process's backend, if there is one, to a framework's trainer that has none."""
    if claimed and not hasattr(trainer, "backend"):
        BackendCallback(claimed[0]).pre_setup(trainer)
