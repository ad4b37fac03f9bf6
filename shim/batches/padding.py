"""Filling a short batch, and the mask that tells real rows from filler."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from shim.batches.walk import with_items
from shim.errors import BatchError


def filler(rows: Iterable[Any], count: int) -> list[Any]:
    """Return `count` repeats of `rows`. Real rows, unlike zeros, suit any collate_fn and model."""
    return list(itertools.islice(itertools.cycle(rows), count))


def with_mask(batch: Any, key: str, rows: int, padded: int) -> Any:
    """Return `batch` with a bool mask that is True for its first `rows` rows."""
    mask = torch.arange(rows + padded) < rows
    if isinstance(batch, Mapping):
        if key in batch:
            raise BatchError(
                f"The batch already has the key {key!r}, where the padding mask would go. "
                "Choose another mask_key."
            )
        return with_items(batch, {key: mask})
    if isinstance(batch, list):
        return [*batch, mask]
    if type(batch) is tuple:
        return (*batch, mask)
    return [batch, mask]


def blanked(batch: Any, key: str) -> Any:
    """Return a batch that `with_mask` made, with every row marked as filler."""
    if isinstance(batch, Mapping):
        return with_items(batch, {key: torch.zeros_like(batch[key])})
    return type(batch)([*batch[:-1], torch.zeros_like(batch[-1])])
