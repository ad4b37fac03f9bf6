"""Making batches in the training process, each at the moment that it is asked for."""

import functools
from collections.abc import Callable, Iterator

import torch

from shim.engine import wire
from shim.engine.outcome import Kind, Outcome
from shim.engine.pool import Pool
from shim.engine.producer import Producer
from shim.engine.streams import PROBE, StreamBook
from shim.errors import LoadingError
from shim.sampling.plan import Job

# malloc reuses smaller allocations well enough. Larger ones come as fresh pages, a fault for each.
_WORTH_A_BLOCK = 1 << 20


class InlineSource:
    """It never reads ahead: unseeded, the dataset shares the global generators with the model."""

    def __init__(
        self, producer: Producer, jobs: Iterator[Job] | StreamBook, pool: Callable[[], Pool]
    ) -> None:
        self._producer, self._jobs = producer, jobs
        self._job: Job | None = None
        self._allocate = functools.partial(_allocate, pool)

    def take(self) -> Outcome:
        jobs = self._jobs
        if isinstance(jobs, StreamBook):
            return self._read(jobs)
        # After an interrupt, the job is still here to be done again.
        self._job = job = self._job or next(jobs, None)
        outcome = Outcome(Kind.END) if job is None else self._make(job)
        self._job = None
        return outcome

    def _read(self, book: StreamBook) -> Outcome:
        if self._job is not None:
            raise LoadingError("The stream was interrupted, and cannot go on. Start a new loop.")
        if not book.active[0]:
            return Outcome(Kind.END)
        self._job = book.job_for(0)
        outcome = self._make(self._job)
        book.note(outcome)
        self._job = None
        return outcome

    def probe(self) -> Outcome:
        return self._make(Job(PROBE))

    def _make(self, job: Job) -> Outcome:
        try:
            outcome = self._producer.make(job, self._allocate)
        except Exception as error:
            return Outcome(Kind.ERROR, error, job=job)
        outcome.job = job
        return outcome

    def take_if_ready(self) -> None:
        return None

    def delivered(self) -> None:
        pass

    def close(self) -> None:
        self._jobs = iter(())


def _allocate(
    get_pool: Callable[[], Pool], dtype: torch.dtype, shape: tuple[int, ...], size: int
) -> torch.Tensor | None:
    if size < _WORTH_A_BLOCK:
        return None
    pool = get_pool()
    block = pool.acquire(size) if pool.can_lend(size) else None
    return None if block is None else wire.tensor_over(pool.lend(block)[:size], dtype, shape)
