"""Noticing a worker whose private memory keeps growing."""

import mmap
import sys
import time
from pathlib import Path
from typing import NamedTuple

_MEGABYTE = 1 << 20
# Growth of less than this is only an allocator settling down.
_NOTABLE_GROWTH = 32 * _MEGABYTE


class _Reading(NamedTuple):
    faulted_bytes: int
    private_bytes: int


class MemoryMeter:
    """Measures a worker's private memory.

    Reading a Python object writes to its reference count, so a fork copies each page it reads.
    """

    def __init__(self) -> None:
        self.due = time.perf_counter() if sys.platform == "linux" else float("inf")
        self._last: _Reading | None = None
        self._grown = 0
        self._rises = 0
        # Readings may still take this many seconds. A hundredth of the time that passes is added.
        self._credit = 0.03
        self._credited_at = self.due
        # The interval grows, so that short runs are watched and long ones pay little.
        self._interval = 0.01

    def growth(self) -> int:
        """Return the growth in bytes, or 0 if it is too little. Call this once `due` has passed."""
        import resource

        now = time.perf_counter()
        self._credit += (now - self._credited_at) / 100
        self._credited_at = now
        self.due = now + self._interval
        self._interval = min(self._interval * 1.1, 0.25)
        faulted = resource.getrusage(resource.RUSAGE_SELF).ru_minflt * mmap.PAGESIZE
        last = self._last
        if self._credit < 0:
            return 0
        if last is not None and faulted - last.faulted_bytes < 16 * _MEGABYTE:
            return 0
        # A reading is charged in CPU time, or waits on a busy machine would use up the credit.
        began = time.thread_time()
        private = _private_bytes()
        self._credit -= time.thread_time() - began
        self._last = _Reading(faulted, private)
        if last is None:
            return 0
        # Pages also turn private when the training process writes to its side of them, as to the
        # model's weights. That happens once, and takes no fault here.
        rise = min(private - last.private_bytes, faulted - last.faulted_bytes)
        self._grown += rise
        if rise > 4 * _MEGABYTE:
            self._rises += 1
        if self._rises > 1 and self._grown >= _NOTABLE_GROWTH:
            return self._grown
        return 0


def _private_bytes() -> int:
    try:
        rollup = Path("/proc/self/smaps_rollup").read_text()
    except OSError:
        return 0
    rows = [line.split() for line in rollup.splitlines()]
    sizes = {row[0]: int(row[1]) << 10 for row in rows if row[-1] == "kB"}
    # A block of the pool counts as private until the training process has read it.
    return sizes.get("Private_Dirty:", 0) - sizes.get("Pss_Shmem:", 0)
