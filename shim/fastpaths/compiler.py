"""Compiling rules into a fast path, and running it with its guards, audits and fallbacks."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import default_collate

from shim import interrupts
from shim.fastpaths import race
from shim.fastpaths.audit import DIFFERS, Auditor, AuditRecord, Difference, Generators
from shim.fastpaths.base import (
    Context,
    Form,
    GeneralPath,
    IndexType,
    Indices,
    NoGain,
    PhaseCell,
    Storage,
    Unsupported,
    as_index,
    as_indices,
    index_type_of,
    name_of,
)
from shim.memory.allocate import Allocate, no_memory
from shim.sampling import generators

_NOT_RULE_FILES = ("audit", "base", "compiler", "race", "summary", "watchlist")
# Importing a file of rules registers them.
RULE_FILES = [
    importlib.import_module(f"{__package__}.{module.name}")
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if module.name not in _NOT_RULE_FILES and not module.ispkg
]
# After so many batches in a row have fallen back, the rest of the epoch is not tried.
_MAX_FALLBACKS = 8


class _Slower(Unsupported):
    """The path has lost its race against the user's own code."""


class FastPath:
    """The fast path of one dataset and collate_fn, for one epoch in one process."""

    def __init__(
        self,
        dataset: object,
        collate_fn: Callable[[Any], Any],
        size: int,
        audits: AuditRecord,
        storage: Storage = Storage(),  # noqa: B008
        races: race.RaceRecord | None = None,
    ) -> None:
        self._races = races or race.RaceRecord()
        self._dataset = dataset
        self._collate_fn = collate_fn
        self._size = size
        self._audits = audits
        self._storage = storage
        self._fallbacks = 0
        self._generators = _ReachableGenerators((dataset, collate_fn))
        self.reason = ""  # This says why the latest batch could not take the path.
        self.signature = ""
        self.is_off = False
        # Once an audit in this process has failed, this says which batches may have been wrong.
        self.difference = ""
        self.context: Context | None = None
        self.gives_samples = False  # If so, `batch` returns a list that is still to be collated.

    def compile(
        self,
        indices: object,
        collate: Callable[[Any], Any] = default_collate,
        phase: PhaseCell | None = None,
    ) -> Context | None:
        """Compile the path, without drawing any random number. Return None if there is no path.

        Args:
            indices: The first batch's indices, which show what type of index the sampler gives.
            collate: The fetcher's way to collate samples.
            phase: Where the fetcher notes which sample is being loaded.
        """
        self.reason = DIFFERS if self._audits.has_failed else self._races.recent_refusal()
        if not self.reason:
            started = perf_counter()
            self._search(indices, collate, [0] if phase is None else phase)
            self._races.note_search(started, self.reason)
        self.is_off = bool(self.reason)
        return self.context

    def _search(self, indices: object, collate: Callable[[Any], Any], phase: PhaseCell) -> None:
        """Set either `context` or `reason`."""
        best_form = Form.COLUMNS if self._collate_fn is default_collate else Form.RECORDS
        reasons: list[str] = []
        is_collator_unknown = False
        for form in (best_form, Form.SAMPLES):
            try:
                self._compile(form, indices, collate, phase)
                return
            except _Slower:
                self.reason = race.SLOWER
                return
            except Exception as error:
                interrupts.pass_on()
                # If the first reason was only the collate_fn, the dataset may have one of its own.
                is_datasets_reason = is_collator_unknown and not isinstance(error, NoGain)
                if not reasons or is_datasets_reason:
                    reasons.append(_reason_for(error))
                is_collator_unknown = getattr(error, "subject", None) is self._collate_fn
        self.reason = ", and ".join(reasons)

    def _compile(
        self, form: Form, indices: object, collate: Callable[[Any], Any], phase: PhaseCell
    ) -> None:
        if not torch.empty(0).is_cpu:
            raise Unsupported("torch's default device is not the CPU")
        index_type = index_type_of(indices)
        collate_fn = self._collate_fn
        reference_collate = list if form is Form.SAMPLES else collate_fn
        reference = functools.partial(
            _reference_batch, self._dataset, reference_collate, index_type
        )
        restoring_reference = functools.partial(_call_and_undo_draws, reference, self._generators)
        general = GeneralPath(restoring_reference, collate, phase)
        context = Context(self._size, form, index_type, general, self._storage)

        if form is Form.SAMPLES:
            rows = context.compile("dataset", self._dataset)
            if rows.schema is not form:
                raise NoGain
            kernel = rows
            context.summary.as_written.append(name_of(collate_fn))
        else:
            context.require_rule("collate_fn", collate_fn)
            rows = context.compile("dataset", self._dataset)
            kernel = context.compile("collate_fn", collate_fn, rows)

        targets = [rule.targets for rule in context.signature.rules]
        self.signature = repr((targets, rows.schema, index_type, context.signature.details))
        if self.signature in self._races.slower:
            raise _Slower
        self.context = context
        self.gives_samples = form is Form.SAMPLES
        find_generators = self._generators.find if context.uses_rng else generators.GLOBALS.copy
        self._auditor = Auditor(
            self._audits, self.signature, context, kernel.run, reference, find_generators
        )

    def batch(self, indices: object, allocate: Allocate, position: int) -> Any:
        """Return the batch, or None if the general path must make it.

        No error is raised for a bad row here. The general path raises it, as torch would.
        """
        context = self.context
        assert context is not None
        snapshots = self._generators.snapshots(context) if context.uses_rng else ()
        try:
            self._require_valid(context)
            rows = as_indices(indices, context.index_type)
            batches = self._races.batches
            batches[self.signature] += 1
            if batches[self.signature] == race.RACE_AFTER_BATCHES:
                self._race(context, indices)
            batch = self._auditor.run(rows, allocate, position)
        except BaseException as error:
            for restore in snapshots:
                restore()
            interrupts.pass_on()
            if not isinstance(error, Exception):
                raise
            self._fall_back(error)
            return None
        self.reason = ""
        self._fallbacks = 0
        return batch

    def _race(self, context: Context, indices: object) -> None:
        """Raise if the user's own code is faster. The race leaves no trace in the generators."""
        if context.uses_cache or context.threads is not None:
            return  # Such a path saves reading files, which a repeated batch would not show.
        auditor = self._auditor
        rows = as_indices(indices, context.index_type)

        def path() -> None:
            self._require_valid(context)
            auditor.fast(as_indices(indices, context.index_type), no_memory)

        with generators.preserved(self._generators.find() if context.uses_rng else {}):
            is_slower = race.is_slower(path, functools.partial(auditor.reference, rows))
        if is_slower:
            self._races.slower.add(self.signature)
            self.is_off = True
            raise _Slower(race.SLOWER)

    def _require_valid(self, context: Context) -> None:
        if self._audits.has_failed:  # Another worker has found a difference.
            self.is_off = True
            raise Unsupported(DIFFERS)
        if context.watchlist.is_stale():
            self.is_off = True
            raise Unsupported("the dataset changed during the epoch")

    def _fall_back(self, error: Exception) -> None:
        self._generators.forget()  # The general path may create a new generator.
        self._fallbacks += 1
        if isinstance(error, Difference):
            self.reason = DIFFERS
            self.difference = str(error)
            self.is_off = True
        else:
            self.reason = _reason_for(error)
            if self._fallbacks == _MAX_FALLBACKS:
                self.is_off = True


