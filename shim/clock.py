"""Telling the time that a batch spends waiting, as for storage, from its computing."""

import operator
import os
import time
from typing import NamedTuple

# Timing a batch takes about 50 us. So one stands for those that follow it: for this long, or for
# longer if it was too quick to have waited for much.
_PERIOD, _QUICK_SECONDS, _PERIOD_IF_QUICK = 0.01, 0.002, 0.1


class _Reading(NamedTuple):
    wall: float
    own: float  # This thread's CPU time.
    all: float  # With that of the other threads, and of programs that the dataset has run.
    queued: float  # Ready to run, with no CPU free.


def _read() -> _Reading:
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            queued = int(file.read().split()[1]) / 1e9
    except OSError:
        queued = 0.0
    children = sum(os.times()[2:4])
    return _Reading(time.perf_counter(), time.thread_time(), time.process_time() + children, queued)


def seconds_asleep() -> float:
    """The difference between two calls is how long this thread has waited, other than for a CPU."""
    now = _read()
    return now.wall - now.own - now.queued


# The shares of a batch's time that it spent idle and queued for a CPU, and other threads' CPU time
# as a share of it too. Each result carries one, and a plain tuple is quickest to pickle.
Shares = tuple[float, float, float]
NO_SHARES = 0.0, 0.0, 0.0


class Clock:
    shares: Shares = NO_SHARES  # Those of the latest batch that was timed.
    due = 0.0  # A batch that starts after this is to be timed.

    def start(self) -> None:
        self._start = _read()

    def stop(self) -> None:
        wall, own, every, queued = map(operator.sub, _read(), self._start)
        idle = max(1 - (every + queued) / wall, 0.0)
        self.shares = idle, min(queued / wall, 1.0), max(every - own, 0.0) / wall
        self.due = self._start.wall + (_PERIOD if wall > _QUICK_SECONDS else _PERIOD_IF_QUICK)
