"""multiprocessing's handles on child processes. Python >= 3.11."""

import functools
import sys
import weakref
from multiprocessing import process


def disown(child: process.BaseProcess) -> None:
    """After a fork, keep the new process from terminating its parent's `child` when it exits."""
    process._children.discard(child)  # type: ignore[attr-defined]


def terminate_by_killing(child: process.BaseProcess) -> None:
    """Make `terminate` kill a started `child` that would outlive SIGTERM.

    At exit, multiprocessing terminates such a child and then joins it, which would never return.
    """
    handle = child._popen  # type: ignore[attr-defined]
    handle.terminate = functools.partial(type(handle).kill, weakref.proxy(handle))


def forget_fork_server() -> None:
    """In a fork, the parent's server is no child to wait for. A new one starts when needed."""
    module = sys.modules.get("multiprocessing.forkserver")
    if module is not None:
        module._forkserver._forkserver_pid = None
