"""OpenCV's global generator, from which `cv2.randn` and its kind draw. Each thread has one.

Its state cannot be read. So what is put back is a new seed, which is drawn from the old state.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
_SEEDS = 2**31 - 1  # It takes a C int.


def is_imported() -> bool:
    return hasattr(sys.modules.get("cv2"), "setRNGSeed")


def call(seed: int, function: Callable[..., T], *args: Any) -> T:
    """Call `function` under `seed`. The caller's later draws do not depend on either."""
    cv2 = sys.modules["cv2"]
    callers = _draw()
    cv2.setRNGSeed(seed % _SEEDS)
    try:
        return function(*args)
    finally:
        cv2.setRNGSeed(callers)


def has_been_used() -> bool:
    """Whether this thread has drawn from it since the import. That resets it."""
    cv2 = sys.modules["cv2"]
    upcoming = _draw()
    cv2.setRNGSeed(0)  # This gives the state that it starts in.
    first = _draw()
    cv2.setRNGSeed(0)
    return upcoming != first


def _draw() -> int:
    return int(sys.modules["cv2"].randu(np.zeros(1, np.int32), 0, _SEEDS).item())
