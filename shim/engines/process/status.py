"""Shared memory that shows what each worker is doing, even once it is dead or stuck."""

import contextlib
import faulthandler
import math
import mmap
import os
import signal
import time

from shim.fetch import phases
from shim.memory.arena import Arena

_SLOT_BYTES = 64  # Each worker has a cache line of its own.
_STACK_BYTES = 64 << 10
# Schedulers and trainers use SIGUSR1 and SIGUSR2, so take a real-time signal where there are any.
_DUMP_SIGNAL: int | None = getattr(signal, "SIGUSR2", None)
if hasattr(signal, "SIGRTMIN"):
    _DUMP_SIGNAL = signal.SIGRTMIN + 7


class WorkerStatus:
    """A slot for each worker's phase, followed by room for one worker's Python stack."""

    def __init__(self, count: int) -> None:
        slot_pages = math.ceil(count * _SLOT_BYTES / mmap.PAGESIZE)
        self._stack_at = slot_pages * mmap.PAGESIZE
        size = self._stack_at + _STACK_BYTES
        arena = Arena.create(size, True)
        is_usable = arena is not None and arena.size == size and arena.reserve(0, size)
        self._arena = arena if is_usable else None

    def slot(self, worker: int) -> phases.Cell:
        """Return the cell whose item 0 is the worker's phase. Writing it costs no system call."""
        if self._arena is None:
            return [phases.IDLE]
        memory = self._arena.view(0, self._arena.size)
        start = worker * _SLOT_BYTES
        return memory[start : start + 8].data.cast("q")

    def answer_stack_requests(self) -> None:
        """In the worker, install the signal handler that writes its Python stack.

        The handler is in C, so it runs even if the GIL is never given up.
        """
        if self._arena is not None and _DUMP_SIGNAL is not None:
            faulthandler.register(_DUMP_SIGNAL, self._arena.fileno())

    def stack(self, worker: int, pid: int) -> str:
        """Ask a worker for its Python stack, and return the text for a message about it."""
        has_started = self.slot(worker)[0] != phases.NOT_STARTED
        if self._arena is None or _DUMP_SIGNAL is None or not has_started:
            return "Its Python stack is not available."
        fd = self._arena.fileno()
        # The worker's descriptor shares this offset.
        end = os.lseek(fd, self._stack_at, os.SEEK_SET)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, _DUMP_SIGNAL)
        for _ in range(25):
            time.sleep(0.02)
            previous_end = end
            end = os.lseek(fd, 0, os.SEEK_CUR)
            has_written = end > self._stack_at
            if has_written and end == previous_end:
                break
        text = os.pread(fd, end - self._stack_at, self._stack_at).decode(errors="replace")
        return f"Its Python stack:\n{text}" if text else "It does not answer a signal."
