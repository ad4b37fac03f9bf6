"""The engine that runs each task in the training process, at the moment that it is asked for."""

from collections.abc import Callable

import torch

from shim import interrupts
from shim.engines.base import PendingTask
from shim.fetch.base import Fetcher
from shim.fetch.result import FetchResult, ResultKind
from shim.memory.pool import Pool
from shim.memory.serialization import tensor_over

# malloc reuses smaller allocations well enough. Larger ones come as fresh pages, a fault for each.
_WORTH_A_BLOCK = 1 << 20


class InlineEngine:
    is_busy = False  # An interrupted task is simply done again.

    def __init__(self, fetcher: Fetcher, pool: Callable[[], Pool]) -> None:
        self._fetcher = fetcher
        self._pool = pool

    def poll(self, seconds: float, needed: PendingTask | None) -> None:
        if needed is not None:
            try:
                interrupts.note_alarm(is_fetching=True)
                needed.result = self._fetcher.fetch(needed.task, self._allocate)
            except Exception as error:
                interrupts.pass_on()
                counts = self._fetcher.error_counts
                needed.result = FetchResult(ResultKind.ERROR, error, counts=counts)
            finally:
                interrupts.note_alarm(is_fetching=False)

    def _allocate(
        self, dtype: torch.dtype, shape: tuple[int, ...], size: int
    ) -> torch.Tensor | None:
        if size < _WORTH_A_BLOCK:
            return None
        pool = self._pool()
        block = pool.acquire(size) if pool.can_lend(size) else None
        return None if block is None else tensor_over(pool.lend(block)[:size], dtype, shape)

    def collect(self, pending: PendingTask) -> FetchResult:
        assert pending.result is not None
        return pending.result

    def submit(self, pending: PendingTask) -> None:
        """It is run when it is needed."""

    cancel = submit

    def explain_stall(self, worker: int) -> str:
        return ""

    def close(self, abort: bool) -> None:
        self._fetcher.close()
