"""Counting one epoch into a loader's stats, and warning of rows that are left out."""

import dataclasses
import logging
import warnings

from shim.errors import BatchError, LoadingError
from shim.fastpaths.audit import AuditRecord
from shim.fastpaths.base import COLUMNAR
from shim.fetch.result import Diagnostics, FetchResult
from shim.fetch.skipping import Skipped
from shim.stats import OUTLIER_SECONDS, Stats

logger = logging.getLogger("shim")
_DIFFERENCE = (
    "A fast path gave other rows than the dataset and collate_fn do, so this loader has turned it "
    "off."
)


@dataclasses.dataclass
class EpochRecorder:
    """Warnings wait for a delivery, so that one turned into an error never breaks the engine."""

    stats: Stats
    batch_size: int | None
    must_yield: bool  # An option, not the caller's own drop_last, is what drops rows.
    drop_warning: str | None
    warned: set[str]  # The loader's, so that nothing is said twice.
    max_skipped: int
    promised_length: int | None = None  # A stream's, if the caller has asked for it.
    audits: AuditRecord = dataclasses.field(default_factory=AuditRecord)  # The loader's too.
    may_draw: bool = True  # False on a fast path that draws no random number.
    _skipped: int = 0
    unsent_warnings: list[str] = dataclasses.field(default_factory=list)
    _batches: int = 0
    _dropped: int = 0
    _engine: str = ""
    _method: str = ""
    _device: str = ""

    def on_engine(self, workers: int, is_auto: bool = False, why: str | None = None) -> None:
        profile = self.stats.profile
        profile.workers, profile.is_auto = workers, is_auto
        self._engine = {0: "inline", 1: "1 worker"}.get(workers) or f"{workers} workers"
        self._engine += f" (auto{f': {why}' if why else ''})" * is_auto
        logger.debug("This epoch runs on: %s", self._engine)
        self._note_path()

    def on_device(self, device: str) -> None:
        self._device = device
        self._note_path()

    def _note_path(self) -> None:
        # An iterator that nobody reads must not hide what the others have found.
        if self._device and (self._batches or not self.stats.batches):
            before, self.stats.path = (
                self.stats.path,
                f"{self._engine}{self._method} -> {self._device}",
            )
            if self.stats.path != before:
                logger.debug("The path is now: %s", self.stats.path)

    def _record_diagnostics(self, diagnostics: Diagnostics) -> None:
        profile = self.stats.profile
        if (why := diagnostics.get("fallback_reason")) is not None:
            name = f"general ({why})" if why else diagnostics["path_name"]
            profile.is_columnar, self._method = name == COLUMNAR, f", {name}"
            profile.is_fast = not why
            self.may_draw = bool(why) or diagnostics.get("path_draws", False)
            self._note_path()
        if passed := diagnostics.get("audit_passed"):
            self.audits.note_passed(*passed)
        if affected := diagnostics.get("audit_failed"):
            self._on_difference(affected)
        if slow := diagnostics.get("slow_samples"):
            profile.note_slow(slow)
            profile.outlier_seconds += sum(each for each, _ in slow if each > OUTLIER_SECONDS)
        if use := diagnostics.get("cache_use"):
            hits, misses, profile.cache_bytes = use
            profile.cache_hits += hits
            profile.cache_misses += misses
        profile.notes.update(diagnostics.get("notes", ()))
        profile.can_cache = diagnostics.get("can_cache", profile.can_cache)
        profile.can_use_threads = diagnostics.get("can_use_threads", profile.can_use_threads)
        for text in diagnostics.get("warnings", ()):
            self.notify(text)
        grown = diagnostics.get("worker_growth_bytes", 0)
        profile.worker_growth_bytes = max(profile.worker_growth_bytes, grown)

    def _on_difference(self, affected: str) -> None:
        self.audits.has_failed = True
        if _DIFFERENCE in self.warned:  # Each worker may find it.
            return
        self.warned.add(_DIFFERENCE)
        if self.stats.profile.workers > 1:
            affected += " Other workers' batches may be wrong, up to those that are prefetched now."
        self.notify(f"{_DIFFERENCE} {affected} fast_paths=False never takes a fast path.")

    def drop(self, rows: int, of_any_rank: int | None = None) -> None:
        self.stats.dropped_rows += rows
        self._dropped += rows if of_any_rank is None else of_any_rank
        if rows and self.drop_warning and self.drop_warning not in self.warned:
            self.warned.add(self.drop_warning)
            self.notify(f"for_training=True drops {rows} rows {self.drop_warning}")

    def note(self, subject: str, text: str) -> None:
        """For the report alone."""
        self.stats.profile.notes[subject] = text

    def notify(self, text: str) -> None:
        if text not in self.warned:
            self.warned.add(text)
            self.unsent_warnings.append(text)

    def restart(self, message: str) -> None:
        logger.debug("Restart: %s", message)
        self.stats.restarts += 1
        self.unsent_warnings.append(message)

    def skip(self, skipped: list[Skipped]) -> LoadingError | None:
        """Return the error to raise, if these are too many."""
        for index, cause, file in skipped:
            where = f"at index {index!r}" + f" ({file!r})" * (file is not None)
            if self._skipped == self.max_skipped:
                return LoadingError(
                    f"More than max_skipped={self.max_skipped} samples have raised in this epoch. "
                    f"The next, {where}, raised {cause}. Mend the data, or raise "
                    "max_skipped."
                )
            if file is not None or not self.stats.skipped:
                self.notify(
                    f"The sample {where} was skipped, as it raised {cause}. "
                    "loader.stats.skipped lists it, and any others."
                )
            self._skipped += 1
            self.stats.skipped.append(index)
        return None

    def deliver(self, result: FetchResult) -> None:
        self._batches += 1
        stats = self.stats
        stats.batches += 1
        stats.rows += result.rows
        stats.padded_rows += result.padded
        profile = stats.profile
        profile.load_seconds += result.load_seconds
        profile.collate_seconds += result.collate_seconds
        profile.transfer_seconds += result.transfer_seconds
        (idle, _, helpers), seconds = result.shares, result.load_seconds + result.collate_seconds
        profile.idle_seconds += idle * seconds
        profile.helper_seconds += helpers * seconds
        if result.diagnostics is not None:
            self._record_diagnostics(result.diagnostics)
        if self.promised_length is not None and self._batches > self.promised_length:
            self.notify(
                f"Length of IterableDataset was reported to be {self.promised_length} (when "
                "accessing len(dataloader)), but more batches than that have been fetched. With "
                "workers, it is probably not splitting itself by get_worker_info()."
            )

    def finish(self) -> None:
        if self._dropped and not self._batches and self.must_yield:
            raise BatchError(
                f"The epoch would be empty: its {self._dropped} rows do not fill a batch of "
                f"{self.batch_size}, and a short batch is dropped. Use a smaller batch, or "
                "last_batch='keep' or 'pad'."
            )

    def flush_warnings(self) -> None:
        while self.unsent_warnings:
            warnings.warn(self.unsent_warnings.pop(0), stacklevel=3)
