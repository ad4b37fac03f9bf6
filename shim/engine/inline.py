"""Making batches in the training process, each at the moment that it is asked for."""

from collections.abc import Callable, Iterator

import torch

from shim.engine import wire
from shim.engine.pool import Pool
from shim.engine.producer import Kind, Outcome, Producer
from shim.sampling.plan import Job

# malloc reuses smaller allocations well enough. Larger ones come as fresh pages, a fault for each.
_WORTH_A_BLOCK = 1 << 20


class InlineSource:
    """It never reads ahead: unseeded, the dataset shares the global generators with the model."""

    def __init__(self, producer: Producer, jobs: Iterator[Job], pool: Callable[[], Pool]) -> None:
        self._producer, self._jobs = producer, jobs
        self._allocate = _Allocator(pool)

    def take(self) -> Outcome:
        job = next(self._jobs, None)
        if job is None:
            return Outcome(Kind.END)
        return self._producer.make(job, self._allocate)

    def take_if_ready(self) -> None:
        return None

    def delivered(self) -> None:
        pass

    def close(self) -> None:
        self._jobs = iter(())


class _Allocator:
    def __init__(self, pool: Callable[[], Pool]) -> None:
        self._pool = pool

    def __call__(
        self, dtype: torch.dtype, shape: tuple[int, ...], size: int
    ) -> torch.Tensor | None:
        if size < _WORTH_A_BLOCK:
            return None
        pool = self._pool()
        block = pool.acquire(size) if pool.can_lend(size) else None
        return None if block is None else wire.tensor_over(pool.lend(block)[:size], dtype, shape)
