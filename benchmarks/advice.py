"""For each piece of the report's advice, a job that gets it, and how much it gains by taking it."""

import functools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import shim
from shim.reporting.advice import for_loader


class Rows(Dataset[Any]):
    def __init__(self, length: int, row: Callable[[int], object]) -> None:
        self._length, self._row = length, row

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        self._row(index)
        return torch.full((256,), index)


class Job(NamedTuple):
    option: str  # The one that it is to be advised.
    rows: int
    row: Callable[[int], object]
    loader: dict[str, Any]
    epochs: int = 1
    options: dict[str, Any] | None = None


_TEXT = json.dumps([{"id": row, "text": "a few words"} for row in range(4000)])
_MATRIX = np.ones((192, 192))


def _parse(index: int) -> object:
    return json.loads(_TEXT)


def _wait(index: int) -> None:
    time.sleep(0.02)


def _multiply(index: int) -> object:
    return [_MATRIX @ _MATRIX for _ in range(4)]


def _now_and_then_wait(index: int) -> None:
    time.sleep(0.3 * (index % 84 == 0))


_TWO = {"num_workers": 2}
JOBS = {
    "cheap batches": Job("num_workers", 40_000, int, {"batch_size": 4, **_TWO}),
    "CPUs to spare": Job("num_workers", 3000, _parse, {"batch_size": 16}),
    "short epochs": Job("persistent_workers", 8, _parse, {"batch_size": 4, **_TWO}, epochs=20),
    "thread pools": Job("seed", 800, _multiply, {"batch_size": 8, **_TWO}),
    "slow samples": Job("seed", 840, _now_and_then_wait, {"batch_size": 4, "num_workers": 4}),
    "waiting": Job("threads", 160, _wait, {"batch_size": 16}),
    "waiting, unbatched": Job("num_workers", 200, _wait, {"batch_size": None}),
    "repeated epochs": Job("cache", 400, _parse, {"batch_size": 16}, epochs=5),
    "a full cache": Job("cache", 400, _parse, {"batch_size": 16}, 5, {"cache": 100_000}),
}


def _run(job: Job, tiny: bool, device: torch.device, advised: dict[str, Any]) -> tuple[float, Any]:
    loader: Any = DataLoader(Rows(4 if tiny else job.rows, job.row), **job.loader)
    shim.adopt(loader, device=device, **(job.options or {}) | advised)
    started = time.perf_counter()
    for _ in range(1 if tiny else job.epochs):
        for _ in loader:
            pass
    return time.perf_counter() - started, loader.stats


def study(tiny: bool, device: torch.device, rounds: int, seconds: float) -> dict[str, float]:
    figures = {}
    for name, job in JOBS.items():
        run, gains = functools.partial(_run, job, tiny, device), []
        for _ in range(rounds):
            before, stats = run({})
            text, advised = for_loader(stats)
            if not tiny and job.option not in advised:
                print(f"{name} was to be advised {job.option}, but the report says: {text}")
            gains.append(before / run(advised)[0])
        given = ", ".join(f"{option}={value}" for option, value in advised.items()) or "nothing"
        figures[f"{name}, {given}: times as fast"] = statistics.median(gains)
    return figures
