"""num_workers="auto": changing a scheduler's number of workers as the tuner says."""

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
    """A dataset may work only without workers, only with some, or only with a few.

    So a batch that fails elsewhere is made again the caller's way, and only that result counts.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        tuner: Tuner,
        engines: EngineFactory,
        on_change: Callable[[int, bool, str | None], None],
    ) -> None:
        super().__init__(scheduler)
        self._scheduler, self._tuner, self._engines = scheduler, tuner, engines
        self._on_change = on_change
        self._failed: FetchResult | None = None  # It is retried once the caller waits.
        self._cause: str | None = None  # How the batch that is being retried had failed.
        self._start()

    def _start(self, redo: BatchTask | None = None) -> None:
        tuner = self._tuner
        self._keep_to_safe_counts()
        tuner.has_run_inline = not tuner.count
        is_adding = tuner.count and not tuner.requested
        timeout = _PATIENCE_SECONDS + 20 * tuner.longest_work if is_adding else 0
        has_more = tuner.count > tuner.requested
        self._differs_from_request = has_more or tuner.count == 0 < tuner.requested
        try:
            self._scheduler.start(tuner.count, timeout, redo)
        except Exception as error:
            interrupts.pass_on()
            if not has_more:
                raise
            tuner.stay_at(tuner.requested, f"{type(error).__name__} {self._where()}")
            self._start()
            return
        self._returned_at: float | None = None
        self._on_change(tuner.count, True, tuner.why)

    def _keep_to_safe_counts(self) -> None:
        tuner, fetch = self._tuner, self._engines.config.fetch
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

    def _where(self) -> str:
        count = self._scheduler.num_workers
        if count and self._tuner.requested:
            return f"with {count} workers"
        return "in a worker" if count else "inline"

    def take(self, wait: bool = True) -> FetchResult:
        scheduler, asked = self._scheduler, perf_counter()
        while wait or not (self._failed or self._cause):
            result, self._failed = self._failed or self._attempt(wait), None
            if result.kind is ResultKind.END and scheduler.is_paused and not scheduler.is_exhausted:
                self._start()
            elif not (self._differs_from_request and (cause := _cause_of_failure(result))):
                return result if result is NOT_READY else self._timed(result, asked)
            elif wait:
                self._retry(result, cause)
            else:
                self._failed = result
        return NOT_READY

    def _retry(self, result: FetchResult, cause: str) -> None:
        requested = self._tuner.requested
        self._cause = f"{cause} {self._where()}"
        self._tuner.move_to(requested)
        self._start(result.task)
        if isinstance(result.value, LoaderTimeoutError):
            warnings.warn(
                f'The workers that num_workers="auto" added were stuck, so the loader is back at '
                f"num_workers={requested}. No batch is lost. Pass that count to avoid the wait. "
                f"{result.value}",
                stacklevel=2,
            )

    def _attempt(self, wait: bool) -> FetchResult:
        # An interrupt may have ended the sampler, which must not pass for the epoch's end.
        may_retry = self._differs_from_request and self._scheduler.failure is None
        try:
            return self._scheduler.take(wait)
        except Exception as error:
            interrupts.pass_on()
            if not may_retry:
                raise
            return FetchResult(ResultKind.ERROR, error)

    def _timed(self, result: FetchResult, asked: float) -> FetchResult:
        tuner, scheduler, now = self._tuner, self._scheduler, perf_counter()
        if self._cause is not None and not _cause_of_failure(result):
            tuner.stay_at(tuner.requested, self._cause)
            self._on_change(tuner.count, True, tuner.why)
        self._cause = None
        (idle, queued, _), making = result.shares, result.load_seconds + result.collate_seconds
        work = making + result.transfer_seconds
        tuner.longest_work = max(tuner.longest_work, work)
        tuner.largest_batch = max(tuner.largest_batch, result.nbytes)
        if tuner.count == scheduler.num_workers and not scheduler.is_paused:
            if self._returned_at is not None:
                consumer = asked - self._returned_at
                tuner.note(consumer, now - asked, work - queued * making, idle * making)
            elif tuner.count:
                tuner.note_start(now - asked - work)
        # The count changes once the tasks that are under way have been delivered.
        scheduler.is_paused |= tuner.count != scheduler.num_workers
        self._returned_at = now
        return result


def _cause_of_failure(result: FetchResult) -> str | None:
    if result.kind is ResultKind.ERROR and result.task is not SAMPLER_ERROR:
        return type(result.value).__name__
    return result.skipped[0].cause.partition(":")[0] if result.skipped else None
