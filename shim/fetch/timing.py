"""Finding slow samples, at next to no cost for each batch."""

import heapq
import numbers
import operator
import reprlib
from typing import Any

from shim.stats import SLOWEST

# Timing one sample takes up to 0.5 us, so once in this long is 0.5% of the time at most.
_SAMPLE_PERIOD = 100e-6
# Unused time is saved up to this much, which covers the first 10,000 samples of an epoch.
_SAVINGS = 1.0


class SampleMeter:
    """One producer's slowest samples."""

    def __init__(self) -> None:
        self.due = float("-inf")  # A batch that starts after this is timed sample by sample.
        self._worst = [0.0] * SLOWEST  # A heap.
        self._least = float("inf")

    def slow_ones(self, indices: Any, marks: list[float]) -> list[Any] | None:
        """`marks` has each sample's start, then the end."""
        seconds = marks[-1] - marks[0]
        self.due = max(self.due, marks[0] - _SAVINGS) + len(indices) * _SAMPLE_PERIOD
        if seconds < self._least:
            self._least = seconds
        # A batch that took about as long as usual holds no new record.
        if seconds - self._least < self._worst[0] / 2:
            return None
        found = []
        for taken, index in zip(map(operator.sub, marks[1:], marks), indices, strict=False):
            if taken > self._worst[0]:
                heapq.heapreplace(self._worst, taken)
                found.append((taken, index))
        return [(taken, _plain(index)) for taken, index in found if taken >= self._worst[0]]


def _plain(index: Any) -> int | str:
    if isinstance(index, numbers.Integral):
        return int(index)
    return index if type(index) is str else reprlib.repr(index)
