"""What a fetcher is given."""

import dataclasses
from collections.abc import Callable
from typing import Any

from shim.calls.replacer import Replacer
from shim.fastpaths.audit import AuditRecord
from shim.fastpaths.base import Storage
from shim.fastpaths.compiler import FastPath
from shim.fastpaths.race import RaceRecord
from shim.fetch import phases
from shim.fetch.loader_cache import LoaderCache
from shim.options import LastBatch
from shim.sampling.plan import BatchTask


@dataclasses.dataclass(frozen=True)
class FetchConfig:
    """How rows become a batch."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_stream: bool
    batched: bool
    mask_key: str | None  # With None, batches get no mask.
    last_batch: LastBatch
    max_skipped: int | None  # With None, a sample that raises is an error.
    ranks_in_lockstep: bool  # Other ranks count on this one to yield every batch.
    batch_size: int
    # With a size, a worker reads that many rows at a time, and returns them uncollated unless
    # they make a full batch.
    worker_chunk_size: int | None = None
    read_by_all: bool = False  # Every rank may be reading these same rows, to keep a part.
    # Workers stack as torch does without any, if batches must not depend on where they are made.
    promote_dtypes: bool = False
    fallback_reason: str | None = None  # Why no fast path is to be tried.
    keeps_dataset: bool = False  # The same copies of the dataset serve the next epoch.
    is_page_locked: bool = False  # The pool is. See Note [Nothing stays in a locked block].
    audits: AuditRecord = dataclasses.field(default_factory=AuditRecord)
    races: RaceRecord = dataclasses.field(default_factory=RaceRecord)
    replacer: Replacer | None = None  # With None, no library call is replaced.
    sends_state: bool = False  # See Note [A worker's state of the dataset].
    # A stream's own state is taken after so many of a reader's batches, and not as time allows.
    # With any such number, a map-style dataset's is taken after each batch.
    snapshot_interval: float | None = None
    seeds_stages: bool = True  # It is off for the rest of an epoch that an old release began.
    has_advice: bool = False  # An earlier epoch has shown whether a cache would apply.
    # If the report still needs a survey, these are the batches so far and their seconds.
    survey_after: tuple[int, float] | None = None
    threads: int = 1
    cache: LoaderCache | None = None
    caps_pools: bool = False  # Workers cap the thread pools of BLAS and OpenCV.

    def describe(self, task: BatchTask) -> str:
        if self.is_stream:
            return f"batch {max(task.position, 0)} of its stream"
        return (phases.samples_name if self.batched else phases.sample_name)(task.indices)

    def activity(self, phase: int, task: BatchTask | None) -> str:
        if task is None:
            return phases.activity(phase, None, "a batch")
        return phases.activity(phase, task.indices, self.describe(task))

    def fast_path(self) -> FastPath | None:
        if self.fallback_reason is not None:
            return None
        storage = Storage(self.cache.store if self.cache else None, self.threads)
        return FastPath(
            self.dataset, self.collate_fn, self.batch_size, self.audits, storage, self.races
        )
