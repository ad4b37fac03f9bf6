"""From rules to a fast path: its guards, its first-batch check, its draws and falling back."""

import functools
import importlib
import pkgutil
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import default_collate

from shim import interrupts
from shim.fastpaths.base import (
    Context,
    Form,
    IndexType,
    Indices,
    NoGain,
    Storage,
    Unsupported,
    as_index,
    as_indices,
    index_type_of,
    name_of,
)
from shim.memory.allocate import Allocate
from shim.memory.serialization import dumps
from shim.sampling import generators

RULE_FILES = [
    importlib.import_module(f"{__package__}.{module.name}")
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if module.name not in ("base", "compiler") and not module.ispkg
]
# After so many batches in a row have fallen back, the rest of the epoch is not tried.
_MAX_FALLBACKS = 8
_NUMBERS = {bool, int, float}  # A list of these is compared at one go.
_DIFFERS = "the first batch differs from what the dataset and collate_fn give"


class FastPath:
    """One epoch's, in one process. `reason` says why the latest batch could not take it."""

    def __init__(
        self,
        dataset: object,
        collate_fn: Callable[[Any], Any],
        size: int,
        checked: set[str],
        storage: Storage = Storage(),  # noqa: B008
    ) -> None:
        """`checked` has the signatures of the paths that have passed their first-batch check."""
        self._dataset, self._collate_fn, self._size = dataset, collate_fn, size
        self._checked, self._storage = checked, storage
        self.reason, self.signature, self.is_off, self._fallbacks = "", "", False, 0
        self.context: Context | None = None
        self.gives_samples = False  # `batch` returns a list, which is still to be collated.
        self._generators: dict[str, Any] = dict(generators.GLOBALS)
        self._has_generators = False  # Those of the user's objects are among them.

    def compile(
        self, indices: object, collate: Callable[[Any], Any] = default_collate, phase: Any = None
    ) -> Context | None:
        """This waits for the first batch, whose `indices` show their type. It draws nothing."""
        form = Form.COLUMNS if self._collate_fn is default_collate else Form.RECORDS
        errors: list[str] = []
        is_collators = False  # If so, the dataset may have a reason of its own.
        for each in (form, Form.SAMPLES):
            try:
                return self._compile(each, indices, collate, [0] if phase is None else phase)
            except Exception as error:
                interrupts.pass_on()
                is_news = not errors or (is_collators and not isinstance(error, NoGain))
                is_collators = getattr(error, "subject", None) is self._collate_fn
                errors += [_reason(error)] * is_news
        self.reason, self.is_off = ", and ".join(errors), True
        return None

    def _compile(
        self, form: Form, indices: object, collate: Callable[[Any], Any], phase: Any
    ) -> Context:
        if not torch.empty(0).is_cpu:
            raise Unsupported("torch's default device is not the CPU")
        kind, collate_fn = index_type_of(indices), self._collate_fn
        reference = functools.partial(
            _reference, self._dataset, list if form is Form.SAMPLES else collate_fn, kind
        )
        undrawn = functools.partial(_undrawn, reference, self._generators)
        context = Context(self._size, form, kind, undrawn, collate, phase, self._storage)
        if form is Form.SAMPLES:
            kernel = rows = context.compile("dataset", self._dataset)
            if rows.schema is not form:
                raise NoGain
            context.as_written.append(name_of(collate_fn))
        else:
            context.require_rule("collate_fn", collate_fn)
            rows = context.compile("dataset", self._dataset)
            kernel = context.compile("collate_fn", collate_fn, rows)
        targets = [rule.targets for rule in context.rules]
        self.signature = repr((targets, rows.schema, kind, context.signature))
        self.context, self._run, self._reference = context, kernel.run, reference
        self.gives_samples = form is Form.SAMPLES
        if not context.uses_rng and threading.active_count() > 1:
            self._generators.clear()  # Another thread's draws are not to be compared, or undone.
        return context

    def batch(self, indices: object, allocate: Allocate) -> Any:
        """Return None if the general path must make it. That also raises any error properly."""
        context, is_checked = self.context, self.signature in self._checked
        assert context is not None
        if is_checked and context.draws_from is not None:
            self._generators = {name: generators.GLOBALS[name] for name in context.draws_from}
        elif context.uses_rng and not self._has_generators:
            self._generators |= generators.reachable((self._dataset, self._collate_fn), "")
            self._has_generators = True
        may_draw = context.uses_rng or not is_checked
        undo = list(map(generators.snapshot, self._generators.values())) if may_draw else ()
        try:
            self._require_unchanged(context)
            rows = as_indices(indices, context.index_type)
            batch = (self._run if is_checked else self._check)(rows, allocate)
        except BaseException as error:
            for put_back in undo:
                put_back()
            interrupts.pass_on()
            if not isinstance(error, Exception):
                raise
            self.reason, self._fallbacks = _reason(error), self._fallbacks + 1
            self.is_off |= self._fallbacks == _MAX_FALLBACKS
            self._has_generators = False  # The general path may make one.
            return None
        self.reason, self._fallbacks = "", 0
        return batch

    def _require_unchanged(self, context: Context) -> None:
        if context.is_stale():
            self.is_off = True
            raise Unsupported("the dataset changed during the epoch")

    def _check(self, indices: Indices, allocate: Allocate) -> Any:
        """Compare with the user's own code. That guards against releases that we have not seen."""
        with generators.preserved(self._generators):
            batch, states = self._run(indices, allocate), generators.states(self._generators)
        expected = self._reference(indices)
        if not _is_identical(batch, expected) or states != generators.states(self._generators):
            self.is_off = True
            raise Unsupported(_DIFFERS)
        self._checked.add(self.signature)
        return batch


def _reference(
    dataset: Any, collate_fn: Callable[[Any], Any], kind: IndexType, indices: Indices
) -> Any:
    in_bulk, rows = (
        getattr(dataset, "__getitems__", None),
        [as_index(i, kind) for i in indices.tolist()],
    )
    return collate_fn(in_bulk(rows) if in_bulk else [dataset[row] for row in rows])


def _undrawn(reference: Callable[[Indices], Any], held: dict[str, Any], indices: Indices) -> Any:
    with generators.preserved(held):
        return reference(indices)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"a fast path raised {error!r:.80}"


def _is_identical(ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, Mapping):
        return _is_identical(list(ours.items()), list(theirs.items()))
    if isinstance(ours, list | tuple) and not _NUMBERS.issuperset(map(type, ours)):
        return len(ours) == len(theirs) and all(map(_is_identical, ours, theirs))
    return dumps(ours) == dumps(theirs)  # This has a tensor's dtype, strides and bits.
