"""Ending a worker when the training process dies, however that happens.

Each worker has the read end of a pipe whose write end only the training process holds. On Linux the
kernel itself sends SIGKILL when that closes, so it does not matter what the worker is doing.
PR_SET_PDEATHSIG would not do: it follows a thread, and under forkserver the wrong process.
"""

import contextlib
import os
import select
import signal
import sys
import threading
from multiprocessing.connection import Connection


def arm(read_end: Connection, pid: int) -> None:
    """Have Linux kill the worker `pid` when the pipe's write end closes.

    The training process calls this. The worker shares the open pipe, so the setting already
    applies while the worker starts up.
    """
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(read_end, fcntl.F_SETOWN, pid)
            fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def is_held(write_end: Connection) -> bool:
    """Tell the training process whether the worker, or a fork of it, still has the read end."""
    if write_end.closed:
        return False
    poll = select.poll()
    poll.register(write_end, 0)
    return not poll.poll(0)


def hold(read_end: Connection) -> None:
    """In the worker, watch the pipe from a thread on systems whose kernel cannot do that."""
    if sys.platform != "linux":
        threading.Thread(target=_exit_when_closed, args=(read_end,), daemon=True).start()


def _exit_when_closed(read_end: Connection) -> None:
    with contextlib.suppress(EOFError, OSError):
        read_end.recv_bytes()
    os._exit(1)
