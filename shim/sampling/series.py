"""Which loader of a scope is which. docs/internals.md has the rule."""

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
    """A loader and its copies, which count as one."""

    def __init__(self, scope_epochs: "ScopeEpochs") -> None:
        self.scope_epochs = scope_epochs
        self.next_epoch = 0
        self.origin: Series | None = None  # It is the series of the loader that a framework copied.
        self.groups: set[Group] = set()
        self.keys: set[Hashable] = set()
        self.datasets: list[weakref.ref[object]] = []
        self.substreams: dict[Group, int] = {}
        self.successor: Series | None = None  # It has taken over these epochs and substreams.
        self.is_settled = False  # A loaded state has given it its substream.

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
            # It was not replaced after all, so the later loaders need substreams of their own.
            later = series.successor
            series.successor = None
            while later is not None and not later.is_settled:
                later.substreams = {}
                later = later.successor


class ScopeEpochs:
    """One scope's series."""

    def __init__(self) -> None:
        # A new loader may go on from one of these. The oldest comes first.
        self.looped: dict[Series, None] = {}
        self._sizes: collections.Counter[Group] = collections.Counter()

    def new_substream(self, group: Group) -> int:
        """The first loader of a group has 0, which adds nothing to the seed."""
        earlier = self._sizes[group]
        self._sizes[group] += 1
        if group.order is Order.UNKNOWN:  # It may be shuffled.
            earlier += bool(self._sizes[group._replace(order=Order.SHUFFLED)])
        return earlier and earlier * len(Order) + group.order

    def join(self, key: Hashable, dataset: object, group: Group, origin: Series | None) -> Series:
        """Return the series of a new loader. With no `dataset`, only its `key` counts."""
        if origin is not None and origin.scope_epochs is self and group in origin.groups:
            return origin
        series = Series(self)
        if (earlier := self._replaced(key, dataset, group)) is not None:
            vars(series).update(vars(earlier), substreams=dict(earlier.root.substreams))
            series.is_settled = False
            earlier.successor = series
        series.origin = origin and origin.root
        series.groups = series.groups | {group}
        series.keys = series.keys | {key}
        series.datasets = [ref for ref in series.datasets if _is_another(ref(), dataset)]
        with contextlib.suppress(TypeError):  # A plain list cannot be watched.
            series.datasets.append(weakref.ref(dataset))
        return series

    def _replaced(self, key: Hashable, dataset: object, group: Group) -> Series | None:
        def likeness(series: Series) -> tuple[bool, bool]:
            has_dataset = dataset is not None and any(ref() is dataset for ref in series.datasets)
            # An unshuffled pass over the training set is no next epoch of the shuffled loader.
            return has_dataset and any(
                g.order is group.order for g in series.groups
            ), key in series.keys

        series = max(self.looped, key=likeness, default=None)
        if series is None or not any(likeness(series)):
            return None
        del self.looped[series]
        return series


class Numbering:
    """Which of its scope's loaders one loader is. That decides the substream of its seed."""

    def __init__(self) -> None:
        self.series = Series(ScopeEpochs())
        self._substream = 0
        self._group: Group | None = None  # It is set if the substream is the series' own.

    def join(self, series: Series, group: Group | None) -> None:
        """With a `group`, the series' substream becomes this loader's."""
        self.series = series
        self._group = group

    @property
    def substream(self) -> int:
        return self._substream if self._group is None else self.series.substream(self._group)

    @property
    def is_numbered(self) -> bool:
        return self._group is not None

    def leave(self) -> None:
        """The loader has been given a seed of its own, so it needs no substream."""
        self._substream = 0
        self._group = None

    def set_substream(self, number: int) -> None:
        """Set it for this loader, and for those that replace it."""
        self._substream = number
        if self._group is not None:
            self.series.root.substreams[self._group] = number
            self.series.root.is_settled = True


def _is_another(held: object, dataset: object) -> bool:
    return held is not None and held is not dataset
