"""The option `cache` on the general path, which keeps the samples that drew no random number."""

import numbers
import random
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from shim import interrupts, introspection
from shim.fetch.changes import DatasetWatch
from shim.fetch.samples import SampleReader
from shim.memory import samples
from shim.memory.arena import Bytes
from shim.memory.cache import SharedCache
from shim.memory.serialization import aligned_copy
from shim.patches import stdlib_random
from shim.sampling import generators

# Randomness or a change that we cannot see shows if a sample is loaded again and compared. In each
# epoch, each process makes one such check for this many entries of the cache, up to a limit.
_ENTRIES_PER_CHECK = 128
_MAX_CHECKS = 8
# Code that has one of these names may draw without moving any generator, and gets the most checks.
_SOURCES_OF_SEEDS = {
    "seed",
    "initial_seed",
    "spawn",
    "get_worker_info",
    "urandom",
    "getpid",
    "uuid4",
}
_MISSING = object()
_DIFFERS = "a sample was not the same when it was loaded again"


class LoaderCache:
    """A loader's cache, and which version of its dataset this process holds.

    A worker's copy keeps the version from when it started, as its dataset does.
    """

    def __init__(self, memory: SharedCache, version: int = 0) -> None:
        self.memory = memory
        self.version = version
        self.watch: DatasetWatch | None = None
        # If there are workers, a change to shared memory may be theirs and not the caller's.
        self.has_workers = False

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderCache, (self.memory, self.version)

    def refresh(self, dataset: object) -> str | None:
        """Begin a new version if the dataset has changed, and return the path of the change.

        The training process calls this before anything is loaded.
        """
        watch = self.watch
        if watch is None:
            change = None
        elif watch.dataset is dataset:
            change = watch.change() or watch.change_in_data()
        else:
            change = "dataset"
        if watch is None or change:
            self.version += 1
            self.watch = None  # If the walk is interrupted, the next call starts it again.
            watch = DatasetWatch(dataset)
            watch.change_in_data()  # The first call records the checksums.
            self.watch = watch
        return change

    def end_epoch(self) -> None:
        if self.watch is not None:
            self.watch.end_epoch(self.has_workers)


