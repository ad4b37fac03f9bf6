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
    """True for tensors too. An object's own `to` may know better, as PackedSequence's does."""
    # BatchEncoding and its like are plain mappings, which are quicker to walk than to ask.
    is_encoding = isinstance(node, UserDict) and type(node).__module__.startswith("transformers.")
    return callable(getattr(type(node), "to", None)) and not is_encoding


def map_movable(function: Callable[[Any], Any], batch: object) -> Any:
    """Apply `function` to each part of `batch` that has `to`. Strings and arrays stay put."""
    return map_leaves(
        lambda leaf: function(leaf) if moves_itself(leaf) else leaf, batch, moves_itself
    )


def plain_leaves(batch: object) -> list[Any] | None:
    """The leaves of `batch`, or None if one is an object that may keep a tensor on the host."""
    found: list[Any] = []

    def note(leaf: object) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, batch, moves_itself)
    return (
        found if all(isinstance(leaf, (torch.Tensor, *HOLDS_NO_TENSOR)) for leaf in found) else None
    )


def move_object(leaf: Any, device: torch.device) -> Any:
    """Make a blocking copy: an object that moves in place lets go of its block at once."""
    moved = leaf.to(device)
    return leaf if moved is None else moved
