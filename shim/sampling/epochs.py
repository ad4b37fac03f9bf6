"""Which epoch comes next, and telling the sampler and the dataset about it."""

import numbers
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from torch.utils.data import Dataset

from shim.sampling import samplers


class _Ours(int):
    """An epoch that we set. When the caller sets one, even an equal one, the type shows it."""


def dataset_listeners(dataset: Any) -> Iterator[Any]:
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
            yield from dataset_listeners(part)


def listeners(sampler: Any, dataset: Any) -> list[Any]:
    """The samplers and datasets that have `set_epoch`."""
    layers = [s for s in samplers.layers(sampler) if callable(getattr(s, "set_epoch", None))]
    return [*layers, *dataset_listeners(dataset)]


class Ledger:
    """Remembers, for one scope, how many epochs its loaders have run."""

    def __init__(self) -> None:
        self.next_epoch: dict[Hashable, int] = {}
        self._watched: dict[int, weakref.ref[Any]] = {}

    def keys(self, site: Hashable, dataset: object) -> list[Hashable]:
        """A loader succeeds an earlier one from the same `site`, or over the same dataset."""
        key = id(dataset)
        next_epoch, watched = self.next_epoch, self._watched

        def forget(_: object) -> None:
            next_epoch.pop(key, None)
            watched.pop(key, None)

        try:
            watched.setdefault(key, weakref.ref(dataset, forget))
        except TypeError:
            # A plain list cannot be watched, and its id may pass to another object.
            return [site]
        return [site, key]


class EpochClock:
    """Counts one loader's epochs."""

    def __init__(self) -> None:
        self._next: int | None = None
        self._chosen = False
        self._left: dict[int, int] = {}
        self._ledger = Ledger()
        self._keys: list[Hashable] = []

    def detached(self) -> "EpochClock":
        """Return a clock at the same epoch, with no tie to a scope."""
        clock = EpochClock()
        vars(clock).update(_next=self.upcoming, _chosen=self._chosen)
        return clock

    def join(self, ledger: Ledger, keys: list[Hashable]) -> None:
        """Start where the loaders that `ledger` knows under `keys` left off."""
        self._ledger, self._keys = ledger, keys

    @property
    def upcoming(self) -> int:
        if self._next is not None:
            return self._next
        return max((self._ledger.next_epoch.get(key, 0) for key in self._keys), default=0)

    def choose(self, epoch: int, audience: list[Any]) -> None:
        """The caller's `set_epoch`."""
        self._next, self._chosen = epoch, True
        self._announce(epoch, audience)

    def begin(self, audience: list[Any], seeded: bool) -> tuple[int, bool]:
        """Start an epoch. Return its number, and whether the dataset's copies should be told."""
        epoch, chosen = self.upcoming, self._chosen
        if seeded:
            # Most scripts and frameworks call set_epoch on the sampler, not on the loader.
            theirs = [each for each in audience if self._set_by_caller(each)]
            if theirs and not chosen:
                epoch = int(theirs[0].epoch)
            self._announce(epoch, audience)
        self._next, self._chosen = epoch + 1, False
        self._ledger.next_epoch.update(dict.fromkeys(self._keys, epoch + 1))
        return epoch, seeded or chosen

    def _set_by_caller(self, listener: Any) -> bool:
        value = getattr(listener, "epoch", None)
        if isinstance(value, _Ours) or not isinstance(value, numbers.Integral):
            return False
        left = self._left.get(id(listener), 0)
        return int(value) >= 0 and (isinstance(left, _Ours) or int(value) != left)

    def _announce(self, epoch: int, audience: list[Any]) -> None:
        for listener in audience:
            # An int of our own type must not find its way into somebody's checkpoint.
            listener.set_epoch(epoch if hasattr(listener, "state_dict") else _Ours(epoch))
            self._left[id(listener)] = getattr(listener, "epoch", 0)
