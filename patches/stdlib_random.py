"""Seeing that a generator is seeded by the system. Python >= 3.11.

`np.random.default_rng()` and `random.Random()` make draws that move no generator that we know.
"""

import contextlib
import dis
import inspect
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from shim.patches.hooks import Hook

_uses = itertools.count(1)
_latest = 0
# Each is given the generator, if that is known, and whether it is being seeded by the system.
Listener = Callable[[object, bool], None]
_listeners: list[Listener] = []


def _tell(generator: object, takes_entropy: bool) -> None:
    global _latest
    if takes_entropy:
        _latest = next(_uses)
    for listener in tuple(_listeners):
        listener(generator, takes_entropy)


def _draw(wrapped: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    _tell(None, True)
    return wrapped(*args, **kwargs)


def _seed(wrapped: Callable[..., Any], generator: object, args: Any, kwargs: Any) -> Any:
    seed = args[0] if args else kwargs.get("a")
    _tell(generator, seed is None)
    return wrapped(*args, **kwargs)


# NumPy holds a bound method of SystemRandom, so only the function under that can be wrapped.
_HOOKS = Hook(random, "_urandom", _draw), Hook(random.Random, "seed", _seed)


@contextlib.contextmanager
def _listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        for hook in _HOOKS:
            hook.install()
        yield
    finally:
        _listeners.remove(listener)
        for hook in () if _listeners else _HOOKS:
            hook.remove()


@contextlib.contextmanager
def counting_entropy() -> Iterator[Callable[[], int]]:
    """The function gives a number that changes with each such use, in any thread."""
    with _listening(lambda generator, takes_entropy: None):
        yield lambda: _latest


@contextlib.contextmanager
def unseeded_generators(under: str) -> Iterator[list[str]]:
    """At the end, the list has the lines that made one, in any thread, in a call from that package.

    A `random.Random()` that is given a seed afterwards does not count.
    """
    places: list[str] = []
    made: dict[int, tuple[object, str]] = {}  # It holds each generator, so that no id is reused.

    def listener(generator: object, takes_entropy: bool) -> None:
        if not takes_entropy:
            made.pop(id(generator), None)
        elif id(generator) not in made and (frame := _maker(under)):
            made[id(generator)] = generator, f"{frame.f_code.co_filename}:{frame.f_lineno}"

    with _listening(listener):
        yield places
    places += [place for _, place in made.values()]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _maker(under: str) -> FrameType | None:
    """The frame that is asking for entropy, unless the draws are known not to be for it."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals is globals() or _package(frame) in ("random", "wrapt")):
        frame = frame.f_back
    # These make names of files and tokens, or a copy whose state is then overwritten.
    if frame is None or _package(frame) in (*sys.stdlib_module_names, "numpy", "shim"):
        return None
    if _gives_random_state_a_seed(frame):
        return None
    caller: FrameType | None = frame
    while caller and _package(caller) != "importlib":
        if str(caller.f_globals.get("__name__")).startswith(under):
            return frame
        caller = caller.f_back
    return None


def _gives_random_state_a_seed(frame: FrameType) -> bool:
    """`RandomState(seed)` takes entropy first, and then discards it."""
    if "RandomState" not in frame.f_code.co_names:
        return False
    operation, arguments = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return not (dis.opname[operation] in ("CALL", "PRECALL") and arguments == 0)
