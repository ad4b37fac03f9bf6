"""What a loader keeps for the options `cache` and `cache_dir`, from one epoch to the next."""

from typing import Any

from shim.caching.store import Store
from shim.calls.remembered.rememberer import Rememberer
from shim.fetch.changes import DatasetWatch

# Looking for changes in large containers may take this share of the time that the samples save.
WATCH_SHARE = 0.1
# It may always take this long, which nobody notices.
LEAST_WATCH_SECONDS = 0.02
# Before anything is known of the samples, it may take this long, and this much more for each row.
_FIRST_WATCH_SECONDS = 0.25
_FIRST_WATCH_ROW_SECONDS = 1e-6
# A dataset that has changed before this many epochs in a row is taken to do so before each.
_MAX_CHANGES = 2


class LoaderCache:
    """A loader's entries, its remembered calls, and which version of its dataset this process has.

    A worker's copy keeps the version from when it started, as its dataset does.
    """

    def __init__(self, store: Store, rows: int | None, version: int = 0) -> None:
        self.store = store
        self.rows = rows
        self.calls = Rememberer(store)
        self.version = version
        self.watch: DatasetWatch | None = None
        self._workers_watch: tuple[int, DatasetWatch] | None = None  # It comes with its version.
        self.refusal = ""  # This says why whole samples are not held, if this process knows that.
        self._changes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderCache, (self.store, self.rows, self.version)

    def refuse_samples(self, why: str) -> None:
        """From now on, remember only calls. The first reason for that is the one to report."""
        self.refusal = self.refusal or why
        self.watch = None
        self.store.memory.refuse_samples()

    @property
    def holds_samples(self) -> bool:
        return not (self.store.memory.refuses_samples or self.store.is_off)

    def watch_in_a_worker(self, dataset: object, version: int) -> DatasetWatch:
        """Return the watch on a worker's own copy, which lasts for as long as its version does."""
        if self._workers_watch is None or self._workers_watch[0] != version:
            self._workers_watch = version, DatasetWatch(dataset)
        return self._workers_watch[1]

    def refresh(self, dataset: object, has_workers: bool, held_seconds: float) -> str | None:
        """Begin a new version if the dataset has changed, and return the path of the change.

        The training process calls this before anything is loaded.

        Args:
            dataset: The training process's dataset.
            has_workers: Whether other processes will load the samples.
            held_seconds: How long all the samples that have been stored took to load.
        """
        seconds = max(held_seconds * WATCH_SHARE, LEAST_WATCH_SECONDS)
        if not held_seconds:
            seconds = _FIRST_WATCH_SECONDS + (self.rows or 0) * _FIRST_WATCH_ROW_SECONDS
        watch = self.watch
        change = None
        if watch is not None:
            change = "dataset" if watch.dataset is not dataset else watch.change()
            if not change and (self.store.memory.entries or has_workers):
                change = watch.change_in_data(seconds)
        self._changes = self._changes + 1 if change else 0
        if self._changes == _MAX_CHANGES:
            self.refuse_samples(f"{change} changes in every epoch")
            return change
        if watch is None or change:
            self.version += 1
            self.watch = None  # If the walk is interrupted, the next call starts it again.
            watch = DatasetWatch(dataset)
            # Without workers, the checksums can wait until a sample proves worth holding.
            if has_workers and not watch.refusal:
                watch.change_in_data(seconds)
            self.watch = watch
        if watch.refusal:
            self.refuse_samples(watch.refusal)
        return change
