"""The one walker for nested batches."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from shim.errors import BatchError

# Far deeper than any real batch, and far short of Python's recursion limit.
MAX_DEPTH = 64
_PLAIN = (dict, list, tuple)
_ENDS = 16


def map_leaves(
    function: Callable[[Any], Any],
    node: object,
    is_leaf: Callable[[Any], bool] = lambda node: False,
    depth: int = 0,
) -> Any:
    """Return a copy of `node`, with the same container types, and `function` of each leaf."""
    if is_leaf(node):
        return function(node)
    if depth > MAX_DEPTH:
        raise _too_deep(node)

    # This must not call itself: such a cycle would hold device memory until the next collection.
    def visit(child: object) -> Any:
        return map_leaves(function, child, is_leaf, depth + 1)

    if isinstance(node, Mapping):
        return with_items(node, {key: visit(item) for key, item in node.items()})
    if isinstance(node, list | tuple | deque):
        return _like(node, [visit(item) for item in node])
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        clone = copy.copy(node)
        for field in dataclasses.fields(node):
            if hasattr(node, field.name):
                # This also works on a frozen class, and does not run __post_init__ again.
                object.__setattr__(clone, field.name, visit(getattr(node, field.name)))
        return clone
    return function(node)


def check_depth(node: object, depths: dict[int, int] | None = None, depth: int = 0) -> None:
    """Raise if dicts, lists and tuples are nested too deeply. Only a long one's ends are read."""
    if depth > MAX_DEPTH:
        raise _too_deep(node)
    if not isinstance(node, _PLAIN):
        return
    items = list(node.values()) if isinstance(node, dict) else node
    for item in items if len(items) <= 2 * _ENDS else [*items[:_ENDS], *items[-_ENDS:]]:
        if isinstance(item, _PLAIN):
            depths = {} if depths is None else depths
            if depths.get(id(item), -1) < depth:
                depths[id(item)] = depth
                check_depth(item, depths, depth + 1)


def leaves(node: object, seen: set[int] | None = None) -> Iterator[Any]:
    """Yield what `map_leaves` would visit, without copying anything. A cycle is followed once."""
    seen = set() if seen is None else seen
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
    """For an item that a stream may have batched itself: the length that its parts share, or 1."""
    parts = list(item.values()) if isinstance(item, Mapping) else item
    if not isinstance(parts, list | tuple):
        parts = [item]
    lengths = set()
    for part in parts:
        shape = [len(part)] if isinstance(part, list | tuple) else getattr(part, "shape", None)
        lengths.add(shape[0] if isinstance(shape, list | tuple) and shape else 1)
    return int(lengths.pop()) if len(lengths) == 1 else 1


def _too_deep(node: object) -> BatchError:
    return BatchError(
        f"The batch contains itself, or is nested more than {MAX_DEPTH} levels deep, at a "
        f"{type(node).__name__}. Return a flatter batch from the dataset or collate_fn."
    )


def with_items(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    """Return a mapping of the same type in which `items` are added or replaced."""
    # Only these are known to give a copy that does not share its contents with the original.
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


def _like(sequence: Any, items: list[Any]) -> Any:
    if isinstance(sequence, tuple):
        return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)
    clone = copy.copy(sequence)
    clone.clear()
    clone.extend(items)
    return clone
