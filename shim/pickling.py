"""The names by which pickles refer to our classes and functions, wherever their code lives."""

import sys
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T", bound=Callable[..., object])


def stored_as(name: str) -> Callable[[T], T]:
    """Have pickles call this `shim.<name>`. Users store them, so the name can never change."""

    def register(obj: T) -> T:
        obj.__module__, obj.__qualname__ = "shim", name
        setattr(sys.modules["shim"], name, obj)
        return obj

    return register
