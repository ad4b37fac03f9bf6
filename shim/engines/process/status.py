"""A page that shows what each worker is doing, even once it is dead or stuck."""

import contextlib
import faulthandler
import mmap
import os
import signal
import time

from shim.fetch import phases
from shim.memory.arena import Arena

_SLOT = 64  # A cache line for each worker.
_STACK_BYTES = 64 << 10
# Schedulers and trainers use SIGUSR1 and SIGUSR2, so take a real-time signal where there are any.
_DUMP = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGUSR2", None)


class WorkerStatus:
    def __init__(self, count: int) -> None:
        self._stack_at = -(-count * _SLOT // mmap.PAGESIZE) * mmap.PAGESIZE
        size = self._stack_at + _STACK_BYTES
        arena = Arena.create(size, True)
        self._arena = arena if arena and arena.size == size and arena.reserve(0, size) else None

    def slot(self, worker: int) -> phases.Cell:
        """Item 0 is the worker's phase. Writing it costs no system call."""
        if self._arena is None:
            return [phases.IDLE]
        return self._arena.view(0, self._arena.size)[worker * _SLOT :][:8].data.cast("q")

    def answer_stack_requests(self) -> None:
        """In the worker. The handler is in C, so it runs even if the GIL is never given up."""
        if self._arena is not None and _DUMP is not None:
            faulthandler.register(_DUMP, self._arena.fileno())

    def stack(self, worker: int, pid: int) -> str:
        if self._arena is None or _DUMP is None or self.slot(worker)[0] == phases.NOT_STARTED:
            return "Its Python stack is not available."
        fd = self._arena.fileno()
        # The worker's descriptor shares this offset.
        end = os.lseek(fd, self._stack_at, os.SEEK_SET)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, _DUMP)
        for _ in range(25):
            time.sleep(0.02)
            before, end = end, os.lseek(fd, 0, os.SEEK_CUR)
            if before == end > self._stack_at:
                break
        text = os.pread(fd, end - self._stack_at, self._stack_at).decode(errors="replace")
        return f"Its Python stack:\n{text}" if text else "It does not answer a signal."
