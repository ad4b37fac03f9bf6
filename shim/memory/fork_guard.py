"""Knowing when a forked child can no longer read a batch that it inherited.

Note [Forked readers]
A child forked while the caller holds a batch sees that batch's shared block, and may go on reading
after the parent has dropped it. So at each fork, the blocks on loan get a guard: the read end of
a pipe whose write end only the child keeps. They are not reused until the pipe shows that the
child has exited or called exec.
"""

import contextlib
import os
import threading
import weakref
from typing import Protocol


class Guard:
    """True for as long as one child, or one of its own forks, lives."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        os.set_blocking(fd, False)
        weakref.finalize(self, os.close, fd).atexit = False

    def __bool__(self) -> bool:
        try:
            return os.read(self._fd, 1) != b""
        except BlockingIOError:
            return True


class Lender(Protocol):
    def guard_lists(self) -> list[list[Guard]]:
        """Return the `guards` of each block that is on loan."""


lenders: weakref.WeakSet[Lender] = weakref.WeakSet()
_forking = threading.local()


def _before() -> None:
    _forking.write_end = None
    lists = [guards for lender in list(lenders) for guards in lender.guard_lists()]
    if lists:
        with contextlib.suppress(OSError):  # Out of descriptors. The fork must still happen.
            read_end, _forking.write_end = os.pipe()
            guard = Guard(read_end)
            for guards in lists:
                guards[:] = [*filter(None, guards), guard]


def _after_in_parent() -> None:
    if _forking.write_end is not None:
        os.close(_forking.write_end)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before, after_in_parent=_after_in_parent, after_in_child=lenders.clear
    )
