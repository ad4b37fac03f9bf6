"""Telling an exception that a signal handler raised from an error of the code that it broke into.

A handler runs inside whatever the main thread is doing, a dataset's `__getitem__` included. So each
`except Exception` in the training process calls `pass_on` first.
"""

import functools
import signal
import sys
import threading
import traceback
import types

from torch.utils.data import get_worker_info

from shim.patches import stdlib_signal

# A handler often replaces itself before it raises, so earlier ones are remembered.
_handlers: dict[types.CodeType, set[int]] = {}
# Set while a batch is made inline, if the script has no alarm pending. Then one that goes off is
# the dataset's own, which gives up on a sample.
_alarm_is_the_datasets = threading.local()


def note_alarm(is_fetching: bool) -> None:
    has_none = (
        is_fetching and hasattr(signal, "getitimer") and not signal.getitimer(signal.ITIMER_REAL)[0]
    )
    _alarm_is_the_datasets.value = has_none


def note_handlers() -> None:
    for number, handler in stdlib_signal.python_handlers().items():
        code = _code_of(handler)
        if code is not None:
            _handlers.setdefault(code, set()).add(number)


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
    own = {signal.SIGALRM} if getattr(_alarm_is_the_datasets, "value", False) else set()
    frames = traceback.walk_tb(error.__traceback__)
    if any(_handlers.get(frame.f_code, own) - own for frame, _ in frames):
        raise
