"""What passes between the stages of the engine."""

import dataclasses
import enum
from typing import Any, Protocol

from shim.fetch.skipping import Skipped
from shim.fetch.stream_state import Mark, Place, Snapshot
from shim.sampling.plan import Job


class Kind(enum.IntEnum):
    BATCH = enum.auto()
    ROWS = enum.auto()  # The value is a list of samples, still to be collated.
    ERROR = enum.auto()  # The value is an exception.
    END = enum.auto()
    EMPTY = enum.auto()  # Every sample was skipped.


@dataclasses.dataclass(slots=True)
class StreamFacts:
    """What a stream's reader knows, beyond the batch."""

    digest: str | None = None  # Of its first rows.
    exhausted: bool = False
    uneven: bool = False  # The ranks got unequal parts of these rows.
    dropped: int = 0
    dropped_by_all: int = 0
    checksum: int = 0  # See Note [Replaying a stream].
    snapshot: Snapshot | None = None  # From just after these rows.


@dataclasses.dataclass(slots=True)
class News:
    """What only an occasional batch has to tell."""

    why_general: str | None = None  # The path from here on. Empty for the columnar one.
    slow_samples: list[tuple[float, Any]] | None = None
    worker_growth_bytes: int = 0
    notices: tuple[str, ...] = ()


@dataclasses.dataclass(slots=True)
class Outcome:
    """What came of one job."""

    kind: Kind
    value: Any = None
    rows: int = 0
    padded: int = 0
    facts: StreamFacts | None = None
    skipped: list[Skipped] | None = None
    load_seconds: float = 0.0
    collate_seconds: float = 0.0
    transfer_seconds: float = 0.0
    news: News | None = None
    # The training process fills in the rest.
    job: Job | None = None
    worker: int = 0
    mark: Mark | None = None  # Resumes a stream just after this outcome.
    # False for an error that is not its rows' doing. A resume must come to those rows again.
    counts: bool = True
    was_step: bool = False  # It is EMPTY because the caller had it before a resume.

    def told(self) -> News:
        """Return the news, to be added to."""
        self.news = self.news or News()
        return self.news

    @property
    def fingerprint(self) -> str | None:
        """Of all that this worker's stream has given so far. Only workers keep a checksum."""
        return hex(self.facts.checksum) if self.facts and self.facts.checksum else None


def place_after(place: Place, kind: Kind, facts: StreamFacts | None) -> Place:
    """Where a stream's reader is after one more job. One that raised has no `facts`."""
    if not place.active:
        return place
    if facts is None:
        return place._replace(taken=place.taken + 1)
    is_active = not (facts.exhausted or kind is Kind.END)
    return Place(place.taken + 1, facts.checksum, is_active, facts.snapshot or place.snapshot)


class Source(Protocol):
    """One epoch's outcomes, in the order of delivery. After END there is only END.

    After an interrupt, a source either goes on with nothing lost, or raises from then on.
    """

    def take(self) -> Outcome:
        """Wait for the next outcome."""

    def take_if_ready(self) -> Outcome | None:
        """Return the next outcome if that takes no waiting and runs none of the user's code."""

    def delivered(self) -> None:
        """Note that the caller has been given an outcome."""

    def close(self) -> None:
        """Give up the rest of the epoch."""


class Stage:
    """A source that works on the outcomes of another."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def take_if_ready(self) -> Outcome | None:
        return None

    def delivered(self) -> None:
        self._source.delivered()

    def close(self) -> None:
        self._source.close()
