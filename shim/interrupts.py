"""Telling an exception that a signal handler raised from an error of the code that it broke into.

A handler runs inside whatever the main thread is doing, a dataset's `__getitem__` included. So each
`except Exception` in the training process calls `pass_on` first.
"""

import functools
import signal
import sys
import traceback
import types

from torch.utils.data import get_worker_info

# A handler often replaces itself before it raises, so earlier ones are remembered.
_handlers: set[types.CodeType] = set()
_NUMBERS = tuple(signal.valid_signals())


def note_handlers() -> None:
    for handler in map(signal.getsignal, _NUMBERS):
        if callable(handler) and (code := _code_of(handler)) is not None:
            _handlers.add(code)


def _code_of(function: object) -> types.CodeType | None:
    while isinstance(function, functools.partial):
        function = function.func
    called = function if hasattr(function, "__code__") else type(function).__call__
    return getattr(called, "__code__", None)


def pass_on() -> None:
    """In an `except` block: raise the exception again if it came from a signal handler."""
    error = sys.exception()
    if error is None or get_worker_info() is not None:
        return  # In a worker, a handler that raises is the dataset's own.
    note_handlers()
    if any(frame.f_code in _handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise
