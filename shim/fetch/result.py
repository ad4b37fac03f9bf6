"""What passes between the stages of the engine."""

import dataclasses
import enum
from typing import Any, Protocol

from shim.fetch.skipping import Skipped
from shim.fetch.stream_state import ReaderState, Snapshot, StreamState
from shim.sampling.plan import BatchTask


class ResultKind(enum.IntEnum):
    BATCH = enum.auto()
    ROWS = enum.auto()  # The value is a list of samples, still to be collated.
    ERROR = enum.auto()  # The value is an exception.
    END = enum.auto()
    EMPTY = enum.auto()  # Every sample was skipped.


@dataclasses.dataclass(slots=True)
class StreamInfo:
    """What a stream's reader knows, beyond the batch."""

    digest: str | None = None  # Of its first rows.
    exhausted: bool = False
    uneven: bool = False  # The ranks got unequal parts of these rows.
    dropped: int = 0
    dropped_by_all: int = 0
    checksum: int = 0  # See Note [Replaying a stream].
    snapshot: Snapshot | None = None  # From just after these rows.


@dataclasses.dataclass(slots=True)
class Diagnostics:
    """What only an occasional batch has to tell."""

    fallback_reason: str | None = None  # The path from here on. Empty for the columnar one.
    slow_samples: list[tuple[float, Any]] | None = None
    worker_growth_bytes: int = 0
    notices: tuple[str, ...] = ()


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
    diagnostics: Diagnostics | None = None
    # The training process fills in the rest.
    task: BatchTask | None = None
    worker: int = 0
    mark: StreamState | None = None  # Resumes a stream just after this result.
    # False for an error that is not its rows' doing. A resume must come to those rows again.
    counts: bool = True
    was_step: bool = False  # It is EMPTY because the caller had it before a resume.

    def told(self) -> Diagnostics:
        """Return the news, to be added to."""
        self.diagnostics = self.diagnostics or Diagnostics()
        return self.diagnostics

    @property
    def fingerprint(self) -> str | None:
        """Of all that this worker's stream has given so far. Only workers keep a checksum."""
        return f"crc:{self.info.checksum:x}" if self.info and self.info.checksum else None


def place_after(place: ReaderState, kind: ResultKind, info: StreamInfo | None) -> ReaderState:
    """Where a stream's reader is after one more task. One that raised has no `info`."""
    if not place.active:
        return place
    if info is None:
        return place._replace(taken=place.taken + 1)
    is_active = not (info.exhausted or kind is ResultKind.END)
    return ReaderState(place.taken + 1, info.checksum, is_active, info.snapshot or place.snapshot)


class Source(Protocol):
    """One epoch's results, in the order of delivery. After END there is only END.

    After an interrupt, a source either goes on with nothing lost, or raises from then on.
    """

    def take(self) -> FetchResult:
        """Wait for the next result."""

    def take_if_ready(self) -> FetchResult | None:
        """Return the next result if that takes no waiting and runs none of the user's code."""

    def delivered(self) -> None:
        """Note that the caller has been given a result."""

    def close(self) -> None:
        """Give up the rest of the epoch."""


class Stage:
    """A source that works on the results of another."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def take_if_ready(self) -> FetchResult | None:
        return None

    def delivered(self) -> None:
        self._source.delivered()

    def close(self) -> None:
        self._source.close()
