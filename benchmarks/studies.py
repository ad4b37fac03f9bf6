"""Measurements that are not a race: a larger dataset, a long run, an epoch's start, a seed."""

import copy
import functools
import gc
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

import shim
from benchmarks import advice, as_written, images, measure
from benchmarks.contenders import Contender
from benchmarks.workloads import Frames, Jpegs, Tokens, Workload, arrow, tabular, tensors, touch

Figures = dict[str, float]


def ten_times(tiny: bool, device: torch.device, rounds: int, seconds: float) -> Figures:
    """Each size is stored in full, but for `tokens`, whose epoch alone is longer."""
    figures = {}
    builders: dict[str, Callable[[int], Workload]] = {
        "tokens": lambda scale: Workload(Tokens(tiny, scale), 32),
        "tabular": lambda scale: tabular(tiny, scale),
        "arrow": lambda scale: arrow(tiny, scale),
    }
    builders |= {
        name: functools.partial(as_written.build, name, tiny, device) for name in as_written.NAMES
    }
    for (name, build), scale in itertools.product(builders.items(), (1, 10)):
        workload = build(scale)
        for library in ("shim",) if name in as_written.NAMES else ("torch", "shim"):
            results = [
                measure.time_round(Contender(library), workload, device, seconds)
                for _ in range(rounds)
            ]
            rate = statistics.median(result.samples_per_second for result in results)
            first = statistics.median(result.first_batch_seconds for result in results)
            figures[f"{name} x{scale}, {library}: us a batch"] = 1e6 * workload.batch_size / rate
            figures[f"{name} x{scale}, {library}: ms to the first"] = 1e3 * first
    return figures


def memory(tiny: bool, device: torch.device, rounds: int, seconds: float) -> Figures:
    """100 epochs of `frames`, in a pool that holds three batches, and of a cached `folder`."""
    frames, epochs = Subset(Frames(tiny), range(256 if tiny else 1024)), 2 if tiny else 100
    folder = Subset(images.build("folder", tiny, device).dataset, range(8 if tiny else 512))
    # A cached page counts only once a worker has read it, so the first epochs are left out.
    figures, span = {}, 1 if tiny else 10
    spans = range(span, 2 * span), range(epochs - span, epochs)
    for is_cached, persistent in itertools.product((False, True), (True, False)):
        gc.collect()
        before, seen, dataset = measure.megabytes(), {}, folder if is_cached else frames
        loader = DataLoader(dataset, 64, True, num_workers=2, persistent_workers=persistent)
        shim.adopt(loader, device=device, seed=0, max_buffer_bytes=128_000_000, cache=is_cached)
        for epoch in range(epochs):
            for number, batch in enumerate(loader):
                touch(batch)
                if number == len(loader) // 2 and any(epoch in each for each in spans):
                    seen[epoch] = measure.megabytes() - before
        kind = "cached, " * is_cached + ("persistent" if persistent else "fresh")
        for each in spans:
            label = f"{kind} workers: MB added, epochs {each.start + 1} to {each.stop}"
            figures[label] = statistics.median(seen[epoch] for epoch in each)
        del loader, batch
    return figures


def cache_dir(tiny: bool, device: torch.device, rounds: int, seconds: float) -> Figures:
    """`folder` from a cache in memory, and from a folder that another loader has filled."""
    original: Any = images.build("folder", tiny, device).dataset
    figures = {}
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            dataset = _with_linked_files(original, (4 if tiny else 128) * scale, Path(scratch))
            build = functools.partial(DataLoader, dataset, 32, True)
            folder = Path(scratch, "cache")
            loaders = {
                "torch": build(),
                "memory": shim.adopt(build(), device=device, cache=True),
                "cache_dir": shim.adopt(build(), device=device, cache_dir=folder),
            }
            for loader in loaders.values():
                _time_epoch(loader)
            for name, loader in loaders.items():
                if name == "cache_dir":
                    loader = shim.adopt(build(), device=device, cache_dir=folder)
                firsts, wholes = zip(*(_time_epoch(loader) for _ in range(rounds)), strict=True)
                a_sample = statistics.median(wholes) / len(dataset)
                figures[f"x{scale}, {name}: us a sample"] = 1e6 * a_sample
                figures[f"x{scale}, {name}: ms to the first"] = 1e3 * statistics.median(firsts)
    return figures


def _with_linked_files(dataset: Any, count: int, folder: Path) -> Any:
    """Return a copy of an `ImageFolder` with `count` files, which link to its first 128."""
    larger = copy.copy(dataset)
    larger.samples = []
    for number, (path, label) in zip(range(count), itertools.cycle(dataset.samples[:128])):
        link = folder / f"{number}.jpg"
        link.symlink_to(path)
        larger.samples.append((str(link), label))
    return larger


def _time_epoch(loader: Any) -> tuple[float, float]:
    """Return the seconds until the first batch, and until the last."""
    started = time.perf_counter()
    arrivals = [time.perf_counter() - started for _ in loader]
    return arrivals[0], arrivals[-1]


def epoch_start(tiny: bool, device: torch.device, rounds: int, seconds: float) -> Figures:
    """The wait for an epoch's first batch of `jpeg`, in a loop that two workers can feed."""
    size, figures = 2 if tiny else 64, {}
    dataset = Subset(Jpegs(tiny), range(8 * size))
    for library in ("torch", "shim"):
        loader = DataLoader(dataset, size, True, num_workers=2, persistent_workers=True)
        if library == "shim":
            shim.adopt(loader, device=device, seed=0)
        waits = []
        for _ in range(rounds + 1):
            started = time.perf_counter()
            for number, _ in enumerate(loader):
                if not number:
                    waits.append(time.perf_counter() - started)
                time.sleep(0 if tiny else 0.15)
        figures[f"{library}: ms to an epoch's first batch"] = 1e3 * statistics.median(waits[1:])
    return figures


class Lines(IterableDataset[Any]):
    """An endless JSONL file."""

    def __iter__(self) -> Iterator[Any]:
        lines = [
            json.dumps({"id": row, "score": row / 7, "text": "a few words"}) for row in range(1000)
        ]
        return map(json.loads, itertools.cycle(lines))


def light_work(tiny: bool, device: torch.device, rounds: int, seconds: float) -> Figures:
    """The general path without workers, where our own costs show most. Short turns cancel noise."""
    loaders: dict[str, Any] = {}
    for name, dataset, shuffle in (("tokens", Tokens(tiny), True), ("jsonl", Lines(), None)):
        build = functools.partial(DataLoader, dataset, 32, shuffle)
        options = shim.Options(device=device, fast_paths=False)
        loaders[f"{name}, torch"] = build()
        loaders[f"{name}, shim"] = shim.adopt(build(), options)
        loaders[f"{name}, shim with a seed"] = shim.adopt(build(), options, seed=0)
    batches = {name: iter(loader) for name, loader in loaders.items()}
    turn, times = 2 if tiny else 50, {name: list[float]() for name in loaders}
    for _, name in itertools.product(range(2 if tiny else 200), loaders):
        started = time.perf_counter()
        for batch in itertools.islice(batches[name], turn):
            touch([part.to(device) for part in tensors(batch)])
        times[name].append((time.perf_counter() - started) / turn)
    return {f"{name}: us a batch": 1e6 * statistics.median(each) for name, each in times.items()}


STUDIES = {
    "ten-times": ten_times,
    "memory": memory,
    "cache-dir": cache_dir,
    "epoch-start": epoch_start,
    "light-work": light_work,
    "advice": advice.study,
}
