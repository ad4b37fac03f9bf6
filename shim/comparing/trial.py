"""What one fork does with the loader: describe its first batches, and then time it."""

import cProfile
import dataclasses
import itertools
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader

from shim.comparing import fingerprints
from shim.comparing.fingerprints import Fingerprint
from shim.fetch.hot_spots import hot_spots
from shim.loader.dataloader import is_ours, runtime_of, take_over
from shim.options import Options, OptionsWithRole, cache_size
from shim.patches import torch_data
from shim.sampling import generators
from shim.stats import HotSpot, Stats

# The check ends at the second epoch's end, or at this many batches.
_MOST_CHECKED_BATCHES = 200
_CHECKED_EPOCHS = 2


@dataclasses.dataclass
class Outcome:
    """What one trial has found."""

    batches: list[Fingerprint]
    batches_per_second: float = 0.0
    megabytes: float = 0.0  # This counts the process that made the fork, too.
    has_ended_an_epoch: bool = False
    stats: Stats | None = None  # Only our loader has these.


@dataclasses.dataclass
class Trial:
    """One way to run a loader. Its methods use the loader up, so each needs a fork of its own.

    Attributes:
        source: The user's loader.
        options: Our options, or None for torch's own loader.
        seconds: About how long the trial is to take.
        count: How many batches to describe. With None, the time decides.
    """

    source: DataLoader[Any]
    options: Options | None
    seconds: float
    count: int | None = None

    def check(self) -> Outcome:
        """Only describe the batches."""
        return Outcome(self._described(_Loop(self._loader())))

    def run(self) -> Outcome:
        loader = self._loader()
        is_cached = self.options is not None and cache_size(self.options)
        warm_loop = self._fill_the_cache(loader) if is_cached else None
        loop = _Loop(loader)
        started = perf_counter()
        outcome = Outcome(self._described(loop))
        # This rate stands only if the check has used up a stream that can be read just once.
        outcome.batches_per_second = len(outcome.batches) / (perf_counter() - started)
        before = megabytes(os.getppid())
        if warm_loop is not None:
            loop = warm_loop
        else:  # Workers ran ahead while the batches were being described.
            ahead = loader.num_workers * (loader.prefetch_factor or 0)
            _count_for(self.seconds / 4, itertools.islice(loop, ahead), 1)
        started = perf_counter()
        if count := _count_for(self.seconds / 2, loop, loader.num_workers or 1):
            outcome.batches_per_second = count / (perf_counter() - started)
        outcome.megabytes = max(before, megabytes(os.getppid()))
        outcome.has_ended_an_epoch = loop.epochs > 0 and not is_cached
        outcome.stats = runtime_of(loader).stats if is_ours(loader) else None
        return outcome

    def profile(self) -> list[HotSpot]:
        """Return the hot spots of torch's loader, with no workers."""
        loader = self._loader()
        torch_data.overwrite(loader, num_workers=0, timeout=0, persistent_workers=False)
        loop = _Loop(loader)
        next(loop, None)  # The first batch imports and opens things.
        with cProfile.Profile() as profile:
            _count_for(self.seconds, loop, 1)
        return hot_spots(profile)

    def _loader(self) -> DataLoader[Any]:
        loader = as_written(self.source)
        if self.options is not None:
            take_over(loader, OptionsWithRole(self.options)).run_alone()
        return loader

    def _described(self, loop: "_Loop") -> list[Fingerprint]:
        deadline = math.inf
        batches = []
        for batch in itertools.islice(loop.within(_CHECKED_EPOCHS), self.count):
            batches.append(fingerprints.of_batch(batch))
            # The time runs from the first batch, which has had to import and start things.
            deadline = min(deadline, perf_counter() + self.seconds / 3)
            has_enough = perf_counter() > deadline or len(batches) == _MOST_CHECKED_BATCHES
            if self.count is None and has_enough:
                break
        return batches

    def _fill_the_cache(self, loader: DataLoader[Any]) -> "_Loop":
        """Read an epoch, or as much as there is time for, and undo its draws.

        Return a loop over the batches that were read.
        """
        held = generators.GLOBALS | generators.reachable(_arguments_of(loader), "", in_code=True)
        restorers = list(map(generators.snapshot, filter(generators.is_on_cpu, held.values())))
        runtime = runtime_of(loader)

        def rewind() -> None:
            for restore in restorers:
                restore()
            runtime.tracker.start_at(0)

        first = _Loop(loader)
        count = _count_for(self.seconds, first.within(1), 1)
        has_whole_epoch = first.epochs > 0
        del first
        runtime.end_idle_workers()
        rewind()
        return _Loop(loader) if has_whole_epoch else _Loop(loader, count, rewind)


def _arguments_of(loader: DataLoader[Any]) -> list[object]:
    return [loader.dataset, loader.collate_fn, loader.generator, torch_data.index_sampler(loader)]


def as_written(source: DataLoader[Any]) -> DataLoader[Any]:
    """Return torch's own loader with the arguments that the user gave. It pins no memory."""
    loader = torch_data.plain_copy(source)
    changed = runtime_of(source).changed if is_ours(source) else {}
    arguments = {name: users_value for name, (users_value, _) in changed.items()}
    torch_data.overwrite(loader, **arguments, pin_memory=False)
    return loader


class _Loop:
    """Yields a loader's batches, epoch after epoch, until an epoch is empty.

    With a `limit`, it calls `rewind` and starts again after that many batches.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        limit: int | None = None,
        rewind: Callable[[], None] | None = None,
    ) -> None:
        self._loader = loader
        self._limit = limit
        self._rewind = rewind
        self._batches: Iterator[Any] | None = None
        self.epochs = 0  # This many have ended.

    def __iter__(self) -> "_Loop":
        return self

    def __next__(self) -> Any:
        return next(self.within(self.epochs + 2))

    def within(self, epochs: int) -> Iterator[Any]:
        """Yield the next batches, until `epochs` epochs have ended."""
        while self.epochs < epochs:
            if self._batches is None:
                if self._rewind is not None:
                    self._rewind()
                self._batches = itertools.islice(self._loader, self._limit)
            yield from self._batches
            self._batches = None
            self.epochs += 1


def _count_for(seconds: float, batches: Iterator[Any], multiple: int) -> int:
    """Read batches for this long. Workers deliver in bursts, so the count is a `multiple`."""
    deadline = perf_counter() + seconds
    count = 0
    for _ in batches:
        count += 1
        if count % multiple == 0 and perf_counter() > deadline:
            break
    return count


def megabytes(*others: int) -> float:
    """Return the memory of this process, its children and `others`, with shared pages once.

    It is zero where that cannot be read.
    """
    children = [child.pid for child in multiprocessing.active_children()]
    sizes = [_proportional_kilobytes(pid) for pid in (os.getpid(), *children, *others)]
    return sum(sizes) * 1024 / 1e6


def _proportional_kilobytes(pid: int | None) -> int:
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    except OSError:  # It has ended, or this is not Linux.
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
