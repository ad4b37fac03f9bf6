"""Noticing that something which a fast path relies on has changed since it was compiled."""

import itertools
import operator
from collections.abc import Callable, Collection
from typing import TypeVar

T = TypeVar("T")


class Watchlist:
    """The values and containers that the rules of one path have relied on.

    `is_stale` runs for every batch. So the entries are kept in parallel lists, which `map` can
    compare without a loop in Python.
    """

    def __init__(self) -> None:
        self._containers: list[Collection[object]] = []
        self._lengths: list[int] = []
        self._items: list[object] = []  # The items of all the containers, end to end.
        # Each of these getters must keep returning the same object.
        self._object_getters: list[Callable[[], object]] = []
        self._objects: list[object] = []
        # Each of these getters must keep returning an equal value.
        self._value_getters: list[Callable[[], object]] = []
        self._values: list[object] = []

    def watch(self, getter: Callable[[], T], by_value: bool) -> T:
        """Call `getter`, remember its result, and return that result."""
        value = getter()
        if by_value:
            self._value_getters.append(getter)
            self._values.append(value)
        else:
            self._object_getters.append(getter)
            self._objects.append(value)
        return value

    def guard(self, container: Collection[object]) -> None:
        """Remember the items of a list, or the values of a dict."""
        if isinstance(container, tuple | range):
            return  # These containers cannot change.
        items = container.values() if isinstance(container, dict) else container
        self._containers.append(items)
        self._lengths.append(len(items))
        self._items.extend(items)

    def is_stale(self) -> bool:
        """Return whether any container or watched value has changed."""
        if list(map(len, self._containers)) != self._lengths:
            return True
        items = itertools.chain.from_iterable(self._containers)
        if not all(map(operator.is_, items, self._items)):
            return True
        objects = map(operator.call, self._object_getters)
        if not all(map(operator.is_, objects, self._objects)):
            return True
        return list(map(operator.call, self._value_getters)) != self._values
