"""Reading the signal handlers quickly. CPython >= 3.11.

`signal.getsignal` tries to turn each handler into an enum, which is most of its time.
"""

import _signal  # type: ignore[import-not-found]
from collections.abc import Callable

_NUMBERS = tuple(_signal.valid_signals())


def python_handlers() -> dict[int, Callable[..., object]]:
    """Return the handlers that are Python callables, by the signal's number."""
    handlers = zip(_NUMBERS, map(_signal.getsignal, _NUMBERS), strict=True)
    return {number: handler for number, handler in handlers if callable(handler)}
