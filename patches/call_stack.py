"""Noticing on the call stack that a framework is at work, whenever it was imported.

The stack cannot show that a loader is a function's result, so callers check the objects as well.
"""

import inspect
from collections.abc import Container, Iterator
from types import FrameType
from typing import Any


def calls_to(names: Container[str], package: str = "") -> Iterator[FrameType]:
    """Yield the running calls of functions with these names, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in names:
            module = frame.f_globals.get("__name__", "")
            if module.startswith(package):
                yield frame
        frame = frame.f_back


def first_argument(frame: FrameType) -> object:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def arguments(frame: FrameType) -> dict[str, Any]:
    """Return the present values of the function's parameters, and none of its other variables."""
    found = inspect.getargvalues(frame)
    return {name: found.locals.get(name) for name in found.args}
