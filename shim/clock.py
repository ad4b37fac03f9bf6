"""Measuring how much of a batch's time is spent waiting, as for storage, and not computing."""

import operator
import os
import time
from typing import NamedTuple

# Timing a batch takes up to 150 us, so one timed batch stands for all those that follow it within
# this interval.
_INTERVAL_SECONDS = 0.025
# A batch that is this quick cannot have waited for much, so it stands for a longer interval.
_QUICK_BATCH_SECONDS = 0.002
_INTERVAL_AFTER_QUICK_BATCH_SECONDS = 0.1


class _Reading(NamedTuple):
    """The values of several clocks at one moment, in seconds."""

    wall: float
    thread_cpu: float
    # The CPU time of all this process's threads, and of the programs that the dataset has run.
    total_cpu: float
    # The time for which this thread was ready to run, but no CPU was free.
    queued: float


def _read_clocks() -> _Reading:
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            queued = int(file.read().split()[1]) / 1e9
    except OSError:
        queued = 0.0
    children = sum(os.times()[2:4])  # These are the user and system times of child processes.
    return _Reading(time.perf_counter(), time.thread_time(), time.process_time() + children, queued)


def seconds_asleep() -> float:
    """Return a clock that advances while this thread waits for anything other than a CPU.

    Only the difference between two calls has a meaning.
    """
    now = _read_clocks()
    return now.wall - now.thread_cpu - now.queued


# Three shares of a batch's wall time: the time that it was idle, the time that it was queued for a
# CPU, and the CPU time of other threads. Each result carries these, and a plain tuple is the
# quickest to pickle.
Shares = tuple[float, float, float]
NO_SHARES = (0.0, 0.0, 0.0)


class Clock:
    """Times a batch now and then, to find how its wall time was spent."""

    shares: Shares = NO_SHARES  # The shares of the latest batch that was timed.
    due = 0.0  # A batch that starts after this time should be timed.

    def start(self) -> None:
        self._start = _read_clocks()

    def stop(self) -> None:
        wall, thread_cpu, total_cpu, queued = map(operator.sub, _read_clocks(), self._start)
        idle_share = max(1 - (total_cpu + queued) / wall, 0.0)
        queued_share = min(queued / wall, 1.0)
        other_threads_share = max(total_cpu - thread_cpu, 0.0) / wall
        self.shares = (idle_share, queued_share, other_threads_share)
        if wall > _QUICK_BATCH_SECONDS:
            self.due = self._start.wall + _INTERVAL_SECONDS
        else:
            self.due = self._start.wall + _INTERVAL_AFTER_QUICK_BATCH_SECONDS
