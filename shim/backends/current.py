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
    """Make the process's backend.

    Args:
        backend_type: A name such as "gpu". With none, the current backend is returned, or None.
        **arguments: For the backend. `get_backend_args` lists them.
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
    """Return the process's backend. If it has none, `raise_exception=False` gives None."""
    if raise_exception and not claimed:
        raise BackendError("This process has no backend. Make one, as in shim.backend('cpu').")
    return backend()


def current_torch_device() -> torch.device:
    """The device of the process's backend, or the CPU if it has none."""
    return claimed[0].torch_device if claimed else torch.device("cpu")


def use_cs() -> bool:
    """Whether the process's backend is a Cerebras system."""
    return bool(claimed and claimed[0].is_csx)


def get_backend_args(backend_type: str) -> Mapping[str, inspect.Parameter]:
    """The parameters that `backend` takes for `backend_type`. This does not need its SDK."""
    return inspect.signature(registry.class_of(canonical_name(backend_type))).parameters


class BackendCallback:
    """Gives a trainer its backend: `backend` itself, or one of the type that `device` names."""

    def __init__(self, backend: Backend | None = None, device: str | None = None) -> None:
        self.backend, self.device = backend, device

    def pre_setup(self, trainer: Any) -> None:
        """Set `trainer.backend`, and point its `artifact_dir` at the trainer's."""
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
        folders = (
            getattr(trainer, "artifact_dir", None),
            getattr(getattr(trainer, "args", None), "output_dir", None),  # Hugging Face
            getattr(trainer, "default_root_dir", None),  # Lightning
        )
        if folder := next(filter(None, folders), None):
            chosen.artifact_dir = folder


def offer_to(trainer: object) -> None:
    """Give the process's backend, if there is one, to a framework's trainer that has none."""
    if claimed and not hasattr(trainer, "backend"):
        BackendCallback(claimed[0]).pre_setup(trainer)
