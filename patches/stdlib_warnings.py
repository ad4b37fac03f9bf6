"""Seeing that a warning has been shown. Python 3.11 to 3.14."""

import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from shim.patches.hooks import Args, Hook, Kwargs, SharedHooks

T = TypeVar("T")
_this_thread = threading.local()


def _shown() -> int:
    return getattr(_this_thread, "shown", 0)


def _on_show(wrapped: Callable[..., Any], _: object, args: Args, kwargs: Kwargs) -> Any:
    _this_thread.shown = _shown() + 1
    return wrapped(*args, **kwargs)


# Every warning that the filters let through goes to this function, even one from C.
_HOOKS = SharedHooks(Hook(warnings, "_showwarnmsg", _on_show))


def call_and_see(function: Callable[[], T]) -> tuple[T, bool]:
    """Return the result of `function`, and whether it has shown a warning."""
    before = _shown()
    result = _HOOKS.call(function)
    return result, _shown() != before
