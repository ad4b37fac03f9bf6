"""Finding out, once in a loader's life, where the time of its batches goes. The report needs that.

When enough loading has been done to hide the cost, a few batches run as written under cProfile.
A few more run as usual, with a clock on the calls that a cache would remember.
"""

import cProfile
import dataclasses
import sys
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

from shim.calls.remembered.timing import ReaderTimer
from shim.fetch.hot_spots import hot_spots
from shim.fetch.result import Diagnostics

T = TypeVar("T")
# A profiled batch may take twice as long, so this much loading must have come before it.
_AFTER_BATCHES = 8
_AFTER_SECONDS = 0.5
# Each of the two measurements takes whole batches, until they have lasted this long.
_MEASURED_SECONDS = 0.02


@dataclasses.dataclass
class Survey:
    """One fetcher's survey. Its two fields count the loading so far, in any epoch or process."""

    batches: int
    seconds: float

    def __post_init__(self) -> None:
        self.is_done = False
        self.is_profiling = False
        self._profile = cProfile.Profile()
        self._timer = ReaderTimer()
        self._profiled_seconds = 0.0
        self._timed_seconds = 0.0

    def call(self, usual: Callable[[], T], as_written: Callable[[], T], found: Diagnostics) -> T:
        """Make a batch in one of two ways that give the same, and add any result to `found`."""
        started = perf_counter()
        if self.batches < _AFTER_BATCHES or self.seconds < _AFTER_SECONDS:
            result = usual()
            self.batches += 1
            self.seconds += perf_counter() - started
        elif self._timed_seconds < _MEASURED_SECONDS:
            result = self._timer.call(usual)
            self._timed_seconds += perf_counter() - started
            found["reading_share"] = self._timer.share
        else:
            result = self._profiled(as_written)
            self._profiled_seconds += perf_counter() - started
            if self._profiled_seconds >= _MEASURED_SECONDS:
                self.is_done = True
                found["hot_spots"] = hot_spots(self._profile)
        return result

    def _profiled(self, work: Callable[[], T]) -> T:
        """A profiler of the user's is left in place, and then there are no hot spots."""
        if sys.getprofile() is not None or _has_a_monitoring_profiler():
            return work()
        try:
            self.is_profiling = True
            self._profile.enable()
            return work()
        finally:
            self._profile.disable()
            self.is_profiling = False


def _has_a_monitoring_profiler() -> bool:
    """From Python 3.12 on, cProfile registers there."""
    monitoring = getattr(sys, "monitoring", None)
    return monitoring is not None and monitoring.get_tool(monitoring.PROFILER_ID) is not None
