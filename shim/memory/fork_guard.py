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
    """A guard is true for as long as one forked child, or any fork of that child, is alive."""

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


def _before_fork() -> None:
    _forking.write_end = None
    guard_lists = [guards for lender in list(lenders) for guards in lender.guard_lists()]
    if not guard_lists:
        return
    # The fork must still happen if the process has run out of file descriptors.
    with contextlib.suppress(OSError):
        read_end, _forking.write_end = os.pipe()
        new_guard = Guard(read_end)
        for guards in guard_lists:
            alive = [guard for guard in guards if guard]
            guards[:] = [*alive, new_guard]


def _after_fork_in_parent() -> None:
    if _forking.write_end is not None:
        os.close(_forking.write_end)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=lenders.clear
    )
