"""What a loader has done so far."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from shim.pickling import stored_as

SLOWEST = 5  # How many samples the report names.
OUTLIER_SECONDS = 0.01  # No quicker sample is worth a look.
FULL = "it is full, so further samples are loaded anew"


@dataclass(slots=True)
class Profile:
    """Where the time went. Only the report reads this."""

    epochs: int = 0
    loop_seconds: float = 0.0  # From asking for an epoch's first batch to getting its last.
    startup_seconds: float = 0.0  # Spent waiting for first batches.
    # These three are summed over all the processes.
    load_seconds: float = 0.0
    collate_seconds: float = 0.0
    transfer_seconds: float = 0.0
    idle_seconds: float = 0.0  # The part of loading and collating that used no CPU.
    helper_seconds: float = 0.0  # The CPU time of other threads meanwhile.
    slowest: list[tuple[float, Any]] = field(default_factory=list)  # Seconds and index.
    outlier_seconds: float = 0.0  # Spent on such samples, each time that they were loaded.
    worker_growth_bytes: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    # How the latest batch was made.
    cache_bytes: int | None = None  # None: there is no cache.
    notes: dict[str, str] = field(default_factory=dict)  # By subject, such as an option.
    threads: int = 1
    can_cache: bool = False
    can_use_threads: bool = False
    are_pools_capped: bool = False
    is_seeded: bool = False
    can_hand_out: bool = False  # With a seed, work would go to whichever worker is free.
    can_enlarge_cache: bool = False
    is_fast: bool = False
    workers: int = 0
    is_auto: bool = False
    is_persistent: bool = False
    is_stream: bool = False
    is_columnar: bool = False

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """The unversioned pickles lack later fields."""
        Profile.__init__(self, **state[1])

    def note_slow(self, samples: list[tuple[float, Any]]) -> None:
        ranked = sorted(self.slowest + samples, key=lambda sample: -sample[0])
        worst: dict[str, tuple[float, Any]] = {}
        for sample in ranked:
            worst.setdefault(repr(sample[1]), sample)
        self.slowest = list(worst.values())[:SLOWEST]

    def __add__(self, other: "Profile") -> "Profile":
        total = Profile(**{name: getattr(other, name) for name in self.__slots__})
        times = (name for name in self.__slots__ if name.endswith("_seconds"))
        for name in ("epochs", "cache_hits", "cache_misses", *times):
            setattr(total, name, getattr(self, name) + getattr(other, name))
        total.note_slow(self.slowest)
        total.worker_growth_bytes = max(self.worker_growth_bytes, other.worker_growth_bytes)
        return total


@dataclass
class Stats:
    """Totals over every epoch of one loader."""

    batches: int = 0
    rows: int = 0  # Real rows: padding is counted in padded_rows alone.
    dropped_rows: int = 0
    padded_rows: int = 0
    skipped: list[Any] = field(default_factory=list)  # The indices of samples that raised.
    restarts: int = 0
    wait_seconds: float = 0.0
    path: str = "not started"
    profile: Profile = field(default_factory=Profile, repr=False, compare=False)  # Private.

    def __add__(self, other: "Stats") -> "Stats":
        mine = {name: value for name, value in vars(self).items() if name != "path"}
        return Stats(**{name: mine[name] + vars(other)[name] for name in mine}, path=self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (vars(self) | {"profile": dataclasses.asdict(self.profile)},)


@stored_as("_stats")
def _restore(fields: dict[str, Any]) -> Stats:
    return Stats(profile=Profile(**fields.pop("profile")), **fields)
