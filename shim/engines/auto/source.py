"""num_workers="auto": an epoch as a series of legs, each with its own number of workers."""

from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Self

from shim import interrupts
from shim.engines.auto import fork_safety
from shim.engines.auto.tuner import Tuner
from shim.engines.factory import Engines
from shim.engines.scheduler import Foresee
from shim.errors import LoadingError
from shim.fetch.result import FetchResult, ResultKind, Source
from shim.sampling.plan import BatchTask
from shim.sampling.seeds import EpochSeed

# Workers that the caller did not ask for are given up if a batch is this much overdue.
_PATIENCE_SECONDS = 20.0
_INTERRUPTED = "This epoch's sampler was interrupted, and cannot go on. Start a new loop."


class _Gate:
    """The epoch's tasks. Shutting it ends a leg, which first finishes the tasks that it has."""

    def __init__(self, tasks: Iterator[BatchTask], foresee: Foresee | None) -> None:
        self.is_open, self._is_exhausted = True, False
        self.out: dict[int, BatchTask] = {}  # With the leg, by position.
        # The sampler's. A leg that is given up might lose it.
        self.error: Exception | str | None = None
        self._tasks, self._foresee = tasks, foresee
        self._recalled: deque[BatchTask] = deque()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> BatchTask:
        if not self.is_open:
            raise StopIteration
        # If that is interrupted the sampler has ended, which must not pass for the epoch's end.
        earlier, self.error = self.error, _INTERRUPTED
        try:
            task = self._recalled.popleft() if self._recalled else next(self._tasks, None)
            self.error = earlier
        except Exception as error:
            interrupts.pass_on()
            task, self.error = None, error
        if task is None:
            self._is_exhausted = True
            raise StopIteration
        self.out[task.position] = task
        return task

    def reopen(self) -> None:
        self._recalled.extendleft(reversed(self.out.values()))
        self.out, self.is_open = {}, True

    @property
    def is_spent(self) -> bool:
        return self._is_exhausted and not (self._recalled or self.out)

    def foresee(self, count: int) -> tuple[EpochSeed, list[BatchTask]] | None:
        return self._foresee(count) if self._foresee and self.is_open else None


class AutoSource:
    """A dataset may work only with workers, or only without, whichever the caller had.

    So a batch that fails elsewhere is made again the caller's way, and only that result counts.
    """

    def __init__(
        self,
        engines: Engines,
        tuner: Tuner,
        tasks: Iterator[BatchTask],
        foresee: Foresee | None,
        on_leg: Callable[[int, bool, str | None], None],
    ) -> None:
        self._engines, self._tuner, self._on_leg = engines, tuner, on_leg
        self._gate = _Gate(tasks, foresee)
        self._held: FetchResult | None = None
        self._retry: str | None = None  # How the batch that is being made again had failed.
        self._open()

    def _open(self) -> None:
        tuner, config = self._tuner, self._engines.contract.config
        is_forking_anew = tuner.count and tuner.has_run_inline
        if is_forking_anew and (
            path := fork_safety.connection_in(config.dataset, config.collate_fn)
        ):
            tuner.stay_at(0, f"workers cannot share {path}")
        is_adding = tuner.count and not tuner.requested
        if is_adding and fork_safety.workers_would_run_the_script(self._engines.pace.context):
            tuner.stay_at(0, "the script has no __main__ guard")
        if not tuner.count:
            tuner.has_run_inline = True
            self._engines.roster.dismiss_idle()
        self._gate.reopen()
        timeout = _PATIENCE_SECONDS + 20 * tuner.longest_work if is_adding else 0
        self._leg: Source = self._engines.open(tuner.count, self._gate, self._gate.foresee, timeout)
        self._count = tuner.count
        self._is_abroad = bool(tuner.count) != bool(tuner.requested)
        self._returned_at: float | None = None
        self._on_leg(tuner.count, True, tuner.why)

    def take(self) -> FetchResult:
        asked = perf_counter()
        while True:
            result, self._held = self._held or self._from_leg(), None
            if result.kind is ResultKind.END:
                if self._gate.is_spent:
                    return self._at_the_end(result)
                self._open()
            elif self._is_abroad and (failure := _failure(result)):
                self._retry = failure
                self._leg.close()
                self._tuner.move_to(self._tuner.requested)
                self._open()
            else:
                return self._noted(result, asked)

    def _at_the_end(self, end: FetchResult) -> FetchResult:
        if isinstance(self._gate.error, str):
            raise LoadingError(self._gate.error)
        error, self._gate.error = self._gate.error, None
        return (
            end
            if error is None
            else FetchResult(ResultKind.ERROR, error, task=BatchTask(-1), counts=False)
        )

    def _from_leg(self) -> FetchResult:
        try:
            return self._leg.take()
        except Exception as error:
            interrupts.pass_on()
            if not self._is_abroad:
                raise
            return FetchResult(ResultKind.ERROR, error)

    def take_if_ready(self) -> FetchResult | None:
        asked = perf_counter()
        result = None if self._held or self._retry else self._leg.take_if_ready()
        if result is None or (result.kind is ResultKind.BATCH and not result.skipped):
            return result and self._noted(result, asked)
        self._held = result
        return None

    def _noted(self, result: FetchResult, asked: float) -> FetchResult:
        tuner, now = self._tuner, perf_counter()
        if result.task is not None:
            self._gate.out.pop(result.task.position, None)
        if self._retry is not None:
            if not _failure(result):
                where = "inline" if tuner.requested else "in a worker"
                tuner.stay_at(tuner.requested, f"{self._retry} {where}")
                self._on_leg(tuner.count, True, tuner.why)
            self._retry = None
        work = result.load_seconds + result.collate_seconds + result.transfer_seconds
        tuner.longest_work = max(tuner.longest_work, work)
        if tuner.count == self._count and self._gate.is_open:
            if self._returned_at is not None:
                tuner.note(asked - self._returned_at, now - asked, work)
            elif self._count:
                tuner.note_start(now - asked - work)
        self._gate.is_open &= tuner.count == self._count
        self._returned_at = now
        return result

    def delivered(self) -> None:
        self._leg.delivered()

    def close(self) -> None:
        self._held = None
        self._leg.close()


def _failure(result: FetchResult) -> str | None:
    if result.kind is ResultKind.ERROR:
        return type(result.value).__name__
    return result.skipped[0].cause.partition(":")[0] if result.skipped else None
