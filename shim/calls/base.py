"""The contract of a replaced call. docs/internals.md shows how to add one."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from shim.memory.serialization import dumps

# A plan is the kind of a call's arguments, and a function that makes its result. Each kind is
# audited and timed apart, so there should be few. The function may raise, and the library's own
# then runs. It changes nothing but its result, since an audit calls both. Slow checks belong in it,
# since a call is still planned after the clock has dropped its kind.
Plan = tuple[Hashable, Callable[[], Any]]


class Call(NamedTuple):
    """A library's function, and a faster way to get the same result."""

    module: str
    path: str  # This is the function's name in its module, such as "Image.resize".
    # This takes the call's arguments. It returns None, or raises, unless it knows them all.
    plan: Callable[..., Plan | None]
    # Both ways make the same draws from these generators. Ours must not raise once it has drawn.
    draws_from: tuple[Any, ...] = ()


class Wrapper(NamedTuple):
    """A library's function that calls the user's code, so that an audit must not run it twice.

    `handler_for` is given the `Tally` that audits its parts, and returns the handler of its calls.
    """

    module: str
    path: str
    handler_for: Callable[[Any], Callable[..., Any]]


class CallFailed(Exception):
    """A plan has done the first thing that the library's function does, and that has raised.

    The caller gets that error, since a second attempt might act differently.
    """

    def __init__(self, error: Exception) -> None:
        self.error = error


def size_class(count: int) -> int:
    """Return a number for a kind, which is the same for sizes within a factor of about eight."""
    return count.bit_length() // 3


def describe(result: Any) -> object:
    """Return a copy of all that a caller can tell about a result, which is a tensor or an image."""
    if not isinstance(result, torch.Tensor):
        return type(result), result.mode, result.size, result.info, result.tobytes()
    # Pickling reads a tensor through NumPy, after which that tensor could not be resized.
    return type(result), result.stride(), dumps(result.as_subclass(torch.Tensor).clone())
