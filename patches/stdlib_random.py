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

from shim.patches.hooks import Args, Hook, Kwargs

# Each use of the system's entropy takes the next number.
_entropy_uses = itertools.count(1)
_latest_use = 0
# A listener is given the generator, if that is known, and whether the system is seeding it.
Listener = Callable[[object, bool], None]
_listeners: list[Listener] = []


def _notify(generator: object, takes_entropy: bool) -> None:
    global _latest_use
    if takes_entropy:
        _latest_use = next(_entropy_uses)
    for listener in tuple(_listeners):
        listener(generator, takes_entropy)


def _on_urandom(wrapped: Callable[..., Any], _: object, args: Args, kwargs: Kwargs) -> Any:
    _notify(None, True)
    return wrapped(*args, **kwargs)


def _on_seed(wrapped: Callable[..., Any], generator: object, args: Args, kwargs: Kwargs) -> Any:
    seed = args[0] if args else kwargs.get("a")
    _notify(generator, seed is None)
    return wrapped(*args, **kwargs)


# NumPy holds a bound method of SystemRandom, so only the function under that can be wrapped.
_HOOKS = (Hook(random, "_urandom", _on_urandom), Hook(random.Random, "seed", _on_seed))


@contextlib.contextmanager
def _listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        for hook in _HOOKS:
            hook.install()
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            for hook in _HOOKS:
                hook.remove()


@contextlib.contextmanager
def counting_entropy() -> Iterator[Callable[[], int]]:
    """Yield a function whose result changes each time that any thread uses the system's entropy."""
    with _listening(lambda generator, takes_entropy: None):
        yield lambda: _latest_use


@contextlib.contextmanager
def unseeded_generators(under: str) -> Iterator[list[str]]:
    """Yield a list that, when the block ends, has the lines that made an unseeded generator.

    A line counts if it ran in any thread, during a call from the package `under`.
    A `random.Random()` that is given a seed afterwards does not count.
    """
    places: list[str] = []
    # This holds each generator as well as its line, so that no id is reused.
    made: dict[int, tuple[object, str]] = {}

    def listener(generator: object, takes_entropy: bool) -> None:
        if not takes_entropy:
            made.pop(id(generator), None)
        elif id(generator) not in made:
            frame = _requesting_frame(under)
            if frame is not None:
                made[id(generator)] = generator, f"{frame.f_code.co_filename}:{frame.f_lineno}"

    with _listening(listener):
        yield places
    places += [place for _, place in made.values()]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _requesting_frame(under: str) -> FrameType | None:
    """Return the frame that is asking for entropy, if the call came from the package `under`.

    Return None if the entropy is known not to decide any of that frame's draws.
    """
    frame = inspect.currentframe()
    while frame and (frame.f_globals is globals() or _package(frame) in ("random", "wrapt")):
        frame = frame.f_back
    # These packages make names of files and tokens, or a copy whose state is then overwritten.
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
    """Whether the frame is calling `RandomState(seed)`, which takes entropy and discards it."""
    if "RandomState" not in frame.f_code.co_names:
        return False
    opcode, argument_count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    is_call_without_arguments = dis.opname[opcode] in ("CALL", "PRECALL") and argument_count == 0
    return not is_call_without_arguments
