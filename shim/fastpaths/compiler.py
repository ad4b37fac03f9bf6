"""From rules to a fast path: its guards, its first-batch check, its draws and falling back."""

import functools
import importlib
import operator
import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from shim import interrupts
from shim.fastpaths.base import Context, Indices, Unsupported, as_indices
from shim.memory.allocate import Allocate
from shim.memory.serialization import dumps
from shim.sampling import generators

RULE_FILES = [
    importlib.import_module(f"{__package__}.{module.name}")
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if module.name not in ("base", "compiler")
]
# After so many batches in a row have fallen back, the rest of the epoch is not tried.
_MAX_FALLBACKS = 8


class FastPath:
    """One epoch's, in one process. `reason` says why the latest batch could not take it."""

    def __init__(
        self, dataset: object, collate_fn: Callable[[Any], Any], size: int, checked: set[str]
    ) -> None:
        """`checked` has the signatures of the paths that have passed their first-batch check."""
        self.context = Context(size, functools.partial(_reference, dataset, collate_fn))
        self.reason, self.is_off = "", False
        self._checked, self._fallbacks = checked, 0
        try:
            if not torch.empty(0).is_cpu:
                raise Unsupported("torch's default device is not the CPU")
            rows = self.context.compile("dataset", dataset)
            self._run = self.context.compile("collate_fn", collate_fn, rows).run
        except Exception as error:
            interrupts.pass_on()
            self.reason, self.is_off, self.context.guards = _reason(error), True, []
            return
        self.signature = repr(([rule.targets for rule in self.context.rules], rows.schema))
        self._generators = dict(generators.GLOBALS)
        if self.context.uses_rng:
            self._generators |= generators.reachable((dataset, collate_fn), "")

    def is_stale(self) -> bool:
        """Whether the dataset has been given other parts, or another format, since the start."""
        for now, before in self.context.guards:
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return True
        return False

    def batch(self, indices: object, allocate: Allocate) -> Any:
        """Return None if the general path must make it. That also raises any error properly."""
        is_checked = self.signature in self._checked
        may_draw = self.context.uses_rng or not is_checked
        undo = list(map(generators.snapshot, self._generators.values())) if may_draw else ()
        try:
            if self.is_stale():
                self.is_off = True
                raise Unsupported("the dataset changed during the epoch")
            batch = (self._run if is_checked else self._check)(as_indices(indices), allocate)
        except BaseException as error:
            for put_back in undo:
                put_back()
            interrupts.pass_on()
            if not isinstance(error, Exception):
                raise
            self.reason, self._fallbacks = _reason(error), self._fallbacks + 1
            self.is_off |= self._fallbacks == _MAX_FALLBACKS
            return None
        self.reason, self._fallbacks = "", 0
        return batch

    def _check(self, indices: Indices, allocate: Allocate) -> Any:
        """Compare with the user's own code. That guards against releases that we have not seen."""
        with generators.preserved(self._generators):
            batch, states = self._run(indices, allocate), generators.states(self._generators)
        expected = self.context.reference(indices)
        if not _is_identical(batch, expected) or states != generators.states(self._generators):
            self.is_off = True
            raise Unsupported("the first batch differs from what the dataset and collate_fn give")
        self._checked.add(self.signature)
        return batch


def _reference(dataset: Any, collate_fn: Callable[[Any], Any], indices: Indices) -> Any:
    in_bulk, rows = getattr(dataset, "__getitems__", None), indices.tolist()
    return collate_fn(in_bulk(rows) if in_bulk else [dataset[row] for row in rows])


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"a gather raised {error!r:.80}"


def _is_identical(ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, Mapping):
        return _is_identical(list(ours.items()), list(theirs.items()))
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(_is_identical, ours, theirs))
    return dumps(ours) == dumps(theirs)  # This has a tensor's dtype, strides and bits.
