"""Counting one epoch into a loader's stats, and warning of rows that are left out."""

import dataclasses
import logging
import warnings

from shim.errors import BatchError, LoadingError
from shim.fastpaths.audit import AuditRecord
from shim.fastpaths.base import COLUMNAR
from shim.fetch.result import Diagnostics, FetchResult
from shim.fetch.skipping import Skipped
from shim.reporting.idle_cpus import IdleMeter
from shim.stats import AFFINITY_NOTE, OUTLIER_SECONDS, Stats

logger = logging.getLogger("shim")
_FAILED_AUDIT = (
    "A fast path gave other rows than the dataset and collate_fn do, so this loader has turned it "
    "off."
)
# Idle CPUs are counted after this much of an epoch's work, and then each time that it has doubled.
_FIRST_READING_SECONDS = 0.02
_PINNED = (
    "Several workers are pinned to CPU {}, so they take turns. Some OpenMP libraries do that. Call "
    "os.sched_setaffinity in a worker_init_fn, or unset OMP_PROC_BIND and KMP_AFFINITY."
)
_FAILED_CACHE_AUDIT = (
    "The cache is off, since {} was not the same when it was made again. It has randomness that "
    "cannot be seen, or depends on something that has changed unseen. Some earlier batches may "
    "have repeated stale samples. Use cache=False."
)


