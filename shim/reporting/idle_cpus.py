"""Measuring how many of this process's CPUs have nothing to do. It needs Linux."""

import os
from time import perf_counter
from typing import NamedTuple

# The system counts idle time in hundredths of a second, so a shorter span would say little.
_LEAST_SECONDS = 0.1


class _Reading(NamedTuple):
    at: float
    idle_seconds: float


class IdleMeter:
    """Averages over the time since its first reading."""

    def __init__(self) -> None:
        self._first: _Reading | None = None

    def read(self) -> float | None:
        """Return the number of idle CPUs, or None if that is not known yet."""
        try:
            now = _Reading(perf_counter(), _idle_seconds())
        except (OSError, AttributeError):
            return None
        first = self._first = self._first or now
        if now.at - first.at < _LEAST_SECONDS:
            return None
        return (now.idle_seconds - first.idle_seconds) / (now.at - first.at)


def _idle_seconds() -> float:
    names = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    ticks = 0
    with open("/proc/stat") as file:
        for line in file:
            name, *counts = line.split()
            if not name.startswith("cpu"):
                break
            if name in names:
                ticks += int(counts[3]) + int(counts[4])  # The second is time waiting for a disk.
    return ticks / os.sysconf("SC_CLK_TCK")
