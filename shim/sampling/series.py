"""Which loader of a scope is which. docs/seeding.md has the rule."""

import collections
import contextlib
import enum
import weakref
from collections.abc import Hashable
from typing import NamedTuple

from shim.sampling.sharding import Shard


class Order(enum.IntEnum):
    """Substream numbers come from these values, so they are fixed."""

    SHUFFLED = 0
    SEQUENTIAL = 1
    UNKNOWN = 2


class Group(NamedTuple):
    """Loaders are numbered within their group, so that others do not change their batches.

    One rank may build a loader that the rest lack, and one process may play several ranks.
    """

    order: Order
    shard: Shard


class Series:
    """Loaders that replace one another, and so count as one."""

    def __init__(self, scope_epochs: "ScopeEpochs") -> None:
        self.scope_epochs = scope_epochs
        self.next_epoch = 0
        self.origin: Series | None = None  # That of the loader which a framework copied.
        self.groups: set[Group] = set()
        self.places: set[Hashable] = set()
        self.datasets: list[weakref.ref[object]] = []
        self.substreams: dict[Group, int] = {}

    @property
    def root(self) -> "Series":
        return self if self.origin is None else self.origin.root

    def substream(self, group: Group) -> int:
        root = self.root
        if group not in root.substreams:
            root.substreams[group] = root.scope_epochs.new_substream(group)
        return root.substreams[group]

    def count(self, following: int) -> None:
        """One of these loaders has begun a loop."""
        for series in (self.root, self):
            series.next_epoch = following
            series.scope_epochs.looped[series] = None


class ScopeEpochs:
    """One scope's series."""

    def __init__(self) -> None:
        self.looped: dict[
            Series, None
        ] = {}  # Those that a new loader may go on from, oldest first.
        self._sizes: collections.Counter[Group] = collections.Counter()

    def new_substream(self, group: Group) -> int:
        """The first loader of a group has 0, which adds nothing to the seed."""
        earlier = self._sizes[group]
        self._sizes[group] += 1
        if group.order is Order.UNKNOWN:  # It may be shuffled.
            earlier += bool(self._sizes[group._replace(order=Order.SHUFFLED)])
        return earlier and earlier * len(Order) + group.order

    def join(self, place: Hashable, dataset: object, group: Group, origin: Series | None) -> Series:
        """Return the series of a new loader. With no `dataset`, only its `place` counts."""
        if origin is not None and origin.scope_epochs is self and group in origin.groups:
            return origin
        series = self._replaced(place, dataset) or Series(self)
        root = origin and origin.root
        series.origin = None if root is series else root
        series.groups.add(group)
        series.places.add(place)
        series.datasets = [ref for ref in series.datasets if _is_another(ref(), dataset)]
        with contextlib.suppress(TypeError):  # A plain list cannot be watched.
            series.datasets.append(weakref.ref(dataset))
        return series

    def _replaced(self, place: Hashable, dataset: object) -> Series | None:
        def likeness(series: Series) -> tuple[bool, bool]:
            has_dataset = dataset is not None and any(ref() is dataset for ref in series.datasets)
            return has_dataset, place in series.places

        series = max(self.looped, key=likeness, default=None)
        if series is None or not any(likeness(series)):
            return None
        del self.looped[series]
        return series


def _is_another(held: object, dataset: object) -> bool:
    return held is not None and held is not dataset
