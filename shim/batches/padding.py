"""Filling a short batch, and the mask that tells real rows from filler."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from shim.batches.walk import with_items
from shim.errors import BatchError


def filler(rows: Iterable[Any], count: int) -> list[Any]:
    """Return `count` rows to pad a batch with, by repeating `rows`.

    Real rows, unlike zeros, suit any collate_fn and any model.
    """
    return list(itertools.islice(itertools.cycle(rows), count))


def mask_for(rows: int, padded: int, given: list[Any] | None, samples: Any) -> torch.Tensor:
    """Return a mask that is True for the real rows of a batch, and False for its filler.

    Args:
        rows: The number of real rows.
        padded: The number of filler rows.
        given: The samples in the order in which collate_fn got them, with the real ones first. If
            it is None, the real rows are taken to be first in the batch.
        samples: The list that collate_fn got, which it may have sorted in place.
    """
    if (
        given is None
        or len(given) != rows + padded
        or sorted(map(id, given)) != sorted(map(id, samples))
    ):
        return torch.arange(rows + padded) < rows
    # A filler row is the same object as a real row, so the first occurrences count as real.
    real_left = Counter(map(id, given[:rows]))
    flags = []
    for sample in samples:
        flags.append(real_left[id(sample)] > 0)
        real_left[id(sample)] -= 1
    return torch.tensor(flags)


def with_mask(batch: object, key: str, mask: torch.Tensor) -> Any:
    """Return `batch` with `mask` added: under `key` in a mapping, and otherwise as a last item."""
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
    """Return a copy of a batch that `with_mask` made, in which every row is marked as filler."""
    if isinstance(batch, Mapping):
        return with_items(batch, {key: torch.zeros_like(batch[key])})
    return type(batch)([*batch[:-1], torch.zeros_like(batch[-1])])
