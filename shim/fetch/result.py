"""What comes of a task."""

import dataclasses
import enum
import operator
from typing import Any, TypedDict

from shim.clock import NO_SHARES, Shares
from shim.fetch.skipping import Skipped
from shim.fetch.stream_state import ReaderState, Snapshot, StreamState
from shim.fetch.worker_state import WorkerState
from shim.sampling.plan import BatchTask
from shim.stats import CacheUse, HotSpot


class ResultKind(enum.IntEnum):
    BATCH = enum.auto()
    ROWS = enum.auto()  # The value is a list of samples, still to be collated.
    ERROR = enum.auto()  # The value is an exception.
    END = enum.auto()
    EMPTY = enum.auto()  # Every sample was skipped.
    NOT_READY = enum.auto()  # Only a caller that does not wait gets this.


@dataclasses.dataclass(slots=True)
class StreamInfo:
    """What a stream's reader knows, beyond the batch."""

    digest: str | None = None  # It is a digest of the stream's first rows.
    exhausted: bool = False
    uneven: bool = False  # The ranks got unequal parts of these rows.
    dropped: int = 0
    dropped_by_all: int = 0
    checksum: int = 0  # See Note [Replaying a stream].
    snapshot: Snapshot | None = None  # It was taken just after these rows.
    state_errors: tuple[str, ...] = ()  # These say why the latest attempt gave no snapshot.


class Diagnostics(TypedDict, total=False):
    """What only an occasional batch has to report."""

    fallback_reason: str  # The path from here on. Empty for a fast one.
    audit_passed: tuple[str, float]  # A fast path's signature, and how long its first audit took.
    audit_failed: str  # This says which batches may have been wrong.
    path_name: str
    path_draws: bool  # That path uses the generators.
    slow_samples: list[tuple[float, Any]]
    worker_growth_bytes: int
    only_cpu: tuple[int, int]  # This worker's affinity has just this one CPU.
    hot_spots: list[HotSpot]
    reading_share: float
    cache_use: tuple[dict[str, CacheUse], int]  # This is the batch's by kind, and the bytes held.
    cache_difference: str  # This names what failed the cache's audit.
    cache_dir_problem: tuple[str, str]  # These are the folder, and what has gone wrong with it.
    dataset_state: WorkerState  # See Note [A worker's state of the dataset].
    state_error: str  # This says why there is no such state.
    notes: dict[str, str]  # These are for the report, and the keys are their subjects.
    can_cache: bool  # These two say whether those options would apply to this path.
    can_use_threads: bool
    warnings: list[str]


@dataclasses.dataclass(slots=True)
class FetchResult:
    """What came of one task."""

    kind: ResultKind
    value: Any = None
    rows: int = 0
    padded: int = 0
    info: StreamInfo | None = None
    skipped: list[Skipped] | None = None
    load_seconds: float = 0.0
    collate_seconds: float = 0.0
    transfer_seconds: float = 0.0
    shares: Shares = NO_SHARES  # They divide up the time for loading and collating.
    diagnostics: Diagnostics | None = None
    # False for an error that is not its rows' doing. A resume must come to those rows again.
    counts: bool = True
    is_fatal: bool = False  # The error ends the epoch.
    nbytes: int = 0  # A worker's value needs this much of a block.
    # The training process fills in the rest.
    task: BatchTask | None = None  # A stream's is left out: its results are only counted.
    worker: int = 0
    stream_state: StreamState | None = None  # Resumes a stream just after this result.
    fingerprint: str | None = None  # It covers all that this worker's stream has given so far.
    was_step: bool = False  # It is EMPTY because the caller had it before a resume.

    @property
    def dataset_state(self) -> WorkerState | None:
        return self.diagnostics.get("dataset_state") if self.diagnostics else None

    def __reduce__(self) -> tuple[Any, ...]:
        return FetchResult, _FROM_A_WORKER(self)


_FROM_A_WORKER = operator.attrgetter(*FetchResult.__slots__[: FetchResult.__slots__.index("task")])


def state_error(owner: object, error: Exception) -> str:
    """Say why there is no state of `owner`. We ask before the user does, so this must not raise."""
    return f"Taking {type(owner).__name__}.state_dict() raised {error!r}"


def state_after(before: ReaderState, result: FetchResult) -> ReaderState:
    """Where a stream's reader is after one more task. One that raised has no `info`."""
    if not before.active:
        return before
    if (info := result.info) is None:
        return before._replace(taken=before.taken + 1)
    is_active = not (info.exhausted or result.kind is ResultKind.END)
    return ReaderState(before.taken + 1, info.checksum, is_active, info.snapshot or before.snapshot)