class CachedReader:
    """Wraps a `SampleReader` for one epoch. `version` is that of the training process's dataset."""

    def __init__(
        self, reader: SampleReader, cache: LoaderCache, version: int, is_inline: bool
    ) -> None:
        self._reader = reader
        self._memory = cache.memory
        self.note = ""  # The report shows this.
        self.warnings: list[str] = []  # The fetcher removes these as it passes them on.
        self.claim = cache.memory.claim("samples", version, cache.version)
        self._is_inline = is_inline
        self._watch = cache.watch if is_inline else None
        self._checks_left = min(self._memory.entries // _ENTRIES_PER_CHECK, _MAX_CHECKS)
        if introspection.names_any(reader.dataset, _SOURCES_OF_SEEDS):
            self._checks_left = _MAX_CHECKS
        self._is_off = False
        # This is set once samples that were read in bulk are seen not to depend on their batch.
        self._are_independent = False

    def read(self, indices: Any) -> Any:
        """Return what `SampleReader.read` would, with the samples that the cache has from there."""
        reader = self._reader
        memory = self._memory
        if self._is_inline and not self._is_off and self._watch:
            path = self._watch.change()
            if path:
                why = f"it was not used for the rest of an epoch, since {path} had changed"
                self._turn_off(why)
        if memory.is_refused:
            self._turn_off(f"it is off, since {_DIFFERS}")
        rows = list(indices) if reader.is_batched else [indices]
        keys = list(map(_key, rows))
        if None in keys:
            self._turn_off("it is not used, since the indices are not ints, strings or tuples")
        if self._is_off:
            memory.misses += len(rows)
            return reader.read(indices)
        found = [self.claim.get(key or b"") for key in keys]
        copies = [None if data is None else aligned_copy(data) for data in found]
        if not self.claim.is_current:
            copies = [None] * len(rows)
        batch = [_MISSING if copy is None else _unpacked(copy) for copy in copies]
        hits = [place for place, sample in enumerate(batch) if sample is not _MISSING]
        if hits and self._checks_left and not self._spot_check(rows, copies, hits):
            return self.read(indices)
        memory.hits += len(hits)
        memory.misses += len(rows) - len(hits)
        if len(hits) < len(rows):
            batch = self._load_missing(indices, rows, batch)
        return batch if reader.is_batched else batch[0]

    def _turn_off(self, why: str) -> None:
        self._is_off = True
        self.note = why

    def _load_missing(self, indices: Any, rows: list[object], batch: list[Any]) -> Any:
        """Load the samples that `batch` lacks, and store those that drew no random number."""
        places = [place for place, sample in enumerate(batch) if sample is _MISSING]
        if self._watch is None:
            self._watch = DatasetWatch(self._reader.dataset)
        watch = self._watch
        held = watch.generators
        with stdlib_random.counting_entropy() as entropy:
            may_store = self.claim.has_room
            watched = [*generators.GLOBALS.values(), *held.values()] if may_store else []
            # Each mark is the state of all randomness. Nothing was drawn between two equal marks.
            marks: list[object] = []

            def mark() -> None:
                marks.append((generators.marks(watched), entropy()))

            try:
                mark()
                loaded = self._reader.read_some(indices, rows, places, mark)
                mark()
            finally:
                watch.accept()
        if type(loaded) is not list or len(loaded) != len(places):
            self._turn_off("it is not used, since __getitems__ does not return a list of samples")
            return loaded if len(places) == len(rows) else self._reader.read(indices)
        for place, sample in zip(places, loaded, strict=True):
            batch[place] = sample
        new_generators = {*map(id, watch.generators.values())} - {*map(id, held.values())}
        is_each_marked = len(marks) == len(places) + 2
        if new_generators:
            without_draws = []  # A generator that was made just now has drawn unseen.
        elif is_each_marked:
            without_draws = [place for n, place in enumerate(places) if marks[n] == marks[n + 1]]
        elif marks[0] == marks[-1]:
            without_draws = places
        else:
            without_draws = []
        if may_store and len(without_draws) < len(places):
            self.note = "samples that draw random numbers are loaded anew"
        if may_store and without_draws:
            self._store({_key(rows[place]): (rows[place], batch[place]) for place in without_draws})
        return batch

    def _store(self, loaded: dict[Any, tuple[object, object]]) -> None:
        """Put samples into the cache. `loaded` has the index and the sample for each key."""
        entries = {}
        for key, (_, sample) in loaded.items():
            try:
                entries[key] = samples.packed(sample)
            except Exception as error:
                interrupts.pass_on()
                self.note = f"samples that cannot be pickled are loaded anew ({error})"
        if self._reader.reads_in_bulk and not self._are_independent and len(entries) > 1:
            # A `__getitems__` may pad each sample to the longest in its batch.
            matches = (self._loads_same(loaded[key][0], parts) for key, parts in entries.items())
            if not all(matches):
                self._refuse()
                return
            self._are_independent = True
        for key, parts in entries.items():
            if self.claim.has_room:
                self.claim.put(key, parts)

    def _spot_check(self, rows: list[object], copies: list[Any], hits: list[int]) -> bool:
        """Load some cached samples again, and return whether the cache can still be used."""
        # The choice is random, so that unshuffled epochs do not all check the same rows.
        count = min(self._checks_left, len(hits))
        chosen = random.Random(perf_counter()).sample(hits, count)
        self._checks_left -= count
        if not all(self._loads_same(rows[place], [copies[place]]) for place in chosen):
            self._refuse()
        return not self._is_off

    def _loads_same(self, index: object, parts: Sequence[Any]) -> bool:
        """Whether the dataset gives the sample that is packed in `parts`. No generator moves."""
        stored = b"".join(parts)
        if self._watch is None:
            self._watch = DatasetWatch(self._reader.dataset)
        watch = self._watch
        try:
            with generators.preserved(generators.GLOBALS | watch.generators):
                sample = self._reader.read_one(index)
                return b"".join(samples.packed(sample)) == stored
        except Exception:
            interrupts.pass_on()
            return True  # Storage may be down for a moment, which says nothing of the sample.
        finally:
            watch.accept()

    def _refuse(self) -> None:
        """Turn the cache off in every process, because a sample did not load the same again."""
        self._memory.refuse()
        self._turn_off(f"it is off, since {_DIFFERS}")
        self.warnings.append(
            f"The cache is off, since {_DIFFERS}. The dataset has randomness that cannot be "
            "seen, or a sample depends on its batch, its worker, or a file that has changed. "
            "Some earlier batches may have repeated stale samples. Use cache=False."
        )


def _key(index: object) -> bytes | None:
    """Return the cache's key for an index, or None if its `repr` may not identify it."""
    parts = index if type(index) is tuple else (index,)
    is_plain = all(isinstance(part, numbers.Integral | str) for part in parts)
    return ascii(index).encode() if is_plain else None


def _unpacked(copy: Bytes) -> object:
    try:
        return samples.unpacked(copy)
    except Exception:
        interrupts.pass_on()
        return _MISSING
