"""The source for num_workers="auto", which gives a scheduler the worker count of its tuner."""

import warnings
from collections.abc import Callable
from time import perf_counter

from shim import interrupts
from shim.engines.auto import fork_safety, main_guard
from shim.engines.auto.tuner import Tuner
from shim.engines.base import NOT_READY, SAMPLER_ERROR, Stage
from shim.engines.factory import EngineFactory
from shim.engines.scheduler import Scheduler
from shim.errors import LoaderTimeoutError
from shim.fetch.result import FetchResult, ResultKind
from shim.sampling.plan import BatchTask

# Workers that the caller did not ask for are given up if a batch is this much overdue.
_PATIENCE_SECONDS = 20.0


class AutoSource(Stage):
    """Passes on a scheduler's results, times them, and restarts it when the tuner's count changes.

    A dataset may work only without workers, only with some, or only with a few. So a batch that
    fails under another count is made again with the caller's count, and only that result is used.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        tuner: Tuner,
        engines: EngineFactory,
        on_change: Callable[[int, bool, str | None], None],
    ) -> None:
        super().__init__(scheduler)
        self._scheduler = scheduler
        self._tuner = tuner
        self._engines = engines
        self._on_change = on_change
        self._failed: FetchResult | None = None  # This result is retried once the caller waits.
        self._cause: str | None = None  # This says how the batch that is being retried had failed.
        self._start()

    def _start(self, redo: BatchTask | None = None) -> None:
        """Start the scheduler with the tuner's count. `redo` is a task to run before the others."""
        tuner = self._tuner
        self._keep_to_safe_counts()
        tuner.has_run_inline = not tuner.count
        timeout = 0.0
        if tuner.count and not tuner.requested:
            timeout = _PATIENCE_SECONDS + 20 * tuner.longest_work
        has_more_workers = tuner.count > tuner.requested
        has_dropped_all_workers = tuner.count == 0 and tuner.requested > 0
        self._differs_from_request = has_more_workers or has_dropped_all_workers
        try:
            self._scheduler.start(tuner.count, timeout, redo)
        except Exception as error:
            interrupts.pass_on()
            if not has_more_workers:
                raise
            tuner.stay_at(tuner.requested, f"{type(error).__name__} {self._describe_workers()}")
            self._start()
            return
        self._returned_at: float | None = None
        self._on_change(tuner.count, True, tuner.why)

    def _keep_to_safe_counts(self) -> None:
        """Overrule the tuner if the dataset or the script may not work with its count."""
        tuner = self._tuner
        fetch = self._engines.config.fetch
        is_leaving_inline = tuner.count and tuner.has_run_inline
        # Workers that the caller asked for are only stopped if they could be started again.
        is_going_inline = not tuner.count and not tuner.has_run_inline and tuner.requested
        if is_leaving_inline or is_going_inline:
            part = fork_safety.unknown_part(fetch.dataset, fetch.collate_fn)
            if part and is_leaving_inline:
                tuner.stay_at(0, f"{part} may not work in a forked worker")
            elif part:
                tuner.keep_a_worker()
        is_adding = tuner.count and not tuner.requested
        if is_adding and main_guard.workers_would_run_the_script(self._engines.context):
            tuner.stay_at(0, "the script has no __main__ guard")

    def _describe_workers(self) -> str:
        count = self._scheduler.num_workers
        if not count:
            return "inline"
        if self._tuner.requested:
            return f"with {count} workers"
        return "in a worker"

    def take(self, wait: bool = True) -> FetchResult:
        scheduler = self._scheduler
        asked_at = perf_counter()
        while wait or not (self._failed or self._cause):
            result = self._failed or self._take_from_scheduler(wait)
            self._failed = None
            if result.kind is ResultKind.END and scheduler.is_paused and not scheduler.is_exhausted:
                self._start()  # The tasks of the old count are done, and the epoch has more.
                continue
            cause = _cause_of_failure(result) if self._differs_from_request else None
            if not cause:
                if result is not NOT_READY:
                    self._update_tuner(result, asked_at)
                return result
            if wait:
                self._retry(result, cause)
            else:
                self._failed = result
        return NOT_READY

    def _retry(self, result: FetchResult, cause: str) -> None:
        """Go back to the caller's count, and run the task of this failed result again."""
        requested = self._tuner.requested
        self._cause = f"{cause} {self._describe_workers()}"
        self._tuner.move_to(requested)
        self._start(result.task)
        if isinstance(result.value, LoaderTimeoutError):
            warnings.warn(
                f'The workers that num_workers="auto" added were stuck, so the loader is back at '
                f"num_workers={requested}. No batch is lost. Pass that count to avoid the wait. "
                f"{result.value}",
                stacklevel=2,
            )

    def _take_from_scheduler(self, wait: bool) -> FetchResult:
        """Take the next result. An exception that a retry may avoid becomes an ERROR result."""
        # An interrupt may have ended the sampler, which must not pass for the epoch's end.
        may_retry = self._differs_from_request and self._scheduler.failure is None
        try:
            return self._scheduler.take(wait)
        except Exception as error:
            interrupts.pass_on()
            if not may_retry:
                raise
            return FetchResult(ResultKind.ERROR, error)

    def _update_tuner(self, result: FetchResult, asked_at: float) -> None:
        """Give the tuner the timings of a result that is about to be returned."""
        tuner = self._tuner
        scheduler = self._scheduler
        now = perf_counter()
        if self._cause is not None and not _cause_of_failure(result):
            tuner.stay_at(tuner.requested, self._cause)
            self._on_change(tuner.count, True, tuner.why)
        self._cause = None
        idle_share, queued_share, _ = result.shares
        making = result.load_seconds + result.collate_seconds
        work = making + result.transfer_seconds
        tuner.longest_work = max(tuner.longest_work, work)
        tuner.largest_batch = max(tuner.largest_batch, result.nbytes)
        if tuner.count == scheduler.num_workers and not scheduler.is_paused:
            waited = now - asked_at
            if self._returned_at is not None:
                consumer = asked_at - self._returned_at
                tuner.note(consumer, waited, work - queued_share * making, idle_share * making)
            elif tuner.count:
                tuner.note_start(waited - work)
        if tuner.count != scheduler.num_workers:
            # The count changes once the tasks that are under way have been delivered.
            scheduler.is_paused = True
        self._returned_at = now


def _cause_of_failure(result: FetchResult) -> str | None:
    """Return the name of the exception that failed a batch or one of its samples, if any did."""
    if result.kind is ResultKind.ERROR and result.task is not SAMPLER_ERROR:
        return type(result.value).__name__
    if result.skipped:
        return result.skipped[0].cause.partition(":")[0]
    return None
