"""Seeing that a generator is seeded by the system. Python >= 3.11.

`np.random.default_rng()` and `random.Random()` make draws that move no generator that we know.
"""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

from shim.patches.hooks import Hook

_uses = itertools.count(1)
_latest = 0
_holders: list[None] = []


def _draw(wrapped: Callable[..., Any], generator: object, args: Any, kwargs: Any) -> Any:
    global _latest
    _latest = next(_uses)
    return wrapped(*args, **kwargs)


def _seed(wrapped: Callable[..., Any], generator: object, args: Any, kwargs: Any) -> Any:
    is_seeded = (args[0] if args else kwargs.get("a")) is not None
    return wrapped(*args, **kwargs) if is_seeded else _draw(wrapped, generator, args, kwargs)


# NumPy holds a bound method of SystemRandom, so only the function under that can be wrapped.
_HOOKS = Hook(random, "_urandom", _draw), Hook(random.Random, "seed", _seed)


@contextlib.contextmanager
def counting_entropy() -> Iterator[Callable[[], int]]:
    """The function gives a number that changes with each such use, in any thread."""
    _holders.append(None)
    try:
        for hook in _HOOKS:
            hook.install()
        yield lambda: _latest
    finally:
        _holders.pop()
        for hook in () if _holders else _HOOKS:
            hook.remove()
