"""Choosing the columnar path, where it is sure to give what the dataset and collate_fn would."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import data

from shim import interrupts
from shim.fastpaths import tensors
from shim.fastpaths.hf_collators import ArrowGather
from shim.fastpaths.tensors import Gather, Unsupported
from shim.memory.allocate import Allocate
from shim.patches import hf_collators, hf_datasets, originals, torch_data

# Each part of a ConcatDataset that a batch touches costs about as much as this many rows.
_ROWS_FOR_A_PART = 8
_READERS = ("__getitem__", "__getitems__")


class Columnar:
    """One epoch's gather. Once it has been found unfit, `why_not` says why, and it stays off."""

    def __init__(self, dataset: Any, collate_fn: Any, batch_size: int) -> None:
        self.why_not: str | None = None
        self._collate_fn, self._batch_size = collate_fn, batch_size
        # Each container that the gather was built from, with the items that it had then.
        self._watched: list[tuple[Callable[[], Any], tuple[Any, ...]]] = []
        try:
            if not torch.empty(0).is_cpu:
                raise Unsupported("torch's default device is not the CPU")
            self._gather = self._build(dataset, is_outermost=True)
        except Exception as error:
            interrupts.pass_on()
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.why_not = (
            str(error) if isinstance(error, Unsupported) else f"a gather raised {error!r:.80}"
        )
        self._watched.clear()

    def is_stale(self) -> bool:
        """Whether the dataset has been given other parts, or another format, since the start."""
        for read, before in self._watched:
            now = read()
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return True
        return False

    def batch(self, indices: Any, allocate: Allocate) -> Any:
        """Return None if the general path must make it. That also raises any error properly."""
        try:
            if self.is_stale():
                raise Unsupported("the dataset changed during the epoch")
            return self._gather(tensors.as_indices(indices), allocate)
        except Exception as error:
            interrupts.pass_on()
            self._give_up(error)
            return None

    def _watch(self, container: Any) -> None:
        read = container.values if isinstance(container, dict) else lambda: container
        if not isinstance(container, tuple):
            self._watched.append((read, tuple(read())))

    def _build(self, dataset: Any, is_outermost: bool = False) -> Gather:
        """`is_outermost` holds until a wrapper other than Subset, which alone reads in bulk."""
        if self._is(dataset, data.Subset, "dataset", "indices"):
            return tensors.SubsetGather(self._build(dataset.dataset, is_outermost), dataset.indices)
        if is_outermost and (arrow := hf_datasets.dataset_class()) and self._is(dataset, arrow):
            if not hf_datasets.reads_as_released(dataset):
                raise Unsupported(f"{type(dataset).__name__} has its own way to read rows")
            if not hf_collators.is_known(self._collate_fn):
                self._require_default_collate()
            return ArrowGather(dataset, self._collate_fn)
        gather = self._build_plain(dataset)
        self._require_default_collate()
        return gather

    def _build_plain(self, dataset: Any) -> Gather:
        cls = type(dataset)
        if cls is torch.Tensor:
            return tensors.TensorGather(dataset)
        if cls in (np.ndarray, np.memmap):
            return tensors.ArrayGather(dataset)
        if self._is(dataset, data.TensorDataset, "tensors"):
            return self._side_by_side(dataset.tensors)
        if self._is(dataset, data.StackDataset, "datasets"):
            return self._side_by_side(dataset.datasets)
        if self._is(dataset, data.ConcatDataset, "datasets", "cumulative_sizes"):
            parts = dataset.datasets
            if len(parts) > max(_ROWS_FOR_A_PART, self._batch_size // _ROWS_FOR_A_PART):
                raise Unsupported(f"{len(parts)} parts are too many for batches of this size")
            self._watch(parts)
            self._watch(dataset.cumulative_sizes)
            return tensors.ConcatGather(list(map(self._build, parts)), dataset.cumulative_sizes)
        raise Unsupported(f"{cls.__name__} has its own __getitem__")

    def _side_by_side(self, parts: Any) -> Gather:
        self._watch(parts)
        if isinstance(parts, dict):
            return tensors.DictGather({name: self._build(part) for name, part in parts.items()})
        return tensors.ListGather(list(map(self._build, parts)))

    def _is(self, dataset: Any, base: type, *attributes: str) -> bool:
        """Whether `dataset` reads its rows with the code of `base`. If so, watch it."""
        cls = type(dataset)
        if not originals.inherits(dataset, base, _READERS):
            return False
        if any(hasattr(cls, name) and name not in vars(base) for name in attributes):
            return False  # A property could give something else each time.
        self._watch(vars(dataset))
        return True

    @functools.cached_property
    def _collates_by_default(self) -> bool:
        return self._collate_fn is data.default_collate and torch_data.collates_as_released()

    def _require_default_collate(self) -> None:
        if not self._collates_by_default:
            name = getattr(self._collate_fn, "__name__", type(self._collate_fn).__name__)
            changed = "a changed " * (self._collate_fn is data.default_collate)
            raise Unsupported(f"collate_fn is {changed}{name}")
