"""Carrying an exception from a worker to the training process."""

import contextlib
import pickle
import traceback
from typing import Any, NamedTuple

from shim.errors import LoadingError, annotate
from shim.memory.serialization import dumps


class ExceptionWrapper(NamedTuple):
    """An exception as plain data. Each piece is pickled alone, so one that fails is lost alone."""

    whole: bytes | None
    cls: bytes | None
    args: list[bytes | None]
    attributes: dict[str, bytes | None]
    name: str
    message: str
    note: str


def wrap(error: BaseException, where: str) -> ExceptionWrapper:
    try:
        message = str(error)
    except Exception:
        message = "(its message could not be made)"
    trace = "".join(traceback.format_exception(error))
    return ExceptionWrapper(
        whole=_pickled(error),
        cls=_pickled(type(error)),
        args=[_pickled(arg) or _pickled(repr(arg)) for arg in error.args],
        attributes={name: _pickled(value) for name, value in vars(error).items()},
        name=type(error).__qualname__,
        message=message,
        note=f"Caught {type(error).__name__} {where}.\nOriginal {trace}",
    )


def unwrap(wrapped: ExceptionWrapper) -> BaseException:
    """Return the exception, with its own type and attributes where that can be done."""
    for attempt in (_unpickled, _reassembled):
        with contextlib.suppress(Exception):
            error = attempt(wrapped)
            break
    else:
        error = LoadingError(
            f"A worker raised {wrapped.name}, a class that cannot be pickled: {wrapped.message}"
        )
    annotate(error, wrapped.note)
    return error


def can_pickle(value: object) -> bool:
    return _pickled(value) is not None


def _pickled(value: object) -> bytes | None:
    try:
        return dumps(value)
    except Exception:
        return None


def _load(data: bytes | None) -> Any:
    if data is None:
        raise pickle.UnpicklingError
    return pickle.loads(data)


def _unpickled(wrapped: ExceptionWrapper) -> BaseException:
    error = _load(wrapped.whole)
    # Unpickling calls the class with its args, which garbles one that builds its own message.
    if not isinstance(error, BaseException) or str(error) != wrapped.message:
        raise pickle.UnpicklingError
    return error


def _reassembled(wrapped: ExceptionWrapper) -> BaseException:
    """Build the exception from its pieces, without running its class's `__init__`."""
    cls = _load(wrapped.cls)
    args = tuple(map(_load, wrapped.args))
    error: BaseException = cls.__new__(cls, *args)
    object.__setattr__(error, "args", args)
    if isinstance(error, OSError):
        OSError.__init__(error, *args)
    for name, data in wrapped.attributes.items():
        with contextlib.suppress(Exception):
            vars(error)[name] = _load(data)
    return error
