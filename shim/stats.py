"""What a loader has done so far."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from shim.pickling import stored_as

SLOWEST = 5  # How many samples the report names.
OUTLIER_SECONDS = 0.01  # A sample that loads more quickly than this is never called an outlier.
# This is the report's note on a cache that has no room left.
FULL = "it is full, so the rest is loaded anew"
AFFINITY_NOTE = "CPU affinity"
FORMAT_NOTE = "Arrow columns"
SAMPLES_NOTE = "whole samples"  # The report says under this subject why the cache has none.


@dataclass(slots=True)
class CacheUse:
    """What the cache has done for one kind of entry, such as images."""

    hits: int = 0
    misses: int = 0
    hit_bytes: int = 0
    stored_bytes: int = 0
    unstored_bytes: int = 0  # These were worth keeping, but there was no room for them.
    stored_seconds: float = 0.0  # What was stored took this long to make.
    saved_seconds: float = 0.0

    def __add__(self, other: "CacheUse") -> "CacheUse":
        return CacheUse(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))


@dataclass(slots=True)
class HotSpot:
    """A function of the user's, a transform or a library's call, and its share of the loading."""

    name: str
    site: str  # This is a file and a line, or is empty.
    share: float

    def __str__(self) -> str:
        return f"{self.name} ({self.site})" if self.site else self.name


@dataclass(slots=True)
class Profile:
    """Where a loader's time went. Only the report reads this."""

    epochs: int = 0
    # The loop's time runs from asking for an epoch's first batch to getting its last.
    loop_seconds: float = 0.0
    startup_seconds: float = 0.0  # The time spent waiting for the first batch of each epoch.
    # The next three times are summed over all the processes.
    load_seconds: float = 0.0
    collate_seconds: float = 0.0
    transfer_seconds: float = 0.0
    idle_seconds: float = 0.0  # The part of loading and collating that used no CPU.
    helper_seconds: float = 0.0  # The CPU time of other threads during loading and collating.
    # The slowest samples, each as its seconds and its index.
    slowest: list[tuple[float, Any]] = field(default_factory=list)
    outlier_seconds: float = 0.0  # The time spent on outliers, each time that they were loaded.
    worker_growth_bytes: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    cache_kinds: dict[str, CacheUse] = field(default_factory=dict)

    # The remaining fields say how the latest batch was made.
    cache_bytes: int | None = None  # This is None if there is no cache.
    dataset_rows: int | None = None
    notes: dict[str, str] = field(default_factory=dict)  # The keys are subjects, such as options.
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
    may_draw: bool = True  # This is False on a fast path that draws no random number.
    hot_spots: list[HotSpot] | None = None  # This is None until they have been looked for.
    reading_share: float = 0.0  # This much of the work is in calls that a cache would remember.
    idle_cpus: float | None = None  # So many of this process's CPUs had nothing to do.

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """Restore a profile, with defaults for the later fields that unversioned pickles lack."""
        Profile.__init__(self, **state[1])

    def note_slow(self, samples: list[tuple[float, Any]]) -> None:
        """Merge `samples` into `slowest`, which keeps only the worst time of each index."""
        slowest_first = sorted(self.slowest + samples, key=lambda sample: -sample[0])
        worst_by_index: dict[str, tuple[float, Any]] = {}
        for sample in slowest_first:
            _, index = sample
            worst_by_index.setdefault(repr(index), sample)
        self.slowest = list(worst_by_index.values())[:SLOWEST]

    def note_cache_use(self, kinds: dict[str, CacheUse]) -> None:
        for kind, use in kinds.items():
            self.cache_hits += use.hits
            self.cache_misses += use.misses
            self.cache_kinds[kind] = self.cache_kinds.get(kind, CacheUse()) + use

    def __add__(self, other: "Profile") -> "Profile":
        """Sum the counts and times. The fields about the latest batch are taken from `other`."""
        total = Profile(**{name: getattr(other, name) for name in self.__slots__})
        times = (name for name in self.__slots__ if name.endswith("_seconds"))
        for name in ("epochs", "cache_hits", "cache_misses", *times):
            setattr(total, name, getattr(self, name) + getattr(other, name))
        kinds = self.cache_kinds | other.cache_kinds
        total.cache_kinds = {
            kind: self.cache_kinds.get(kind, CacheUse()) + other.cache_kinds.get(kind, CacheUse())
            for kind in kinds
        }
        total.note_slow(self.slowest)
        total.worker_growth_bytes = max(self.worker_growth_bytes, other.worker_growth_bytes)
        return total


@dataclass
class Stats:
    """Totals over every epoch of one loader."""

    batches: int = 0
    rows: int = 0  # This counts real rows only. Padding is counted in padded_rows.
    dropped_rows: int = 0
    padded_rows: int = 0
    skipped: list[Any] = field(default_factory=list)  # The indices of samples that raised.
    restarts: int = 0
    wait_seconds: float = 0.0
    path: str = "not started"
    # The profile is not part of the public interface.
    profile: Profile = field(default_factory=Profile, repr=False, compare=False)

    def __add__(self, other: "Stats") -> "Stats":
        names = [name for name in vars(self) if name != "path"]
        totals = {name: vars(self)[name] + vars(other)[name] for name in names}
        return Stats(**totals, path=self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = vars(self) | {"profile": dataclasses.asdict(self.profile)}
        return _restore, (fields,)


@stored_as("_stats")
def _restore(fields: dict[str, Any]) -> Stats:
    profile = Profile(**fields.pop("profile"))
    stored_kinds: dict[str, Any] = profile.cache_kinds
    profile.cache_kinds = {kind: CacheUse(**use) for kind, use in stored_kinds.items()}
    stored_spots: list[Any] | None = profile.hot_spots
    profile.hot_spots = stored_spots and [HotSpot(**spot) for spot in stored_spots]
    return Stats(profile=profile, **fields)
