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
from shim.fetch.result import Kind, Outcome, Source
from shim.sampling.plan import Job
from shim.sampling.seeds import EpochSeed

# Workers that the caller did not ask for are given up if a batch is this much overdue.
_PATIENCE_SECONDS = 20.0
_INTERRUPTED = "This epoch's sampler was interrupted, and cannot go on. Start a new loop."


class _Gate:
    """The epoch's jobs. Shutting it ends a leg, which first finishes the jobs that it has."""

    def __init__(self, jobs: Iterator[Job], foresee: Foresee | None) -> None:
        self.is_open, self._is_exhausted = True, False
        self.out: dict[int, Job] = {}  # With the leg, by position.
        # The sampler's. A leg that is given up might lose it.
        self.error: Exception | str | None = None
        self._jobs, self._foresee = jobs, foresee
        self._recalled: deque[Job] = deque()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Job:
        if not self.is_open:
            raise StopIteration
        # If that is interrupted the sampler has ended, which must not pass for the epoch's end.
        earlier, self.error = self.error, _INTERRUPTED
        try:
            job = self._recalled.popleft() if self._recalled else next(self._jobs, None)
            self.error = earlier
        except Exception as error:
            interrupts.pass_on()
            job, self.error = None, error
        if job is None:
            self._is_exhausted = True
            raise StopIteration
        self.out[job.position] = job
        return job

    def reopen(self) -> None:
        self._recalled.extendleft(reversed(self.out.values()))
        self.out, self.is_open = {}, True

    @property
    def is_spent(self) -> bool:
        return self._is_exhausted and not (self._recalled or self.out)

    def foresee(self, count: int) -> tuple[EpochSeed, list[Job]] | None:
        return self._foresee(count) if self._foresee and self.is_open else None


class AutoSource:
    """A dataset may work only with workers, or only without, whichever the caller had.

    So a batch that fails elsewhere is made again the caller's way, and only that result counts.
    """

    def __init__(
        self,
        engines: Engines,
        tuner: Tuner,
        jobs: Iterator[Job],
        foresee: Foresee | None,
        on_leg: Callable[[int, bool, str | None], None],
    ) -> None:
        self._engines, self._tuner, self._on_leg = engines, tuner, on_leg
        self._gate = _Gate(jobs, foresee)
        self._held: Outcome | None = None
        self._retry: str | None = None  # How the batch that is being made again had failed.
        self._open()

    def _open(self) -> None:
        tuner, recipe = self._tuner, self._engines.contract.recipe
        is_forking_anew = tuner.count and tuner.has_run_inline
        if is_forking_anew and (
            path := fork_safety.connection_in(recipe.dataset, recipe.collate_fn)
        ):
            tuner.stay_at(0, f"workers cannot share {path}")
        is_adding = tuner.count and not tuner.home
        if is_adding and fork_safety.workers_would_run_the_script(self._engines.pace.context):
            tuner.stay_at(0, "the script has no __main__ guard")
        if not tuner.count:
            tuner.has_run_inline = True
            self._engines.roster.dismiss_idle()
        self._gate.reopen()
        timeout = _PATIENCE_SECONDS + 20 * tuner.longest_work if is_adding else 0
        self._leg: Source = self._engines.open(tuner.count, self._gate, self._gate.foresee, timeout)
        self._count = tuner.count
        self._is_abroad = bool(tuner.count) != bool(tuner.home)
        self._returned_at: float | None = None
        self._on_leg(tuner.count, True, tuner.why)

    def take(self) -> Outcome:
        asked = perf_counter()
        while True:
            outcome, self._held = self._held or self._from_leg(), None
            if outcome.kind is Kind.END:
                if self._gate.is_spent:
                    return self._at_the_end(outcome)
                self._open()
            elif self._is_abroad and (failure := _failure(outcome)):
                self._retry = failure
                self._leg.close()
                self._tuner.move_to(self._tuner.home)
                self._open()
            else:
                return self._noted(outcome, asked)

    def _at_the_end(self, end: Outcome) -> Outcome:
        if isinstance(self._gate.error, str):
            raise LoadingError(self._gate.error)
        error, self._gate.error = self._gate.error, None
        return end if error is None else Outcome(Kind.ERROR, error, job=Job(-1), counts=False)

    def _from_leg(self) -> Outcome:
        try:
            return self._leg.take()
        except Exception as error:
            interrupts.pass_on()
            if not self._is_abroad:
                raise
            return Outcome(Kind.ERROR, error)

    def take_if_ready(self) -> Outcome | None:
        asked = perf_counter()
        outcome = None if self._held or self._retry else self._leg.take_if_ready()
        if outcome is None or (outcome.kind is Kind.BATCH and not outcome.skipped):
            return outcome and self._noted(outcome, asked)
        self._held = outcome
        return None

    def _noted(self, outcome: Outcome, asked: float) -> Outcome:
        tuner, now = self._tuner, perf_counter()
        if outcome.job is not None:
            self._gate.out.pop(outcome.job.position, None)
        if self._retry is not None:
            if not _failure(outcome):
                where = "inline" if tuner.home else "in a worker"
                tuner.stay_at(tuner.home, f"{self._retry} {where}")
                self._on_leg(tuner.count, True, tuner.why)
            self._retry = None
        work = outcome.load_seconds + outcome.collate_seconds + outcome.transfer_seconds
        tuner.longest_work = max(tuner.longest_work, work)
        if tuner.count == self._count and self._gate.is_open:
            if self._returned_at is not None:
                tuner.note(asked - self._returned_at, now - asked, work)
            elif self._count:
                tuner.note_start(now - asked - work)
        self._gate.is_open &= tuner.count == self._count
        self._returned_at = now
        return outcome

    def delivered(self) -> None:
        self._leg.delivered()

    def close(self) -> None:
        self._held = None
        self._leg.close()


def _failure(outcome: Outcome) -> str | None:
    if outcome.kind is Kind.ERROR:
        return type(outcome.value).__name__
    return outcome.skipped[0].cause.partition(":")[0] if outcome.skipped else None