@dataclasses.dataclass
class EpochRecorder:
    """Counts one epoch into its loader's stats, and collects the epoch's warnings.

    Warnings are held until a batch is delivered, so that a warning which the user has turned into
    an error never interrupts the engine.
    """

    stats: Stats
    batch_size: int | None
    # An empty epoch is an error if an option, and not the caller's own drop_last, drops its rows.
    must_yield: bool
    drop_warning: str | None
    warned: set[str]  # This set belongs to the loader, so that no epoch repeats a warning.
    max_skipped: int
    promised_length: int | None = None  # This is a stream's length, if the caller has asked for it.
    # The record of audits also belongs to the loader.
    audits: AuditRecord = dataclasses.field(default_factory=AuditRecord)
    may_draw: bool = True  # This is False on a fast path that draws no random number.
    _skipped: int = 0
    unsent_warnings: list[str] = dataclasses.field(default_factory=list)
    _batches: int = 0
    _dropped: int = 0
    _engine: str = ""
    _method: str = ""
    _device: str = ""
    _idle_meter: IdleMeter = dataclasses.field(default_factory=IdleMeter)
    _work_seconds: float = 0.0
    _idle_meter_due: float = _FIRST_READING_SECONDS
    _pinned: dict[int, int] = dataclasses.field(default_factory=dict)  # The keys are workers.

    def on_engine(self, workers: int, is_auto: bool = False, why: str | None = None) -> None:
        """Record how many workers run this epoch, and `why`, if that was chosen automatically."""
        profile = self.stats.profile
        profile.workers = workers
        profile.is_auto = is_auto
        if workers == 0:
            engine = "inline"
        elif workers == 1:
            engine = "1 worker"
        else:
            engine = f"{workers} workers"
        if is_auto:
            engine += f" (auto: {why})" if why else " (auto)"
        self._engine = engine
        logger.debug("This epoch runs on: %s", self._engine)
        self._update_path()

    def on_device(self, device: str) -> None:
        """Record the description of the device that this epoch delivers to."""
        self._device = device
        self._update_path()

    def _update_path(self) -> None:
        """Describe this epoch's engine, method and device in `stats.path`."""
        if not self._device:
            return
        # An iterator that nobody reads must not overwrite the path that the others have found.
        if self.stats.batches and not self._batches:
            return
        path = f"{self._engine}{self._method} -> {self._device}"
        if path != self.stats.path:
            self.stats.path = path
            logger.debug("The path is now: %s", path)

    def _record_diagnostics(self, diagnostics: Diagnostics) -> None:
        profile = self.stats.profile
        why = diagnostics.get("fallback_reason")
        if why is not None:  # It is the empty string on a fast path.
            name = f"general ({why})" if why else diagnostics["path_name"]
            self._method = f", {name}"
            profile.is_columnar = name == COLUMNAR
            profile.is_fast = not why
            self.may_draw = bool(why) or diagnostics.get("path_draws", False)
            profile.may_draw = self.may_draw
            self._update_path()
        if passed := diagnostics.get("audit_passed"):
            self.audits.note_passed(*passed)
        if affected := diagnostics.get("audit_failed"):
            self._on_failed_audit(affected)
        if slow := diagnostics.get("slow_samples"):
            profile.note_slow(slow)
            outliers = (seconds for seconds, _ in slow if seconds > OUTLIER_SECONDS)
            profile.outlier_seconds += sum(outliers)
        if use := diagnostics.get("cache_use"):
            kinds, profile.cache_bytes = use
            profile.note_cache_use(kinds)
        if differed := diagnostics.get("cache_difference"):
            self._notify_once("cache", _FAILED_CACHE_AUDIT.format(differed))
        if problem := diagnostics.get("cache_dir_problem"):
            folder, text = problem
            self.note("cache_dir", text)
            self._notify_once("cache_dir", f"cache_dir={folder!r}: {text}. That costs only speed.")
        if pinned := diagnostics.get("only_cpu"):
            self._note_pinned_worker(*pinned)
        profile.hot_spots = diagnostics.get("hot_spots", profile.hot_spots)
        profile.reading_share = diagnostics.get("reading_share", profile.reading_share)
        profile.notes.update(diagnostics.get("notes", ()))
        profile.can_cache = diagnostics.get("can_cache", profile.can_cache)
        profile.can_use_threads = diagnostics.get("can_use_threads", profile.can_use_threads)
        for text in diagnostics.get("warnings", ()):
            self.notify(text)
        grown = diagnostics.get("worker_growth_bytes", 0)
        profile.worker_growth_bytes = max(profile.worker_growth_bytes, grown)

    def _note_pinned_worker(self, worker: int, cpu: int) -> None:
        self._pinned[worker] = cpu
        if list(self._pinned.values()).count(cpu) > 1:
            self.note(AFFINITY_NOTE, _PINNED.format(cpu))

    def _count_idle_cpus(self) -> None:
        self._idle_meter_due = 2 * self._work_seconds
        idle_cpus = self._idle_meter.read()
        if idle_cpus is not None:
            self.stats.profile.idle_cpus = idle_cpus

    def _on_failed_audit(self, affected: str) -> None:
        """Warn that a fast path has failed its audit. `affected` says which batches were wrong."""
        self.audits.has_failed = True
        if _FAILED_AUDIT in self.warned:  # Each worker may find the same difference.
            return
        self.warned.add(_FAILED_AUDIT)
        if self.stats.profile.workers > 1:
            affected += " Other workers' batches may be wrong, up to those that are prefetched now."
        self.notify(f"{_FAILED_AUDIT} {affected} fast_paths=False never takes a fast path.")

    def drop(self, rows: int, of_any_rank: int | None = None) -> None:
        """Count the `rows` that this process leaves out.

        `of_any_rank` is the number that all the processes leave out together. If it is given, the
        check for an empty epoch uses it instead of `rows`.
        """
        self.stats.dropped_rows += rows
        self._dropped += rows if of_any_rank is None else of_any_rank
        if rows and self.drop_warning and self.drop_warning not in self.warned:
            self.warned.add(self.drop_warning)
            self.notify(f"for_training=True drops {rows} rows {self.drop_warning}")

    def note(self, subject: str, text: str) -> None:
        """Add a note to the report, without a warning."""
        self.stats.profile.notes[subject] = text

    def notify(self, text: str) -> None:
        """Queue a warning, unless this loader has given it before."""
        if text not in self.warned:
            self.warned.add(text)
            self.unsent_warnings.append(text)

    def _notify_once(self, subject: str, text: str) -> None:
        """Queue a warning, unless this loader has given one on this subject before."""
        if subject not in self.warned:
            self.warned.add(subject)
            self.notify(text)

    def restart(self, message: str) -> None:
        """Count the restart of a worker, and queue `message` as a warning."""
        logger.debug("Restart: %s", message)
        self.stats.restarts += 1
        self.unsent_warnings.append(message)

    def skip(self, skipped: list[Skipped]) -> LoadingError | None:
        """Count skipped samples. If they exceed `max_skipped`, return the error to raise."""
        for index, cause, file in skipped:
            where = f"at index {index!r}"
            if file is not None:
                where += f" ({file!r})"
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
        """Count a batch that is being delivered."""
        self._batches += 1
        stats = self.stats
        stats.batches += 1
        stats.rows += result.rows
        stats.padded_rows += result.padded
        profile = stats.profile
        profile.load_seconds += result.load_seconds
        profile.collate_seconds += result.collate_seconds
        profile.transfer_seconds += result.transfer_seconds
        idle_share, _, helper_share = result.shares
        seconds = result.load_seconds + result.collate_seconds
        profile.idle_seconds += idle_share * seconds
        profile.helper_seconds += helper_share * seconds
        self._work_seconds += seconds
        if self._work_seconds > self._idle_meter_due:
            self._count_idle_cpus()
        if result.diagnostics is not None:
            self._record_diagnostics(result.diagnostics)
        if self.promised_length is not None and self._batches > self.promised_length:
            self.notify(
                f"Length of IterableDataset was reported to be {self.promised_length} (when "
                "accessing len(dataloader)), but more batches than that have been fetched. With "
                "workers, it is probably not splitting itself by get_worker_info()."
            )

    def finish(self) -> None:
        """End the epoch. Raise if it was empty because an option dropped all its rows."""
        if self._dropped and not self._batches and self.must_yield:
            raise BatchError(
                f"The epoch would be empty: its {self._dropped} rows do not fill a batch of "
                f"{self.batch_size}, and a short batch is dropped. Use a smaller batch, or "
                "last_batch='keep' or 'pad'."
            )

    def flush_warnings(self) -> None:
        while self.unsent_warnings:
            warnings.warn(self.unsent_warnings.pop(0), stacklevel=3)
