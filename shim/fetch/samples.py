"""Loading the samples of a map-style batch, and finding the slow ones."""

import contextlib
import gc
import heapq
import numbers
import operator
import reprlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import Subset

from shim.fetch import phases
from shim.patches.torch_threads import call_on_one_thread
from shim.stats import SLOWEST
from shim.threads import Threads

# Timing one sample takes up to 0.5 us. Timing one in this many seconds costs 0.5% at most.
_SAMPLE_PERIOD = 100e-6
# Up to this many seconds of unused periods are saved, which covers an epoch's first 10,000 samples.
_MAX_SAVED_SECONDS = 1.0


def has_getitems(dataset: object) -> bool:
    """A Subset of a plain dataset only loops, and our own loop knows which sample it is at."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


class SampleReader:
    """The one place where samples are read.

    Whatever changes how they are read, such as a cache, wraps this reader and never the dataset,
    because a seed depends on the path from the dataset to each generator.
    """

    def __init__(self, dataset: Any, batched: bool, phase: phases.Cell, threads: int = 1) -> None:
        self.dataset = dataset
        self.is_batched = batched
        self._phase = phase
        self.threads = Threads(threads) if threads > 1 else None
        # This has the seconds and the index of each slow sample, until the fetcher takes them.
        self.slow: list[tuple[float, int | str]] = []
        self._due = float("-inf")  # A batch that starts after this is timed sample by sample.
        self._slowest_seconds = [0.0] * SLOWEST  # This is a heap of the slowest samples' times.
        self._fastest_batch_seconds = float("inf")
        self.reads_in_bulk = batched and has_getitems(dataset)

    def time_sparingly(self) -> None:
        """Begin with no time saved up, because an earlier epoch has timed its first samples."""
        self._due = perf_counter()

    def read(self, indices: Any) -> Any:
        """Return the samples at a task's indices, or its one sample if it is not batched."""
        dataset = self.dataset
        phase = self._phase
        starts = [perf_counter()]
        phase[0] = phases.READING
        if self.reads_in_bulk:
            if type(indices) is array:
                indices = indices.tolist()
            return dataset.__getitems__(indices)
        if self.threads is not None and self.is_batched:
            rows = list(indices)
            return self._read_in_threads(self.threads, rows, range(len(rows)), self.get)
        if self.is_batched and starts[0] < self._due:
            # This is the hottest loop, so its own target stores each sample's place as the phase.
            return [dataset[index] for phase[0], index in enumerate(indices)]
        collections = _full_collections()
        if self.is_batched:
            samples = []
            for place, index in enumerate(indices):
                phase[0] = place
                samples.append(dataset[index])
                starts.append(perf_counter())
        else:
            samples = dataset[indices]
            indices = [indices]
            starts.append(perf_counter())
        seconds = starts[-1] - starts[0]
        self._due = max(self._due, starts[0] - _MAX_SAVED_SECONDS) + len(indices) * _SAMPLE_PERIOD
        self._fastest_batch_seconds = min(self._fastest_batch_seconds, seconds)
        # A batch that took hardly longer than the fastest cannot hold one of the slowest samples.
        if seconds - self._fastest_batch_seconds >= self._slowest_seconds[0] / 2:
            durations = map(operator.sub, starts[1:], starts)
            self._record_slow_samples(indices, durations, collections)
        return samples

    def get(self, index: object) -> Any:
        return self.dataset[index]

    def read_some(self, rows: list[Any], places: list[int], get: Callable[[Any], Any]) -> list[Any]:
        """Return what `get` gives for the indices at these `places` of a task's `rows`."""
        chosen = [rows[place] for place in places]
        if self.threads is not None and self.is_batched:
            return self._read_in_threads(self.threads, chosen, places, get)
        samples = []
        seconds = []
        collections = _full_collections()
        for place, index in zip(places, chosen, strict=True):
            self._phase[0] = place if self.is_batched else phases.READING
            started = perf_counter()
            samples.append(get(index))
            seconds.append(perf_counter() - started)
        self._record_slow_samples(chosen, seconds, collections)
        return samples

    def _read_in_threads(
        self, threads: Threads, rows: list[Any], places: Sequence[int], get: Callable[[Any], Any]
    ) -> list[Any]:
        """Read samples at once. The first error in batch order is raised, as without threads."""
        # torch keeps these settings for each thread, so they are copied to the threads that read.
        has_grad = torch.is_grad_enabled()
        is_inference = torch.is_inference_mode_enabled()
        is_serial = torch.get_num_threads() == 1
        autocast_dtype = torch.get_autocast_dtype("cpu")
        has_autocast = torch.is_autocast_enabled("cpu")

        collections = _full_collections()

        def load(index: object) -> tuple[Any, float]:
            began = perf_counter()
            with (
                torch.inference_mode(is_inference),
                torch.set_grad_enabled(has_grad),
                torch.autocast("cpu", autocast_dtype) if has_autocast else contextlib.nullcontext(),
            ):
                sample = call_on_one_thread(get, index) if is_serial else get(index)
            return sample, perf_counter() - began

        started = threads.start(load, rows)
        try:
            # The loop's own target stores the place of the awaited sample as the phase.
            done = [future.result() for self._phase[0], future in zip(places, started, strict=True)]
        except BaseException as error:
            threads.abandon(started, error)
            started.clear()  # The futures hold the error, whose traceback holds this frame.
            raise
        self._record_slow_samples(rows, [seconds for _, seconds in done], collections)
        return [sample for sample, _ in done]

    def _record_slow_samples(
        self, indices: Iterable[object], seconds: Iterable[float], collections: int
    ) -> None:
        """Add the samples that are among the slowest so far to `slow`.

        `collections` is what `_full_collections` returned before the samples were read.
        """
        if collections != _full_collections():
            return  # The garbage collector has run, which makes some sample look slow.
        slowest = self._slowest_seconds
        found = []
        for taken, index in zip(seconds, indices, strict=False):
            if taken > slowest[0]:
                heapq.heapreplace(slowest, taken)
                found.append((taken, index))
        self.slow += [(taken, _plain(index)) for taken, index in found if taken >= slowest[0]]


def _full_collections() -> int:
    """Return how many full garbage collections there have been.

    Timing them would take a callback, and Python swallows a Ctrl-C that comes during one.
    """
    count: int = gc.get_stats()[-1]["collections"]
    return count


def _plain(index: object) -> int | str:
    if isinstance(index, numbers.Integral):
        return int(index)
    return index if type(index) is str else reprlib.repr(index)
