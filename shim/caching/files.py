"""Telling whether a file is as it was, and noting which files a sample has read."""

import contextvars
import os
import stat
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
# A file's times advance in ticks, so a second write in the same tick may not show. A tick is at
# most the first of these, or the second on a file system that keeps only whole seconds.
_TICK_NANOSECONDS = 10_000_000
_COARSE_TICK_NANOSECONDS = 2_000_000_000
_SECOND = 1_000_000_000


class Identity(NamedTuple):
    """What changes whenever a file does. Entries on disk are keyed by this, so it is fixed."""

    path: str
    size: int  # This is -1 if the file cannot be found.
    modified: int
    # Unlike the other time, no program can set this one, as `cp -p` and `tar` do.
    changed: int
    is_on_disk: bool  # It is false for a pipe or a device, and for a file such as those in /proc.

    @property
    def is_settled(self) -> bool:
        """Whether any change from now on is sure to give the file another identity."""
        tick = _TICK_NANOSECONDS if self.changed % _SECOND else _COARSE_TICK_NANOSECONDS
        return self.is_on_disk and abs(time.time_ns() - self.changed) > tick

    @property
    def is_current(self) -> bool:
        return _identity(self.path, self.path) == self


_noted: contextvars.ContextVar[list[Identity] | None] = contextvars.ContextVar(
    "noted", default=None
)
_stat = os.stat


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def identify(path: Any, descriptor: int | None = None) -> Identity:
    """Return a file's identity, and note it for the sample that is loading, if any.

    With a `descriptor`, it is that of the file which is open, though another may have its path now.
    """
    absolute = os.fsdecode(path)
    if not os.path.isabs(absolute):
        absolute = os.path.join(os.getcwd(), absolute)
    identity = _identity(absolute, absolute if descriptor is None else descriptor)
    noted = _noted.get()
    if noted is not None:
        noted.append(identity)
    return identity


def _identity(path: str, file: str | int) -> Identity:
    try:
        status = _stat(file)
    except (OSError, ValueError):
        return Identity(path, -1, 0, 0, True)
    is_on_disk = stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)
    if path.startswith(("/proc/", "/sys/")):
        is_on_disk = False
    return Identity(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns, is_on_disk)


def is_noting() -> bool:
    return _noted.get() is not None


def call_noting(noted: list[Identity] | None, function: Callable[..., T], *args: Any) -> T:
    """Call `function`, and add each file that is identified meanwhile to `noted`."""
    token = _noted.set(noted)
    try:
        return function(*args)
    finally:
        _noted.reset(token)


def call_unnoted(function: Callable[..., T], *args: Any) -> T:
    """Call a function of the cache, whose own files decide no sample."""
    return function(*args) if _noted.get() is None else call_noting(None, function, *args)
