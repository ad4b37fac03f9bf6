"""Which epoch comes next, and telling the sampler and the dataset about it."""

import numbers
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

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


def insist(datasets: list[Any], epoch: int) -> None:
    """Put back `epoch` in a dataset that another of our loaders has since given its own."""
    for dataset in datasets:
        if isinstance(value := getattr(dataset, "epoch", None), _Ours) and value != epoch:
            dataset.set_epoch(_Ours(epoch))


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


def told(audience: list[Any]) -> list[int | None]:
    """The epoch that each listener is at, where it shows."""
    values = [getattr(listener, "epoch", None) for listener in audience]
    return [int(value) if isinstance(value, numbers.Integral) else None for value in values]


class Begun(NamedTuple):
    epoch: int
    announce: int | None  # What the workers' copies of the dataset should be told, if anything.
    is_callers: bool  # The caller has named this epoch.


class EpochClock:
    """Counts one loader's epochs."""

    def __init__(self) -> None:
        self._next: int | None = None
        self._chosen = False
        self._unannounced: int | None = None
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
        self._next, self._chosen, self._unannounced = epoch, True, epoch
        self._tell(audience, [epoch] * len(audience))

    def resume(self, epoch: int, audience: list[Any], values: list[int | None] | None) -> None:
        """Go to a saved `epoch`. Without a seed, the listeners have saved `values` of their own."""
        self._next, self._chosen = epoch, False
        self._tell(audience, values or [epoch] * len(audience))

    def listen(self, samplers: list[Any]) -> None:
        """Make even the caller's `set_epoch(0)` show on these."""
        self._tell(
            samplers,
            [
                0 if type(getattr(s, "epoch", None)) is int and not s.epoch else None
                for s in samplers
            ],
        )

    def rewind(self, epoch: int) -> None:
        self._next = epoch

    def look_ahead(self, audience: list[Any], seeded: bool, insistent: Any = None) -> Begun:
        """The epoch that a loop would be. An `insistent` listener's counts even if unchanged."""
        # Most scripts and frameworks call set_epoch on the sampler, not on the loader.
        theirs = [
            value
            for each, value in zip(audience, told(audience), strict=True)
            if value is not None and (each is insistent or self._set_by_caller(each))
        ]
        epoch = theirs[0] if theirs else self.upcoming
        return Begun(epoch, epoch if seeded else self._unannounced, self._chosen or bool(theirs))

    def begin(self, begun: Begun, audience: list[Any], seeded: bool) -> None:
        """Until `count`, the epoch stays the next one: it may fail to start."""
        self._next, self._chosen = begun.epoch, begun.is_callers
        # Without a seed, torch's behaviour stands: only the caller moves the sampler.
        self._tell(audience, [begun.epoch if seeded else None] * len(audience))

    def count(self, following: int) -> None:
        self._next, self._chosen, self._unannounced = following, False, None
        self._ledger.next_epoch.update(dict.fromkeys(self._keys, following))

    def _set_by_caller(self, listener: Any) -> bool:
        value, left = listener.epoch, self._left.get(id(listener), 0)
        if isinstance(value, _Ours) or value < 0:
            return False
        return isinstance(left, _Ours) or bool(value != left)

    def _tell(self, audience: list[Any], values: Sequence[int | None]) -> None:
        for listener, value in zip(audience, values, strict=True):
            if value is not None:
                # An int of our own type must not find its way into somebody's checkpoint.
                listener.set_epoch(value if hasattr(listener, "state_dict") else _Ours(value))
        self._left = {id(listener): getattr(listener, "epoch", 0) for listener in audience}
