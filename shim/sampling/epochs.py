"""Which epoch comes next, and setting it on the sampler and the dataset."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from shim.sampling import epoch_marks, samplers


def dataset_targets(dataset: object) -> Iterator[Any]:
    """Yield the outermost datasets that have `set_epoch`, looking through wrappers like Subset."""
    if callable(getattr(type(dataset), "set_epoch", None)):
        yield dataset
        return
    attributes = getattr(dataset, "__dict__", {})
    parts = attributes.get("datasets") if isinstance(dataset, Dataset) else None
    if isinstance(parts, dict):
        parts = list(parts.values())
    if not isinstance(parts, list | tuple):
        parts = [attributes.get("dataset")]
    for part in parts:
        if part is not None and part is not dataset:
            yield from dataset_targets(part)


def epoch_targets(sampler: Iterable[Any], dataset: Any) -> list[Any]:
    """The samplers and datasets that have `set_epoch`."""
    layers = [s for s in samplers.layers(sampler) if callable(getattr(s, "set_epoch", None))]
    return [*layers, *dataset_targets(dataset)]


def restore_epoch(datasets: list[Any], epoch: int) -> None:
    """Put back `epoch` in a dataset that another of our loaders has since given its own."""
    for dataset in datasets:
        if epoch_marks.is_marked(dataset) and dataset.epoch != epoch:
            epoch_marks.set_epoch([dataset], epoch)


def target_epochs(targets: list[Any]) -> list[int | None]:
    """The epoch that each target is at, where it shows."""
    values = [getattr(target, "epoch", None) for target in targets]
    return [int(value) if isinstance(value, numbers.Integral) else None for value in values]


class EpochChoice(NamedTuple):
    epoch: int
    worker_epoch: int | None  # The workers' copies of the dataset are given this, if they need one.
    is_callers: bool  # The caller has named this epoch.


class EpochCounter:
    """Counts one loader's epochs."""

    def __init__(self, upcoming: int, is_chosen: bool) -> None:
        self.upcoming = upcoming
        self.is_chosen = is_chosen
        self._for_workers: int | None = None
        # By each target's id, this has the epoch that we left it at, and whether that was marked.
        self._left: dict[int, tuple[int, bool]] = {}

    def choose(self, epoch: int, targets: list[Any]) -> None:
        """Follow the caller's `set_epoch`."""
        self.upcoming = epoch
        self.is_chosen = True
        self._for_workers = epoch
        self._set_epochs(targets, [epoch] * len(targets))

    def resume(self, epoch: int, targets: list[Any], values: list[int | None] | None) -> None:
        """Go to a saved `epoch`. Without a seed, the targets have saved `values` of their own."""
        self._set_epochs(targets, values or [epoch] * len(targets))
        self.upcoming = epoch
        self.is_chosen = False

    def watch(self, samplers: list[Any]) -> None:
        """Make even the caller's `set_epoch(0)` show on these."""
        at_zero = [
            type(getattr(each, "epoch", None)) is int and not each.epoch for each in samplers
        ]
        self._set_epochs(samplers, [0 if is_zero else None for is_zero in at_zero])

    def begin(self, targets: list[Any], seeded: bool, authoritative: object) -> EpochChoice:
        """Choose a new loop's epoch. An `authoritative` target's counts even if unchanged."""
        # Most scripts and frameworks call set_epoch on the sampler, not on the loader.
        theirs = [
            value
            for each, value in zip(targets, target_epochs(targets), strict=True)
            if value is not None and (each is authoritative or self._set_by_caller(each))
        ]
        if theirs:
            self.upcoming = theirs[0]
            self.is_chosen = True
        epoch = self.upcoming
        # Without a seed, torch's behaviour stands: only the caller moves the sampler.
        self._set_epochs(targets, [epoch if seeded else None] * len(targets))
        return EpochChoice(epoch, epoch if seeded else self._for_workers, self.is_chosen)

    def count(self, following: int) -> None:
        """A loop has begun, and `following` is the epoch after it."""
        self.upcoming = following
        self.is_chosen = False
        self._for_workers = None

    def _set_by_caller(self, target: Any) -> bool:
        if epoch_marks.is_marked(target) or target.epoch < 0:
            return False
        left, was_marked = self._left.get(id(target), (0, False))
        return was_marked or bool(target.epoch != left)

    def _set_epochs(self, targets: list[Any], values: Sequence[int | None]) -> None:
        pairs = zip(targets, values, strict=True)
        for value, alike in itertools.groupby(pairs, key=lambda pair: pair[1]):
            if value is not None:
                epoch_marks.set_epoch([target for target, _ in alike], value)
        self._left = {
            id(target): (getattr(target, "epoch", 0), epoch_marks.is_marked(target))
            for target in targets
        }
