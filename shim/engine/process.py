"""Starting one worker process, and making sure that it ends."""

import os
import signal
import socket
import time
import weakref
from collections.abc import Iterable
from typing import Any

from shim.engine import worker
from shim.engine.arena import Arena
from shim.engine.channel import Channel
from shim.patches import stdlib_multiprocessing

_live: "weakref.WeakSet[WorkerProcess]" = weakref.WeakSet()


class WorkerProcess:
    """The training process's handle on a worker."""

    def __init__(
        self, context: Any, contract: worker.Contract, index: int, arena: Arena | None
    ) -> None:
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours, blocking=False)
        self._process = context.Process(
            target=worker.main, args=(contract, index, theirs, arena), daemon=True
        )
        _live.add(self)
        try:
            self._process.start()
        except BaseException:
            ours.close()
            raise
        finally:
            theirs.close()
        self.pid = self._process.pid

    def is_alive(self) -> bool:
        return bool(self._process.is_alive())

    def cause_of_death(self) -> str:
        """Describe how the process ended. Call this after `end`."""
        code = self._process.exitcode
        if code is None or code >= 0:
            return f"exited with code {code}"
        known = {each.value: each.name for each in signal.Signals}
        hint = ", which often means that memory ran out" if -code == signal.SIGKILL else ""
        return f"was killed by {known.get(-code, f'signal {-code}')}{hint}"

    def end_by(self, deadline: float) -> None:
        self._process.join(max(deadline - time.monotonic(), 0))
        if self._process.is_alive():
            self._process.kill()
            self._process.join()

    def disown(self) -> None:
        self.channel.socket.close()
        stdlib_multiprocessing.disown(self._process)


def end(processes: Iterable[WorkerProcess], grace_seconds: float) -> None:
    """Ask the workers to exit, and kill those that have not after `grace_seconds`."""
    processes = list(processes)
    for process in processes:
        process.channel.hang_up()
    deadline = time.monotonic() + grace_seconds
    for process in processes:
        process.end_by(deadline)
        _live.discard(process)


def _after_fork() -> None:
    # A copy of our end of a socket would hide our death from its worker.
    for process in list(_live):
        process.disown()
    _live.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
