"""From rules to a fast path: its guards, its audits, its draws and falling back."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import default_collate

from shim import interrupts
from shim.fastpaths.audit import DIFFERS, Auditor, AuditRecord, Difference
from shim.fastpaths.base import (
    Context,
    Form,
    GeneralPath,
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
from shim.sampling import generators

_NOT_RULE_FILES = ("audit", "base", "compiler", "summary", "watchlist")
# Importing a file of rules registers them.
RULE_FILES = [
    importlib.import_module(f"{__package__}.{module.name}")
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if module.name not in _NOT_RULE_FILES and not module.ispkg
]
# After so many batches in a row have fallen back, the rest of the epoch is not tried.
_MAX_FALLBACKS = 8


class FastPath:
    """One epoch's, in one process. `reason` says why the latest batch could not take it."""

    def __init__(
        self,
        dataset: object,
        collate_fn: Callable[[Any], Any],
        size: int,
        audits: AuditRecord,
        storage: Storage = Storage(),  # noqa: B008
    ) -> None:
        self._dataset = dataset
        self._collate_fn = collate_fn
        self._size = size
        self._audits = audits
        self._storage = storage
        self._fallbacks = 0
        self._generators = _Generators((dataset, collate_fn))
        self.reason = ""
        self.signature = ""
        self.is_off = False
        self.difference = ""  # Which batches may have been wrong, once an audit here has failed.
        self.context: Context | None = None
        self.gives_samples = False  # `batch` returns a list, which is still to be collated.

    def compile(
        self, indices: object, collate: Callable[[Any], Any] = default_collate, phase: Any = None
    ) -> Context | None:
        """This waits for the first batch, whose `indices` show their type. It draws nothing."""
        if self._audits.has_failed:
            self.reason = DIFFERS
            self.is_off = True
            return None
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
        general = GeneralPath(undrawn, collate, phase)
        context = Context(self._size, form, kind, general, self._storage)
        if form is Form.SAMPLES:
            kernel = rows = context.compile("dataset", self._dataset)
            if rows.schema is not form:
                raise NoGain
            context.summary.as_written.append(name_of(collate_fn))
        else:
            context.require_rule("collate_fn", collate_fn)
            rows = context.compile("dataset", self._dataset)
            kernel = context.compile("collate_fn", collate_fn, rows)
        targets = [rule.targets for rule in context.signature.rules]
        self.signature = repr((targets, rows.schema, kind, context.signature.details))
        self.context = context
        self.gives_samples = form is Form.SAMPLES
        find = self._generators.every if context.uses_rng else generators.GLOBALS.copy
        self._auditor = Auditor(self._audits, self.signature, context, kernel.run, reference, find)
        return context

    def batch(self, indices: object, allocate: Allocate, position: int) -> Any:
        """Return None if the general path must make it. That also raises any error properly."""
        context = self.context
        assert context is not None
        undo = self._generators.snapshots(context) if context.uses_rng else ()
        try:
            self._require_valid(context)
            rows = as_indices(indices, context.index_type)
            batch = self._auditor.run(rows, allocate, position)
        except BaseException as error:
            for put_back in undo:
                put_back()
            interrupts.pass_on()
            if not isinstance(error, Exception):
                raise
            self._fall_back(error)
            return None
        self.reason = ""
        self._fallbacks = 0
        return batch

    def _require_valid(self, context: Context) -> None:
        if self._audits.has_failed:  # Another worker has found a difference.
            self.is_off = True
            raise Unsupported(DIFFERS)
        if context.watchlist.is_stale():
            self.is_off = True
            raise Unsupported("the dataset changed during the epoch")

    def _fall_back(self, error: Exception) -> None:
        self._generators.forget()  # The general path may make one.
        self._fallbacks += 1
        if isinstance(error, Difference):
            self.reason = DIFFERS
            self.difference = str(error)
            self.is_off = True
        else:
            self.reason = _reason(error)
            self.is_off |= self._fallbacks == _MAX_FALLBACKS


class _Generators:
    """Those that a path which draws may move. The user's objects are searched only if need be."""

    def __init__(self, roots: object) -> None:
        self._roots = roots
        self._every: dict[str, Any] | None = None

    def every(self) -> dict[str, Any]:
        if self._every is None:
            self._every = generators.GLOBALS | generators.reachable(self._roots, "")
        return self._every

    def forget(self) -> None:
        self._every = None

    def snapshots(self, context: Context) -> list[Callable[[], object]]:
        if context.draws_from is None:
            return list(map(generators.snapshot, self.every().values()))
        return [generators.snapshot(generators.GLOBALS[name]) for name in context.draws_from]


def _reference(
    dataset: Any, collate_fn: Callable[[Any], Any], kind: IndexType, indices: Indices
) -> Any:
    in_bulk, rows = (
        getattr(dataset, "__getitems__", None),
        [as_index(i, kind) for i in indices.tolist()],
    )
    return collate_fn(in_bulk(rows) if in_bulk else [dataset[row] for row in rows])


def _undrawn(reference: Callable[[Indices], Any], held: _Generators, indices: Indices) -> Any:
    with generators.preserved(held.every()):
        return reference(indices)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"a fast path raised {error!r:.80}"
