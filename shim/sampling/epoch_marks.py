"""Telling an `epoch` that a loader has set from an equal one that the caller has set since.

A caller who repeats `set_epoch(3)` changes nothing but the int object, and we do not wrap users'
methods. So we pass a new int, the mark, and remember which objects we gave it to. On any other
object it is the caller's, as after `val.set_epoch(train.epoch)`.
"""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any

from shim.introspection import find_reachable
from shim.patches import cpython_ints
from shim.pickling import stored_as

# The keys are the ids of samplers and datasets, which may not be hashable.
_marks: dict[int, int] = {}


@stored_as("_MarkedEpoch")
class MarkedEpoch(int):
    """Stands in where no new int can be had. Pickled loaders of earlier releases hold these."""


def _new_mark(epoch: int) -> int:
    """It may end up in the caller's checkpoint, so it should be a plain int."""
    mark = cpython_ints.distinct(epoch)
    return MarkedEpoch(epoch) if mark is None else mark


def _remember(target: object, mark: int) -> None:
    if id(target) not in _marks:
        with contextlib.suppress(TypeError):  # A class with slots may refuse weak references.
            weakref.finalize(target, _marks.pop, id(target), None)
    _marks[id(target)] = mark


def _remember_with_parts(target: object, mark: int) -> None:
    """A wrapper's `set_epoch` may have passed the mark on to what it wraps."""

    def has_received(part: object) -> bool:
        if not hasattr(type(part), "set_epoch") or _marks.get(id(part)) is mark:
            return False
        return getattr(part, "epoch", None) is mark

    _remember(target, mark)
    for _, part in find_reachable(has_received, target, "target"):
        _remember_with_parts(part, mark)


def set_epoch(targets: list[Any], epoch: int) -> None:
    """Call `set_epoch` on each target, as the loader."""
    mark = _new_mark(epoch) if epoch >= 0 else epoch
    for target in targets:
        target.set_epoch(mark)
    for target in targets:
        _remember_with_parts(target, mark)


def is_marked(target: object) -> bool:
    """Whether the target's `epoch` is one that a loader gave it."""
    return id(target) in _marks and getattr(target, "epoch", None) is _marks[id(target)]


def marked_among(targets: Iterable[object]) -> list[object]:
    return [
        each for each in targets if "epoch" in getattr(each, "__dict__", {}) and is_marked(each)
    ]


def mark_again(targets: Iterable[object]) -> None:
    """Pickling has turned the mark of each of these into an ordinary int."""
    for target in targets:
        epoch = vars(target).get("epoch")
        if isinstance(epoch, int) and epoch >= 0:
            mark = _new_mark(int(epoch))
            vars(target)["epoch"] = mark
            _remember(target, mark)
