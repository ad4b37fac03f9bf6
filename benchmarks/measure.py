"""Checking one contender's batches, and timing one round of it."""

import contextlib
import dataclasses
import gc
import itertools
import random
import time
from collections.abc import Callable, Generator
from multiprocessing.shared_memory import SharedMemory
from typing import Any, NamedTuple

import psutil
import torch

from benchmarks.contenders import Contender
from benchmarks.workloads import Workload, tensors
from shim.memory import limits


class Round(NamedTuple):
    samples_per_second: float
    gigabytes_per_second: float
    cpu_seconds_per_million: float
    peak_megabytes: float
    first_batch_seconds: float


def _forever(
    contender: Contender, workload: Workload, device: torch.device, shuffle: bool
) -> Generator[list[torch.Tensor], None, None]:
    loader = contender.loader(workload, device, shuffle)
    transform = None if contender.library == "shim" else workload.transform
    try:
        while True:
            for batch in loader:
                whole = batch if transform is None else transform([batch[0], batch[1].to(device)])
                yield [part.to(device, non_blocking=True) for part in tensors(whole)]
    finally:
        # Each SPDL loader leaves a copy of the dataset in /dev/shm, which would fill the memory.
        for held in getattr(loader, "__dict__", {}).values():
            if isinstance(held, SharedMemory):
                held.unlink()


def check(contender: Contender, workload: Workload, device: torch.device) -> None:
    """Raise unless the first batches equal torch's. Ours must match in shuffle and draws too."""
    is_ours = contender.library == "shim"

    def first_batches(who: Contender) -> list[torch.Tensor]:
        torch.manual_seed(0)
        random.seed(0)  # timm draws from it.
        with contextlib.closing(_forever(who, workload, device, is_ours)) as batches:
            return [part for batch in itertools.islice(batches, 3) for part in batch]

    if contender.library in ("torch", "limit"):
        return
    oracle = Contender("torch", contender.workers if is_ours else 0)
    may_differ = contender.library == "dali" or (workload.is_random and not is_ours)
    if is_ours and "seed" in workload.options:  # A seed changes the draws, whatever the path.
        oracle = dataclasses.replace(contender, is_general=True)
    for expected, got in zip(first_batches(oracle), first_batches(contender), strict=True):
        same_kind = (expected.shape, expected.dtype) == (got.shape, got.dtype)
        if not same_kind or not (may_differ or expected.equal(got)):
            raise AssertionError(f"{contender} gives other batches than torch.")


def _over_tree(read: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += read(process)
    return total


def cpu_seconds() -> float:
    """Of the whole process tree, children that have ended included."""
    return _over_tree(lambda process: sum(process.cpu_times()[:4]))


def megabytes() -> float:
    """Proportional memory of the whole process tree."""

    def read(process: psutil.Process) -> float:
        memory = process.memory_full_info()
        return float(getattr(memory, "pss", memory.uss)) / 1e6

    return _over_tree(read)


def time_round(
    contender: Contender, workload: Workload, device: torch.device, seconds: float
) -> Round:
    def run(batches: Any, least_batches: int, least_seconds: float) -> tuple[int, int, float]:
        count = rows = size = 0
        started = time.perf_counter()
        while count < least_batches or time.perf_counter() - started < least_seconds:
            batch = next(batches)
            workload.consume(batch)
            count += 1
            rows += len(batch[0])
            size += sum([part.nbytes for part in batch])
        if device.type == "cuda":
            torch.cuda.synchronize()
        return rows, size, time.perf_counter() - started

    gc.collect()
    started = time.perf_counter()
    with contextlib.closing(_forever(contender, workload, device, True)) as batches:
        next(batches)
        first = time.perf_counter() - started
        # Reading memory use is slow enough to let the queues fill, so it stays off the clock.
        queued = 2 * (limits.cpus() if contender.auto else contender.workers) + 2
        warm_up = workload.warm_up_rows if contender.library == "shim" else 0
        run(batches, max(queued, warm_up // workload.batch_size), 0)
        peak = megabytes()
        cpu = -cpu_seconds()
        drained_rows, _, _ = run(batches, 2 * queued, seconds / 4)
        rows, size, elapsed = run(batches, 2 * queued, seconds)
        cpu += cpu_seconds()
        peak = max(peak, megabytes())
    cpu_per_million = 1e6 * cpu / (drained_rows + rows)
    return Round(rows / elapsed, size / elapsed / 1e9, cpu_per_million, peak, first)
