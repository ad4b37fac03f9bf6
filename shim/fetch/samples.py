"""Loading the samples of a map-style batch, and finding the slow ones."""

import heapq
import numbers
import operator
import reprlib
from array import array
from collections.abc import Iterable
from time import perf_counter
from typing import Any

from torch.utils.data import Subset

from shim.fetch import phases
from shim.stats import SLOWEST

# Timing one sample takes up to 0.5 us, so once in this long is 0.5% of the time at most.
_SAMPLE_PERIOD = 100e-6
# Unused time is saved up to this much, which covers the first 10,000 samples of an epoch.
_SAVINGS = 1.0


class SampleReader:
    """The one place where samples are read.

    Whatever changes how, such as a cache, wraps `read` and never the dataset: a seed depends on the
    path from the dataset to each generator.
    """

    def __init__(self, dataset: Any, batched: bool, phase: phases.Cell) -> None:
        self._dataset, self._batched, self._phase = dataset, batched, phase
        self.slow: list[tuple[float, Any]] = []  # Seconds and index, until somebody takes them.
        self._due = float("-inf")  # A batch that starts after this is timed sample by sample.
        self._worst = [0.0] * SLOWEST  # A heap.
        self._least = float("inf")

    def read(self, indices: Any) -> Any:
        dataset, phase, starts = self._dataset, self._phase, [perf_counter()]
        phase[0] = phases.READING
        # A Subset of a plain dataset only loops, and our own loop knows which sample it is at.
        inner = dataset
        while type(inner) is Subset:
            inner = inner.dataset
        if not self._batched:
            samples, indices = dataset[indices], [indices]
            starts.append(perf_counter())
        elif getattr(inner, "__getitems__", None):
            return dataset.__getitems__(indices.tolist() if type(indices) is array else indices)
        elif starts[0] < self._due:
            return [dataset[index] for phase[0], index in enumerate(indices)]
        else:
            samples = []
            for phase[0], index in enumerate(indices):
                samples.append(dataset[index])
                starts.append(perf_counter())
        seconds = starts[-1] - starts[0]
        self._due = max(self._due, starts[0] - _SAVINGS) + len(indices) * _SAMPLE_PERIOD
        self._least = min(self._least, seconds)
        if seconds - self._least >= self._worst[0] / 2:  # Or else it holds no new record.
            self._note_records(indices, starts)
        return samples

    def _note_records(self, indices: Iterable[object], starts: list[float]) -> None:
        found = []
        for taken, index in zip(map(operator.sub, starts[1:], starts), indices, strict=False):
            if taken > self._worst[0]:
                heapq.heapreplace(self._worst, taken)
                found.append((taken, index))
        self.slow += [(taken, _plain(index)) for taken, index in found if taken >= self._worst[0]]


def _plain(index: object) -> int | str:
    if isinstance(index, numbers.Integral):
        return int(index)
    return index if type(index) is str else reprlib.repr(index)
