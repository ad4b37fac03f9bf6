"""Telling a library's own code from a subclass's override or somebody's patch."""

import sys
import types
from collections.abc import Iterable
from typing import Any


def is_original(function: object, module: str) -> bool:
    """Whether this is a plain function that was defined in `module`. `wraps` does not fool it."""
    if type(function) is not types.FunctionType:
        return False
    namespace = getattr(sys.modules.get(module), "__dict__", None)
    return function.__globals__ is namespace


def inherits(obj: object, base: type, methods: Iterable[str]) -> bool:
    """Whether `obj` is a `base` whose `methods` are the ones that the library released.

    If `base` lacks one of the methods, `obj` must lack it too.
    """
    cls: Any = type(obj)
    if not issubclass(cls, base) or cls.__getattribute__ is not base.__getattribute__:
        return False
    for name in methods:
        theirs = getattr(base, name, None)
        if getattr(cls, name, None) is not theirs or name in vars(obj):
            return False
        if theirs is None and hasattr(obj, name):  # The object's __getattr__ supplies it.
            return False
        if theirs is not None and not is_original(theirs, base.__module__):
            return False
    return True
