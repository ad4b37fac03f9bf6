"""Noticing a worker whose private memory keeps growing."""

import mmap
import sys
import time
from pathlib import Path

_MEGABYTE = 1 << 20
# Less than this is an allocator settling down.
_NOTABLE_GROWTH = 32 * _MEGABYTE


class MemoryMeter:
    """A worker's private memory. Reading a Python object writes to its page, and so copies it."""

    def __init__(self) -> None:
        self.due = time.perf_counter() if sys.platform == "linux" else float("inf")
        self._last: tuple[int, int] | None = None
        self._grown = self._rises = 0
        # Seconds that readings may still take. A hundredth of the time that passes is added.
        self._credit, self._credited_at = 0.03, self.due
        self._interval = 0.01  # It grows, so that short runs are watched and long ones pay little.

    def growth(self) -> int:
        """Return how much it has grown, or 0 if that is too little. Call this once it is `due`."""
        import resource

        now = time.perf_counter()
        self._credit += (now - self._credited_at) / 100
        self._credited_at, self.due = now, now + self._interval
        self._interval = min(self._interval * 1.1, 0.25)
        faulted = resource.getrusage(resource.RUSAGE_SELF).ru_minflt * mmap.PAGESIZE
        last = self._last
        if self._credit < 0 or (last is not None and faulted - last[0] < 16 * _MEGABYTE):
            return 0
        # In CPU time, or a busy machine would use up the credit by making it wait.
        began, private = time.thread_time(), _private_bytes()
        self._credit -= time.thread_time() - began
        self._last = faulted, private
        if last is None:
            return 0
        # Pages also turn private when the training process writes to its side of them, as to the
        # model's weights. That happens once, and takes no fault here.
        rise = min(private - last[1], faulted - last[0])
        self._grown += rise
        self._rises += rise > 4 * _MEGABYTE
        return self._grown if self._rises > 1 and self._grown >= _NOTABLE_GROWTH else 0


def _private_bytes() -> int:
    try:
        rows = [line.split() for line in Path("/proc/self/smaps_rollup").read_text().splitlines()]
    except OSError:
        return 0
    sizes = {row[0]: int(row[1]) << 10 for row in rows if row[-1] == "kB"}
    # A block of the pool counts as private until the training process has read it.
    return sizes.get("Private_Dirty:", 0) - sizes.get("Pss_Shmem:", 0)
