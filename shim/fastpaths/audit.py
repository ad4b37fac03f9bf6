"""Comparing a fast path with the user's own code, in every epoch.

Note [Audits]
A path's first batch is made both ways before it is delivered. That guards against releases of
other libraries that we have not seen. After that there are two audits, each with its own budget:

- A few neighbouring rows of a batch are made again, both ways. This is cheap, so it is done for
  each epoch's first batch in each process, and often after that.
- A whole batch is made both ways, and the very one that is compared is delivered. This is rare,
  but it also finds a fault that only a full batch has.

Neither audit changes a random draw. A difference turns the path off for the life of the loader.
"""

import contextlib
import copy
import dataclasses
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import Any

from shim import interrupts
from shim.budget import Budget
from shim.fastpaths.base import Context, Indices, Unsupported
from shim.memory.allocate import Allocate, no_memory
from shim.memory.serialization import dumps
from shim.sampling import generators

Generators = dict[str, Any]  # Random generators of any library, by name.

DIFFERS = "an audit found that the fast path differs from the dataset and collate_fn"
# Each of the two audits may take this share of the path's own time.
_SHARE = 0.008
# An audit of a few rows takes as many as the user's code makes in this time, and at least one.
_FEW_ROWS_SECONDS = 0.00025
_NUMBERS = {bool, int, float}  # A list of only these types is compared in one call.


@dataclasses.dataclass
class AuditRecord:
    """What a loader's audits have found. Each worker has a copy, and reports what it adds."""

    # This maps each path's signature to the seconds that the audit of its first batch took.
    passed: dict[str, float] = dataclasses.field(default_factory=dict)
    has_failed: bool = False
    # This budget outlives an epoch, since it may take many to earn the audit of a whole batch.
    whole_batches: Budget = dataclasses.field(default_factory=lambda: Budget(_SHARE))

    def note_passed(self, signature: str, seconds: float) -> None:
        if signature not in self.passed:
            self.passed[signature] = seconds
            self.whole_batches.charge(seconds)


class Difference(Exception):
    """An audit has failed. The message says which batches may have been wrong."""


