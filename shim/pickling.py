"""The names by which pickles refer to our classes and functions, wherever their code lives."""

import sys
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T", bound=Callable[..., object])


def stored_as(name: str) -> Callable[[T], T]:
    """Return a decorator that makes pickles refer to a class or function as `shim.<name>`.

    Users store those pickles, so the name can never change.
    """

    def register(obj: T) -> T:
        obj.__module__ = "shim"
        obj.__qualname__ = name
        setattr(sys.modules["shim"], name, obj)
        return obj

    return register
