"""The cache of whole samples, for a dataset in which we can see every change."""

import functools
import numbers
import pickle
import random
from time import perf_counter, thread_time
from typing import Any, NamedTuple

from shim import interrupts
from shim.budget import Budget
from shim.caching import files, samples, store
from shim.caching.files import Identity
from shim.caching.store import Entry
from shim.fetch.loader_cache import LEAST_WATCH_SECONDS, WATCH_SHARE, LoaderCache
from shim.fetch.samples import SampleReader
from shim.memory.serialization import aligned_copy
from shim.patches import stdlib_random, stdlib_warnings
from shim.patches.stdlib_files import FileWatch
from shim.sampling import generators

KIND = "samples"
_AUDIT_SHARE = 0.015
# Samples are given up once the batches that gain nothing outnumber the others by this many.
PATIENCE = 2
# They are also given up once hits have cost this much more than they saved. No hiccup is as long.
_MAX_LOSS_SECONDS = 0.25
# An entry starts with the length of the list of its files, in this many bytes.
_LENGTH_BYTES = 4
_DRAWS = "they draw random numbers"
_CHEAP = "they are too cheap for their size"


def _note_file(path: Any) -> None:
    if files.is_noting():
        files.identify(path)


_FILE_WATCH = FileWatch(_note_file)


class _Loaded(NamedTuple):
    """A sample that the dataset has just made."""

    sample: Any
    seconds: float
    files: list[Identity]
    has_warned: bool  # Such a sample is not held, so that the warning comes again.


class _Hit(NamedTuple):
    sample: Any
    entry: Entry
    packed: Any  # These are the sample's own bytes.