@dataclasses.dataclass
class Auditor:
    """Runs one path for one epoch in one process, and audits it. See Note [Audits]."""

    record: AuditRecord
    signature: str
    context: Context
    fast: Callable[[Indices, Allocate], Any]
    reference: Callable[[Indices], Any]
    find_generators: Callable[[], Generators]

    def __post_init__(self) -> None:
        self._few_rows = Budget(_SHARE)
        self._passed_at: int | None = None  # The position of the last batch that passed.
        self._has_run = self.signature in self.record.passed
        self._offsets = random.Random(0)

    def run(self, indices: Indices, allocate: Allocate, position: int) -> Any:
        """Return the path's batch, or raise `Difference`."""
        whole_batches = self.record.whole_batches
        few_rows = self._few_rows
        if whole_batches.seconds_left <= 0 or not self._has_run:
            return self._audit_whole_batch(indices, allocate, position)
        if few_rows.seconds_left <= 0:
            self._audit_few_rows(indices, position)
        started = perf_counter()
        batch = self.fast(indices, allocate)
        seconds = perf_counter() - started
        whole_batches.seconds_left -= seconds
        few_rows.seconds_left -= seconds
        return batch

    def _audit_whole_batch(self, indices: Indices, allocate: Allocate, position: int) -> Any:
        started = perf_counter()
        try:
            batch = self._audit(indices, allocate, position, self._generators_to_compare())
        finally:
            seconds = perf_counter() - started
            self.record.whole_batches.charge(seconds)
        self.record.note_passed(self.signature, seconds)
        self._few_rows.charge(seconds / len(indices))
        self._has_run = True
        return batch

    def _audit_few_rows(self, indices: Indices, position: int) -> None:
        started = perf_counter()
        share = _FEW_ROWS_SECONDS / self.record.passed[self.signature]
        affordable = int(share * len(indices))
        count = min(max(affordable, 1), len(indices))
        offset = self._offsets.randint(0, len(indices) - count)
        try:
            held = self._generators_to_compare()
            with generators.preserved(held), self._cache_counts_preserved():
                self._audit(indices[offset : offset + count], no_memory, position, held)
        except Difference:
            raise
        except Exception:
            # The path cannot make these rows. If that holds for the whole batch, it falls back.
            interrupts.pass_on()
        self._few_rows.charge(perf_counter() - started)

    def _audit(self, indices: Indices, allocate: Allocate, position: int, held: Generators) -> Any:
        """Make the rows both ways, and return the path's batch or raise `Difference`.

        After an audit that passes, the `held` generators are as the path alone would leave them.
        """
        with generators.preserved(held):
            batch = self.fast(indices, allocate)
            ours = batch, generators.marks(held.values())
            states_after = [generators.snapshot(generator) for generator in held.values()]
        theirs = self._reference_outcome(indices, held)
        if _is_identical(ours, theirs):
            self._passed_at = position
        else:
            self._rule_out_other_threads(indices, held)
            self.record.has_failed = True
            raise Difference(self._describe_affected_batches(position))
        for restore in states_after:
            restore()
        return batch

    def _reference_outcome(self, indices: Indices, held: Generators) -> object:
        """Return the batch from the user's code, and the state in which it leaves the generators.

        If that code raises, return the type of its error.
        """
        with generators.preserved(held):
            try:
                return self.reference(indices), generators.marks(held.values())
            except Exception as error:
                interrupts.pass_on()
                return type(error)

    def _generators_to_compare(self) -> Generators:
        if not self.context.uses_rng and threading.active_count() > 1:
            return {}  # Another thread's draws are not to be compared, or undone.
        return self.find_generators()

    def _rule_out_other_threads(self, indices: Indices, held: Generators) -> None:
        """Raise `Unsupported` if another thread's draws may explain a difference.

        If another thread draws from the same generators, no two runs need be alike.
        """
        if not self.context.uses_rng or threading.active_count() == 1:
            return
        theirs = self._reference_outcome(indices, held)
        with generators.preserved(held):
            ours = self.fast(indices, no_memory), generators.marks(held.values())
        if not _is_identical(ours, theirs):
            theirs_again = self._reference_outcome(indices, held)
            if _is_identical(theirs, theirs_again):
                return  # The user's code repeats itself, so the difference is real.
        raise Unsupported("another thread draws random numbers, so no audit is possible")

    @contextlib.contextmanager
    def _cache_counts_preserved(self) -> Iterator[None]:
        """Keep rows that are made only for an audit out of the cache's hits and misses."""
        cache = self.context.storage.cache
        if cache is None:
            yield
            return
        counted = copy.deepcopy(cache.use)
        try:
            yield
        finally:
            for kind, use in cache.use.items():
                before = counted[kind]
                use.hits = before.hits
                use.misses = before.misses

    def _describe_affected_batches(self, position: int) -> str:
        found = f"Batch {position} of this epoch showed it, and was made by your own code instead."
        if not self._has_run:
            return f"{found} No batch before it had taken the path."
        if self._passed_at is None:
            return (
                f"{found} Batches from late in the last epoch may have been wrong, and earlier "
                "ones if only some rows differ."
            )
        return (
            f"{found} The last audit that passed was of rows of batch {self._passed_at}. Batches "
            "from there on may have been wrong, and earlier ones if only some rows differ."
        )


def _is_identical(ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, Mapping):
        return _is_identical(list(ours.items()), list(theirs.items()))
    if isinstance(ours, list | tuple) and not _NUMBERS.issuperset(map(type, ours)):
        return len(ours) == len(theirs) and all(map(_is_identical, ours, theirs))
    return dumps(ours) == dumps(theirs)  # A tensor's pickle has its dtype, strides and bits.
