"""Running one dataset under torch's loader and ours, for equal batches and the ratio of CPU time.

Each contender gets its own build of the dataset and no workers, and they take turns by the epoch.
"""

import dataclasses
import hashlib
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

import shim

# A builder makes its data in a folder, and returns a dataset, a batch size and a collate_fn.
Builder = Callable[[str], tuple[Any, int, Any]]
_LEAST_EPOCHS = 4
_MOST_EPOCHS = 64


class Epoch(NamedTuple):
    """The CPU time that a loader took for one epoch, and what it gave."""

    seconds: float
    batches: list[object]
    next_draws: tuple[float, float, float]


@dataclasses.dataclass
class Result:
    """One dataset's figures. Each ratio is torch's CPU time over ours."""

    equal: bool
    torch_ms: float  # This is torch's time for a batch.
    default: float  # This is the median over all epochs but the first, with no options.
    path: str
    cold: float | None = None  # This is the first epoch with `cache=True`.
    warm: float | None = None  # This is the median over the later ones.


def describe(value: Any) -> object:
    """Return plain data that is equal for two batches only if they are the same in every way."""
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        plain = value.as_subclass(torch.Tensor)
        sizes_and_strides = zip(plain.shape, plain.stride(), strict=True)
        strides = [stride for size, stride in sizes_and_strides if size > 1]
        return kind, strides, describe(plain.numpy())
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, hashlib.sha1(value.tobytes()).hexdigest()
    if hasattr(value, "items"):
        return kind, [(key, describe(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return kind, [describe(item) for item in value]
    if dataclasses.is_dataclass(value):
        return describe(vars(value))
    return repr(value)


def run_epoch(loader: Iterable[Any], number: int, most_batches: int | None = None) -> Epoch:
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)
    seconds = 0.0
    batches = []
    started = time.process_time()
    for batch in itertools.islice(loader, most_batches):
        seconds += time.process_time() - started
        batches.append(describe(batch))
        started = time.process_time()
    seconds += time.process_time() - started
    return Epoch(seconds, batches, (random.random(), np.random.rand(), torch.rand(1).item()))


def loader_of(builder: Builder, folder: str, **arguments: Any) -> DataLoader[Any]:
    dataset, size, collate = builder(folder)
    shuffle = not isinstance(dataset, IterableDataset)
    return DataLoader(dataset, size, shuffle=shuffle, collate_fn=collate, **arguments)


def _rounds(loaders: list[DataLoader[Any]], seconds: float) -> Iterator[list[Epoch]]:
    """Yield an epoch of each loader, until the first of them has taken this many seconds."""
    for number in range(_MOST_EPOCHS):
        if number >= _LEAST_EPOCHS and seconds <= 0:
            return
        epochs = [run_epoch(loader, number) for loader in loaders]
        seconds -= epochs[0].seconds
        yield epochs


def _later_ratio(theirs: list[float], ours: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(theirs[1:], ours[1:], strict=True))


def measure(builder: Builder, folder: str, seconds: float, with_cache: bool) -> Result:
    next(iter(loader_of(builder, folder)))  # Libraries import and compile on first use.
    ours: Any = shim.adopt(loader_of(builder, folder), backend="cpu")
    loaders = [loader_of(builder, folder), ours]
    if with_cache:
        loaders.append(shim.adopt(loader_of(builder, folder), backend="cpu", cache=True))
    is_equal = True
    times: list[list[float]] = [[] for _ in loaders]
    for epochs in _rounds(loaders, seconds):
        expected = epochs[0]
        for epoch, taken in zip(epochs, times, strict=True):
            taken.append(epoch.seconds)
            is_equal &= epoch[1:] == expected[1:]
    torch_ms = 1000 * statistics.median(times[0]) / len(expected.batches)
    result = Result(is_equal, torch_ms, _later_ratio(times[0], times[1]), ours.stats.path)
    if with_cache:
        result.cold = times[0][0] / times[2][0]
        result.warm = _later_ratio(times[0], times[2])
    return result
