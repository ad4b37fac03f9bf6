"""The option `cache` on the general path: whole samples that drew no random number."""

import numbers
import random
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from shim import interrupts, introspection
from shim.fetch.changes import DatasetWatch
from shim.fetch.samples import SampleReader
from shim.memory import samples
from shim.memory.cache import SharedCache
from shim.memory.serialization import aligned_copy
from shim.patches import stdlib_random
from shim.sampling import generators

# Randomness or a change that we cannot see shows if a sample is loaded again and compared. In each
# epoch, each process does that for one in so many entries, up to a limit.
_ENTRIES_FOR_A_CHECK, _MOST_CHECKS = 128, 8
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
        self.memory, self.version = memory, version
        self.watch: DatasetWatch | None = None
        self.has_workers = False  # They, and not the caller, may be changing shared memory.

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderCache, (self.memory, self.version)

    def refresh(self, dataset: object) -> str | None:
        """Return what has changed. This is for the training process, before anything is loaded."""
        watch = self.watch
        change = None
        if watch is not None:
            is_same = watch.dataset is dataset
            change = (watch.change() or watch.change_in_data()) if is_same else "dataset"
        if watch is None or change:
            self.version, self.watch = self.version + 1, None
            (watch := DatasetWatch(dataset)).change_in_data()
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
        self._reader, self._memory = reader, cache.memory
        self.note = ""  # For the report.
        self.warnings: list[str] = []  # Until somebody takes them.
        self.claim = cache.memory.claim("samples", version, cache.version)
        self._is_inline, self._watch = is_inline, cache.watch if is_inline else None
        self._checks = min(self._memory.entries // _ENTRIES_FOR_A_CHECK, _MOST_CHECKS)
        if introspection.names_any(reader.dataset, _SOURCES_OF_SEEDS):
            self._checks = _MOST_CHECKS
        self._is_off = self._are_independent = False

    def read(self, indices: Any) -> Any:
        reader, memory = self._reader, self._memory
        if self._is_inline and not self._is_off and self._watch and (path := self._watch.change()):
            self._turn_off(f"it was not used for the rest of an epoch, since {path} had changed")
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
        if hits and self._checks and not self._are_as_stored(rows, copies, hits):
            return self.read(indices)
        memory.hits += len(hits)
        memory.misses += len(rows) - len(hits)
        if len(hits) < len(rows):
            batch = self._with_the_rest(indices, rows, batch)
        return batch if reader.is_batched else batch[0]

    def _turn_off(self, why: str) -> None:
        self._is_off, self.note = True, why

    def _with_the_rest(self, indices: Any, rows: list[Any], batch: list[Any]) -> Any:
        places = [place for place, sample in enumerate(batch) if sample is _MISSING]
        watch = self._watch = self._watch or DatasetWatch(self._reader.dataset)
        held = watch.generators
        with stdlib_random.counting_entropy() as entropy:
            every = [*generators.GLOBALS.values(), *held.values()] if self.claim.has_room else []
            marks: list[object] = []

            def mark() -> None:
                marks.append((generators.marks(every), entropy()))

            try:
                mark()
                loaded = self._reader.read_some(indices, rows, places, mark)
                mark()
            finally:
                watch.accept()
        if type(loaded) is not list or len(loaded) != len(places):
            self._turn_off("it is not used, since __getitems__ does not return a list of samples")
            return loaded if len(places) == len(rows) else self._reader.read(indices)
        # A generator that was made just now has drawn unseen.
        has_new = bool({*map(id, watch.generators.values())} - {*map(id, held.values())})
        is_each_marked = len(marks) == len(places) + 2
        for place, sample in zip(places, loaded, strict=True):
            batch[place] = sample
        pure = [
            place
            for number, place in enumerate(places)
            if not has_new
            and (marks[number] == marks[number + 1] if is_each_marked else marks[0] == marks[-1])
        ]
        if len(pure) < len(places) and every:
            self.note = "samples that draw random numbers are loaded anew"
        if pure and every:
            self._store({_key(rows[place]): (rows[place], batch[place]) for place in pure})
        return batch

    def _store(self, loaded: dict[Any, tuple[Any, Any]]) -> None:
        entries = {}
        for key, (_, sample) in loaded.items():
            try:
                entries[key] = samples.packed(sample)
            except Exception as error:
                interrupts.pass_on()
                self.note = f"samples that cannot be pickled are loaded anew ({error})"
        if self._reader.reads_in_bulk and not self._are_independent and len(entries) > 1:
            # Such code may pad each sample to the longest in its batch.
            if not all(self._gives(loaded[key][0], parts) for key, parts in entries.items()):
                self._refuse()
                return
            self._are_independent = True
        for key, parts in entries.items():
            if self.claim.has_room:
                self.claim.put(key, parts)

    def _are_as_stored(self, rows: list[Any], copies: list[Any], hits: list[int]) -> bool:
        # Not the same rows in every unshuffled epoch.
        chosen = random.Random(perf_counter()).sample(hits, min(self._checks, len(hits)))
        self._checks -= len(chosen)
        if not all(self._gives(rows[place], [copies[place]]) for place in chosen):
            self._refuse()
        return not self._is_off

    def _gives(self, index: object, parts: Sequence[Any]) -> bool:
        """Whether the dataset gives this sample again. No generator moves."""
        stored, reader = b"".join(parts), self._reader
        watch = self._watch = self._watch or DatasetWatch(reader.dataset)
        try:
            with generators.preserved(generators.GLOBALS | watch.generators):
                return b"".join(samples.packed(reader.read_one(index))) == stored
        except Exception:
            interrupts.pass_on()
            return True  # Storage may be down for a moment, which says nothing of the sample.
        finally:
            watch.accept()

    def _refuse(self) -> None:
        self._memory.refuse()
        self._turn_off(f"it is off, since {_DIFFERS}")
        self.warnings.append(
            f"The cache is off, since {_DIFFERS}. The dataset has randomness that cannot be "
            "seen, or a sample depends on its batch, its worker, or a file that has changed. "
            "Some earlier batches may have repeated stale samples. Use cache=False."
        )


def _key(index: object) -> bytes | None:
    parts = index if type(index) is tuple else (index,)
    is_plain = all(isinstance(part, numbers.Integral | str) for part in parts)
    return ascii(index).encode() if is_plain else None


def _unpacked(copy: Any) -> Any:
    try:
        return samples.unpacked(copy)
    except Exception:
        interrupts.pass_on()
        return _MISSING
