"""Kill random workers at random moments, and compare every batch with an undisturbed run.

The long form: python -m tests.chaos 1000
"""

import contextlib
import itertools
import multiprocessing.process
import os
import random
import signal
import sys
import threading
import warnings
from typing import NamedTuple

import psutil
import torch

from tests.support import Calls, Stream, draws, make


class Result(NamedTuple):
    kills: int
    restarts: int
    epochs: int
    batches: int


def row(index):
    return index, torch.tensor(draws()), torch.rand(3000 + 500 * (index % 7))


def collate(rows):
    indices, noise, ragged = zip(*rows, strict=True)
    return torch.tensor(indices), torch.stack(noise), torch.cat(ragged)


def workers():
    """The workers that this process has started, itself or through its fork server."""
    # active_children() would reap them, in a race with the loader.
    return sorted(child.pid for child in list(multiprocessing.process._children))  # noqa: SLF001


class Killer(threading.Thread):
    def __init__(self, seed):
        super().__init__()
        self.rng, self.kills = random.Random(seed), 0
        self.spared = set(workers())
        self.armed, self.finished = threading.Event(), threading.Event()

    def run(self):
        while not self.finished.wait(self.rng.uniform(0.01, 0.25)):
            if self.armed.is_set() and (pids := workers()):
                with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                    pid = self.rng.choice(pids)
                    if pid not in self.spared and psutil.Process(pid).status() != "zombie":
                        os.kill(pid, signal.SIGKILL)
                        self.kills += 1


def run(kills, method, seed):
    def build(dataset, persistent):
        return make(
            dataset,
            4,
            isinstance(dataset, Calls) or None,
            num_workers=3,
            collate_fn=collate,
            persistent_workers=persistent,
            multiprocessing_context=method,
            options={"seed": seed, "max_restarts": 10**6},
        )

    kinds = list(itertools.product([Calls(600, row), Stream(300, row)], [True, False]))
    loaders, killer = [build(*kind) for kind in kinds], Killer(seed)
    killer.start()
    try:
        for epoch in itertools.count():
            if killer.kills >= kills:
                break
            loader, calm = loaders[epoch % 4], build(kinds[epoch % 4][0], False)
            for each in (loader, calm):
                each.set_epoch(epoch)
            expected = list(calm)
            killer.armed.set()
            # The first batches are kept to the end, and the rest give their blocks back.
            kept = []
            for got, wanted in zip(loader, expected, strict=True):
                assert all(map(torch.equal, got, wanted))
                kept += [(got, wanted)] * (len(kept) < 5)
            killer.armed.clear()
            assert all(all(map(torch.equal, *pair)) for pair in kept)
    finally:
        killer.finished.set()
        killer.join()
    totals = [
        sum(getattr(each.stats, name) for each in loaders) for name in ("restarts", "batches")
    ]
    return Result(killer.kills, totals[0], epoch, totals[1])


if __name__ == "__main__":
    from tests import chaos

    warnings.filterwarnings("ignore", "DataLoader worker|This DataLoader")
    multiprocessing.set_forkserver_preload(["tests.support"])
    for method in ("fork", "forkserver"):
        print(method, chaos.run(-(-int(sys.argv[1]) // 2), method, seed=1), flush=True)
