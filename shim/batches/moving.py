"""Moving the tensors of a nested batch, and the objects that know how to move themselves."""

import numbers
from collections import UserDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shim.batches.walk import map_leaves

HOLDS_NO_TENSOR = (str, bytes, numbers.Number, type(None), np.ndarray, np.generic)


def moves_itself(node: object) -> bool:
    """Whether `node` should be moved by its own `to` method. This is true of tensors too.

    An object's own `to` may know better than we do what to move, as PackedSequence's does.
    """
    # BatchEncoding and similar classes of transformers are plain mappings, and walking one is
    # quicker than calling its `to`.
    is_encoding = isinstance(node, UserDict) and type(node).__module__.startswith("transformers.")
    return callable(getattr(type(node), "to", None)) and not is_encoding


def map_movable(function: Callable[[Any], Any], batch: object) -> Any:
    """Apply `function` to each part of `batch` that has `to`. Strings and arrays are unchanged."""
    return map_leaves(
        lambda leaf: function(leaf) if moves_itself(leaf) else leaf, batch, moves_itself
    )


def plain_leaves(batch: object) -> list[Any] | None:
    """Return the leaves of `batch`, or None if one is an object that may hold a host tensor."""
    found: list[Any] = []

    def collect(leaf: object) -> object:
        found.append(leaf)
        return leaf

    map_leaves(collect, batch, moves_itself)
    if all(isinstance(leaf, (torch.Tensor, *HOLDS_NO_TENSOR)) for leaf in found):
        return found
    return None


def move_object(leaf: Any, device: torch.device) -> Any:
    """Move `leaf` to `device` with its own `to` method, and return the moved object.

    The copy is blocking, because an object that moves in place drops its host tensors at once, and
    their block of memory may then be reused.
    """
    moved = leaf.to(device)
    return leaf if moved is None else moved
