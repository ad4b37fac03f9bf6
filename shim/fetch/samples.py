"""Loading the samples of a map-style batch, and finding the slow ones."""

import contextlib
import functools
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

# Timing one sample takes up to 0.5 us, so once in this long is 0.5% of the time at most.
_SAMPLE_PERIOD = 100e-6
# Unused time is saved up to this much, which covers the first 10,000 samples of an epoch.
_SAVINGS = 1.0


class SampleReader:
    """The one place where samples are read.

    Whatever changes how, such as a cache, wraps it and never the dataset: a seed depends on the
    path from the dataset to each generator.
    """

    def __init__(self, dataset: Any, batched: bool, phase: phases.Cell, threads: int = 1) -> None:
        self.dataset, self.is_batched, self._phase = dataset, batched, phase
        self.threads = Threads(threads) if threads > 1 else None
        self.slow: list[tuple[float, Any]] = []  # Seconds and index, until somebody takes them.
        self._due = float("-inf")  # A batch that starts after this is timed sample by sample.
        self._worst = [0.0] * SLOWEST  # A heap.
        self._least = float("inf")
        # A Subset of a plain dataset only loops, and our own loop knows which sample it is at.
        while type(dataset) is Subset:
            dataset = dataset.dataset
        self.reads_in_bulk = batched and bool(getattr(dataset, "__getitems__", None))

    def read(self, indices: Any) -> Any:
        dataset, phase, starts = self.dataset, self._phase, [perf_counter()]
        phase[0] = phases.READING
        if self.reads_in_bulk:
            return dataset.__getitems__(indices.tolist() if type(indices) is array else indices)
        if self.threads is not None and self.is_batched:
            return self._in_threads(self.threads, rows := list(indices), range(len(rows)))
        if self.is_batched and starts[0] < self._due:
            return [dataset[index] for phase[0], index in enumerate(indices)]
        collections = _full_collections()
        if self.is_batched:
            samples = []
            for phase[0], index in enumerate(indices):
                samples.append(dataset[index])
                starts.append(perf_counter())
        else:
            samples, indices = dataset[indices], [indices]
            starts.append(perf_counter())
        seconds = starts[-1] - starts[0]
        self._due = max(self._due, starts[0] - _SAVINGS) + len(indices) * _SAMPLE_PERIOD
        self._least = min(self._least, seconds)
        if seconds - self._least >= self._worst[0] / 2:  # Or else it holds no new record.
            self._note_records(indices, map(operator.sub, starts[1:], starts), collections)
        return samples

    def read_one(self, index: object) -> Any:
        return self.dataset.__getitems__([index])[0] if self.reads_in_bulk else self.dataset[index]

    def read_some(
        self, indices: Any, rows: list[Any], places: list[int], after_each: Callable[[], None]
    ) -> Any:
        """Those at these `places` of a task. `after_each` is called if they come one by one."""
        chosen = [rows[place] for place in places]
        if not self.is_batched:
            return [self.read(indices)]
        if self.reads_in_bulk:
            return self.read(indices if len(chosen) == len(rows) else chosen)
        if self.threads is not None:
            return self._in_threads(self.threads, chosen, places)
        samples, seconds, collections = [], [], _full_collections()
        for self._phase[0], index in zip(places, chosen, strict=True):
            started = perf_counter()
            samples.append(self.dataset[index])
            seconds.append(perf_counter() - started)
            after_each()
        self._note_records(chosen, seconds, collections)
        return samples

    def _in_threads(self, threads: Threads, rows: list[Any], places: Sequence[int]) -> list[Any]:
        """The first error in the batch's order is raised, as without threads."""
        has_grad, is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        is_serial, collections = torch.get_num_threads() == 1, _full_collections()

        autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        get = functools.partial(operator.getitem, self.dataset)

        def load(index: object) -> tuple[Any, float]:
            began = perf_counter()
            with (
                torch.inference_mode(is_inference),
                torch.set_grad_enabled(has_grad),
                torch.autocast("cpu", *autocast) if autocast[1] else contextlib.nullcontext(),
            ):
                sample = call_on_one_thread(get, index) if is_serial else get(index)
            return sample, perf_counter() - began

        started = threads.start(load, rows)
        try:
            done = [future.result() for self._phase[0], future in zip(places, started, strict=True)]
        except BaseException as error:
            threads.abandon(started, error)
            started.clear()  # They hold the error, whose traceback holds this frame.
            raise
        self._note_records(rows, [seconds for _, seconds in done], collections)
        return [sample for sample, _ in done]

    def _note_records(
        self, indices: Iterable[object], seconds: Iterable[float], collections: int
    ) -> None:
        if collections != _full_collections():
            return  # Some sample only looks slow.
        found = []
        for taken, index in zip(seconds, indices, strict=False):
            if taken > self._worst[0]:
                heapq.heapreplace(self._worst, taken)
                found.append((taken, index))
        self.slow += [(taken, _plain(index)) for taken, index in found if taken >= self._worst[0]]


def _full_collections() -> int:
    """Timing them would take a callback, and Python swallows a Ctrl-C that comes in one."""
    count: int = gc.get_stats()[-1]["collections"]
    return count


def _plain(index: object) -> int | str:
    if isinstance(index, numbers.Integral):
        return int(index)
    return index if type(index) is str else reprlib.repr(index)
