"""Seeding OpenCV's global generator, from which `cv2.randn` and the like draw.

Each thread has its own generator, whose state cannot be read. So what is put back after a seeded
call is a new seed, which is drawn from the old state.
"""

import sys
from collections.abc import Callable
from typing import TypeVar

import numpy as np

T = TypeVar("T")
_SEEDS = 2**31 - 1  # A seed has to fit in a C int.


def is_imported() -> bool:
    return hasattr(sys.modules.get("cv2"), "setRNGSeed")


def call(seed: int, function: Callable[..., T], *args: object) -> T:
    """Call `function` under `seed`. The caller's later draws do not depend on either."""
    cv2 = sys.modules["cv2"]
    callers_seed = _draw()
    cv2.setRNGSeed(seed % _SEEDS)
    try:
        return function(*args)
    finally:
        cv2.setRNGSeed(callers_seed)


def has_been_used() -> bool:
    """Whether this thread has drawn from the generator since the import. Asking resets it."""
    cv2 = sys.modules["cv2"]
    upcoming = _draw()
    cv2.setRNGSeed(0)  # This gives the state that the generator starts in.
    first = _draw()
    cv2.setRNGSeed(0)
    return upcoming != first


def _draw() -> int:
    drawn = sys.modules["cv2"].randu(np.zeros(1, np.int32), 0, _SEEDS)
    return int(drawn.item())
