"""Asking the call stack which framework code is building or reading a loader.

Unlike a patch, this needs no undoing, holds for any subclass, and does not care when the framework
was imported.
"""

import inspect
from collections.abc import Container, Iterator
from types import FrameType


def calls_to(names: Container[str], package: str = "") -> Iterator[FrameType]:
    """Yield the running calls of functions with these names, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in names and frame.f_globals.get("__name__", "").startswith(
            package
        ):
            yield frame
        frame = frame.f_back


def first_argument(frame: FrameType) -> object:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