class _ReachableGenerators:
    """The generators that a path may draw from: the global ones, and those in the user's objects.

    The user's objects are searched only when the answer is needed.
    """

    def __init__(self, roots: object) -> None:
        self._roots = roots
        self._found: Generators | None = None

    def find(self) -> Generators:
        if self._found is None:
            self._found = generators.GLOBALS | generators.reachable(self._roots, "")
        return self._found

    def forget(self) -> None:
        self._found = None

    def snapshots(self, context: Context) -> list[Callable[[], object]]:
        """Return a function for each generator that the path uses, which restores its state."""
        if context.draws_from is None:
            return list(map(generators.snapshot, self.find().values()))
        return [generators.snapshot(generators.GLOBALS[name]) for name in context.draws_from]


def _reference_batch(
    dataset: Any, collate_fn: Callable[[Any], Any], index_type: IndexType, indices: Indices
) -> Any:
    """Make a batch with the user's own code, as torch's fetcher does."""
    read_in_bulk = getattr(dataset, "__getitems__", None)
    rows = [as_index(index, index_type) for index in indices.tolist()]
    if read_in_bulk:
        return collate_fn(read_in_bulk(rows))
    return collate_fn([dataset[row] for row in rows])


def _call_and_undo_draws(
    make_batch: Callable[[Indices], Any], reachable: _ReachableGenerators, indices: Indices
) -> Any:
    with generators.preserved(reachable.find()):
        return make_batch(indices)


def _reason_for(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    return f"a fast path raised {error!r:.80}"
