"""Filling a short batch, and the mask that tells real rows from filler."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from shim.batches.walk import with_items
from shim.errors import BatchError


def filler(rows: Iterable[Any], count: int) -> list[Any]:
    """Return `count` repeats of `rows`. Real rows, unlike zeros, suit any collate_fn and model."""
    return list(itertools.islice(itertools.cycle(rows), count))


def mask_for(rows: int, padded: int, given: list[Any] | None, samples: Any) -> torch.Tensor:
    """True for real rows. They were first in `given`, but collate_fn may have sorted `samples`."""
    if (
        given is None
        or len(given) != rows + padded
        or sorted(map(id, given)) != sorted(map(id, samples))
    ):
        return torch.arange(rows + padded) < rows
    real, flags = Counter(map(id, given[:rows])), []
    for sample in samples:
        flags.append(real[id(sample)] > 0)
        real[id(sample)] -= 1
    return torch.tensor(flags)


def with_mask(batch: object, key: str, mask: torch.Tensor) -> Any:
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
