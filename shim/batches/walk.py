"""Walking the containers of a nested batch. The whole library does so through this module."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from shim.errors import BatchError

# This is far deeper than any real batch, and far short of Python's recursion limit.
MAX_DEPTH = 64
_PLAIN_CONTAINERS = (dict, list, tuple)
# `check_depth` looks at only this many items at each end of a long container.
_ITEMS_AT_EACH_END = 16


def map_leaves(
    function: Callable[[Any], Any],
    node: object,
    is_leaf: Callable[[Any], bool] = lambda node: False,
    depth: int = 0,
) -> Any:
    """Return a copy of `node` in which each leaf is replaced by `function(leaf)`.

    The containers keep their types. One for which `is_leaf` is true is treated as a leaf.
    """
    if is_leaf(node):
        return function(node)
    if depth > MAX_DEPTH:
        raise _too_deep(node)

    # `visit` must not call itself. A closure that refers to itself is a reference cycle, which
    # would hold device memory until the next garbage collection.
    def visit(child: object) -> Any:
        return map_leaves(function, child, is_leaf, depth + 1)

    if isinstance(node, Mapping):
        return with_items(node, {key: visit(item) for key, item in node.items()})
    if isinstance(node, list | tuple | deque):
        return _sequence_like(node, [visit(item) for item in node])
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        clone = copy.copy(node)
        for field in dataclasses.fields(node):
            if hasattr(node, field.name):
                # object.__setattr__ also works on a frozen class. Setting the fields of a copy
                # does not run __post_init__ again.
                object.__setattr__(clone, field.name, visit(getattr(node, field.name)))
        return clone
    return function(node)


def check_depth(node: object, depths: dict[int, int] | None = None, depth: int = 0) -> None:
    """Raise if dicts, lists and tuples are nested too deeply in `node`.

    Only the first and last items of a long container are checked. `depths` has the greatest depth
    at which each container has been checked so far, by its id.
    """
    if depth > MAX_DEPTH:
        raise _too_deep(node)
    if not isinstance(node, _PLAIN_CONTAINERS):
        return
    items = list(node.values()) if isinstance(node, dict) else node
    if len(items) > 2 * _ITEMS_AT_EACH_END:
        items = [*items[:_ITEMS_AT_EACH_END], *items[-_ITEMS_AT_EACH_END:]]
    for item in items:
        if isinstance(item, _PLAIN_CONTAINERS):
            if depths is None:
                depths = {}
            if depths.get(id(item), -1) < depth:
                depths[id(item)] = depth
                check_depth(item, depths, depth + 1)


def leaves(node: object, seen: set[int] | None = None) -> Iterator[Any]:
    """Yield what `map_leaves` would visit, without copying anything. A cycle is followed once."""
    if seen is None:
        seen = set()
    if isinstance(node, Mapping):
        children = list(node.values())
    elif isinstance(node, list | tuple | deque):
        children = list(node)
    elif dataclasses.is_dataclass(node) and not isinstance(node, type):
        children = [getattr(node, field.name, None) for field in dataclasses.fields(node)]
    else:
        yield node
        return
    if id(node) not in seen:
        seen.add(id(node))
        for child in children:
            yield from leaves(child, seen)


def rows_in(item: object) -> int:
    """Return the number of rows in an item that an iterable dataset may have batched itself.

    It is the length that all the item's parts have in common, or 1 if their lengths differ.
    """
    parts = list(item.values()) if isinstance(item, Mapping) else item
    if not isinstance(parts, list | tuple):
        parts = [item]
    lengths = set()
    for part in parts:
        shape = [len(part)] if isinstance(part, list | tuple) else getattr(part, "shape", None)
        if isinstance(shape, list | tuple) and shape:
            lengths.add(shape[0])
        else:
            lengths.add(1)
    return int(lengths.pop()) if len(lengths) == 1 else 1


def _too_deep(node: object) -> BatchError:
    return BatchError(
        f"The batch contains itself, or is nested more than {MAX_DEPTH} levels deep, at a "
        f"{type(node).__name__}. Return a flatter batch from the dataset or collate_fn."
    )


def with_items(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    """Return a mapping of the same type in which `items` are added or replaced."""
    # Only a dict, or a mapping that defines __copy__, is known to give a copy that does not share
    # its contents with the original.
    if isinstance(mapping, MutableMapping) and (
        isinstance(mapping, dict) or hasattr(mapping, "__copy__")
    ):
        clone = copy.copy(mapping)
        for key, item in items.items():
            clone[key] = item
        return clone
    merged = {**mapping, **items}
    try:
        return type(mapping)(merged)  # type: ignore[call-arg]
    except TypeError:
        return merged


def _sequence_like(sequence: list[Any] | tuple[Any, ...] | deque[Any], items: list[Any]) -> Any:
    """Return a sequence of the same type as `sequence` that holds `items`."""
    if isinstance(sequence, tuple):
        if hasattr(sequence, "_fields"):  # A named tuple takes its items as separate arguments.
            return type(sequence)(*items)
        return type(sequence)(items)
    clone = copy.copy(sequence)
    clone.clear()
    clone.extend(items)
    return clone
