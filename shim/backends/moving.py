"""Moving the tensors of a nested batch, and the objects that know how to move themselves."""

from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch

from shim.batches.walk import map_leaves


def moves_itself(node: object) -> bool:
    """True for tensors too. An object's own `to` may know better, as PackedSequence's does."""
    # BatchEncoding and its like are plain mappings, which are quicker to walk than to ask.
    is_encoding = isinstance(node, UserDict) and type(node).__module__.startswith("transformers.")
    return callable(getattr(type(node), "to", None)) and not is_encoding


def map_movable(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply `function` to each part of `batch` that has `to`. Strings and arrays stay put."""
    return map_leaves(
        lambda leaf: function(leaf) if moves_itself(leaf) else leaf, batch, moves_itself
    )


def move_object(leaf: Any, device: torch.device) -> Any:
    """Make a blocking copy: an object that moves in place lets go of its block at once."""
    moved = leaf.to(device)
    return leaf if moved is None else moved