class CachedReader:
    """Wraps a `SampleReader` for one epoch. `version` is that of the training process's dataset.

    An audit is a hit that is loaded all the same, and compared. Each epoch's first batch with a hit
    has one, and later batches do within a budget.
    """

    def __init__(
        self, reader: SampleReader, cache: LoaderCache, version: int, is_inline: bool
    ) -> None:
        self._reader = reader
        self._cache = cache
        self._store = cache.store
        self._signature = store.key_of(KIND, version, cache.version)[:8]
        self._store.memory.make_room_for(self._signature)
        self._is_inline = is_inline
        inline_watch = cache.watch if is_inline else None
        self._watch = inline_watch or cache.watch_in_a_worker(reader.dataset, version)
        self._audits = Budget(_AUDIT_SHARE)
        self._wasted_batches = 0
        self._saved_seconds = 0.0
        # The latest batch's samples must have taken this long, if they are to repay the watch.
        self._watch_seconds = 0.0
        self._held_seconds = 0.0  # Those of them that are held took this long to load.
        self._is_storing = False  # The latest batch's samples were worth holding.
        self._is_off = False
        self.note = ""  # The report shows this.

    def read(self, indices: Any) -> Any:
        """Return what `SampleReader.read` would, with the samples that the cache has from there."""
        reader = self._reader
        if self._is_off or not self._cache.holds_samples:
            return reader.read(indices)
        started = perf_counter()
        watch_started = thread_time()  # A wait for the CPU must not count against the samples.
        if path := self._watch.change():
            self._is_off = True
            if not self._is_inline:  # The other workers' copies need not have changed alike.
                self._cache.refuse_samples(f"{path} changes between a worker's batches")
            self.note = f"samples were not used for the rest of an epoch, since {path} had changed"
            return reader.read(indices)
        self._watch_seconds = (thread_time() - watch_started) / WATCH_SHARE
        rows = list(indices) if reader.is_batched else [indices]
        if not all(map(_is_plain_index, rows)):
            self._cache.refuse_samples("the indices are not ints, strings or tuples")
            return reader.read(indices)
        keys = [self._signature + ascii(index).encode() for index in rows]
        hits = self._look_up(keys)
        self._count_hits(hits, perf_counter() - started)
        batch = [hits[place].sample if place in hits else None for place in range(len(rows))]
        places = [place for place in range(len(rows)) if place not in hits]
        if hits and self._audits.seconds_left <= 0:
            # The choice is random, so that unshuffled epochs do not all check the same rows.
            places = sorted([*places, random.Random(started).choice(list(hits))])
        self._held_seconds = sum(hit.entry.seconds for hit in hits.values())
        why_not = self._load(rows, keys, places, hits, batch) if places else None
        # A few dear samples do not repay what it costs to watch all the others load.
        has_gained = store.is_worth_keeping(self._held_seconds / max(len(rows), 1), 0)
        self._count_batch(None if has_gained and self._held_seconds else why_not or _CHEAP)
        if self._store.is_off:
            self._reload(rows, [place for place in hits if place not in places], batch)
        return batch if reader.is_batched else batch[0]

    def _look_up(self, keys: list[bytes]) -> dict[int, _Hit]:
        """Return the samples that are held, and whose files are as they were, by their places."""
        memory = self._store.memory
        generation = memory.generation
        copies = {}
        for place, key in enumerate(keys):
            entry = self._store.view(key, is_lasting=False)
            if entry is not None:
                sample_start = _LENGTH_BYTES + int.from_bytes(entry.value[:_LENGTH_BYTES])
                read_files = bytes(entry.value[_LENGTH_BYTES:sample_start])
                copies[place] = entry, read_files, aligned_copy(entry.value[sample_start:])
        if generation != memory.generation:
            return {}
        hits = {}
        for place, (entry, read_files, packed) in copies.items():
            if read_files and not all(each.is_current for each in pickle.loads(read_files)):
                continue
            try:
                hits[place] = _Hit(samples.unpacked(packed), entry, packed)
            except Exception:
                interrupts.pass_on()
        return hits

    def _count_hits(self, hits: dict[int, _Hit], seconds: float) -> None:
        for hit in hits.values():
            self._store.count_hit(KIND, hit.entry, seconds / len(hits))
        self._audits.seconds_left -= seconds
        if hits:
            self._saved_seconds += sum(hit.entry.seconds for hit in hits.values()) - seconds
            if self._saved_seconds < -_MAX_LOSS_SECONDS:
                self._cache.refuse_samples(_CHEAP)

    def _count_batch(self, why_wasted: str | None) -> None:
        """Count a batch for which holding samples has gained nothing, or else has gained."""
        self._wasted_batches = max(self._wasted_batches + (1 if why_wasted else -1), 0)
        if why_wasted and self._wasted_batches >= PATIENCE:
            self._cache.refuse_samples(why_wasted)

    def _load(
        self,
        rows: list[Any],
        keys: list[bytes],
        places: list[int],
        hits: dict[int, _Hit],
        batch: list[Any],
    ) -> str | None:
        """Load the samples at `places` into `batch`. Store each, or compare it with its hit.

        If some were missing and none was stored, return why.
        """
        calls = self._cache.calls
        # Holding a sample's calls as well would take twice the memory.
        calls.pause(self._store.folder is None and bool(hits or self._is_storing))
        try:
            loaded, has_drawn = self._load_watching(rows, places)
        finally:
            calls.pause(False)
        missing = {}
        for place, each in zip(places, loaded, strict=True):
            batch[place] = each.sample
            if place in hits:
                self._audit(hits[place], each)
            else:
                missing[keys[place]] = each
        # A reader that came with this batch's imports may have read a file unseen.
        if not (missing and self._cache.holds_samples) or calls.add_readers_of_new_libraries():
            return None
        why_not = _DRAWS if has_drawn else self._keep(missing)
        self._is_storing = why_not is None
        return why_not

    def _load_watching(self, rows: list[Any], places: list[int]) -> tuple[list[_Loaded], bool]:
        """Return the samples at `places`, and whether loading them drew a random number."""
        watch = self._watch
        held = list(watch.generators)
        watched = [*generators.GLOBALS.values(), *held]
        read = functools.partial(self._reader.read_some, rows, places, self._load_one)
        with stdlib_random.counting_entropy() as entropy:
            before = generators.marks(watched), entropy()
            try:
                loaded = self._cache.calls.call_with_every_reader(_FILE_WATCH.call, read)
            finally:
                started = thread_time()
                own_change = watch.accept()
                self._watch_seconds += thread_time() - started
            has_drawn = before != (generators.marks(watched), entropy())
        # Later samples may then depend on that draw or that file, with no sign of it.
        if own_change and (has_drawn or any(each.files for each in loaded)):
            self._cache.refuse_samples(f"{own_change} may keep what a sample has drawn or read")
        # A generator that was made just now has drawn unseen.
        has_new_generator = {*map(id, watch.generators)} - {*map(id, held)}
        return loaded, has_drawn or bool(has_new_generator)

    def _load_one(self, index: object) -> _Loaded:
        started = perf_counter()
        noted: list[Identity] = []
        load = functools.partial(files.call_noting, noted, self._reader.get, index)
        sample, has_warned = stdlib_warnings.call_and_see(load)
        return _Loaded(sample, perf_counter() - started, list(dict.fromkeys(noted)), has_warned)

    def _keep(self, loaded: dict[bytes, _Loaded]) -> str | None:
        """Store the samples that are worth it. If none is, return why."""
        watch_seconds = self._watch_seconds / len(loaded)
        entries = {}
        why_not = _CHEAP
        for key, each in loaded.items():
            if each.has_warned or not all(file.is_settled for file in each.files):
                why_not = "they give warnings, or their files keep changing"
                continue
            if not store.is_worth_keeping(each.seconds - watch_seconds, 0):
                continue
            try:
                parts = samples.packed(each.sample)
            except Exception as error:
                interrupts.pass_on()
                why_not = f"they cannot be pickled ({error})"
                continue
            if store.is_worth_keeping(each.seconds - watch_seconds, store.size_of(parts)):
                read_files = pickle.dumps(each.files) if each.files else b""
                entries[key] = [len(read_files).to_bytes(_LENGTH_BYTES), read_files, *parts]
        if not entries or not self._can_watch(loaded):
            return why_not
        self._store.use[KIND].misses += len(entries)
        for key, parts in entries.items():
            self._store.put(KIND, key, loaded[key].seconds, parts, is_lasting=False)
            self._held_seconds += loaded[key].seconds
        return None

    def _can_watch(self, loaded: dict[bytes, _Loaded]) -> bool:
        """Take any checksums that are still missing, if that costs little beside these samples."""
        watch = self._watch
        if self._is_inline and watch.has_unchecked_data:
            mean_seconds = sum(each.seconds for each in loaded.values()) / len(loaded)
            seconds = mean_seconds * (self._cache.rows or 0) * WATCH_SHARE
            watch.change_in_data(max(seconds, LEAST_WATCH_SECONDS), is_only_new=True)
        if watch.refusal:
            self._cache.refuse_samples(watch.refusal)
        return not watch.refusal

    def _audit(self, hit: _Hit, loaded: _Loaded) -> None:
        try:
            is_same = b"".join(samples.packed(loaded.sample)) == hit.packed.data
        except Exception:
            interrupts.pass_on()
            is_same = False
        self._audits.charge(loaded.seconds)
        if not is_same:
            self._store.turn_off("a sample")

    def _reload(self, rows: list[Any], places: list[int], batch: list[Any]) -> None:
        """Replace this batch's other hits, which may be stale too."""
        loaded = self._reader.read_some(rows, places, self._reader.get)
        for place, sample in zip(places, loaded, strict=True):
            batch[place] = sample


def _is_plain_index(index: object) -> bool:
    """Whether an index is one that its text identifies."""
    if type(index) is int:
        return True
    parts = index if type(index) is tuple else (index,)
    return all(isinstance(part, numbers.Integral | str) for part in parts)
