"""Making batches in the training process, each at the moment that it is asked for."""

import enum
import functools
from collections.abc import Callable, Iterator

import torch

from shim import interrupts
from shim.engines.streams import replay
from shim.engines.streams.tasks import StreamTasks
from shim.errors import LoadingError
from shim.fetch.iterable import IterableFetcher
from shim.fetch.map import MapFetcher
from shim.fetch.result import FetchResult, ResultKind
from shim.memory.pool import Pool
from shim.memory.serialization import tensor_over
from shim.sampling.plan import PROBE, BatchTask

# malloc reuses smaller allocations well enough. Larger ones come as fresh pages, a fault for each.
_WORTH_A_BLOCK = 1 << 20


class _Inline:
    """It never reads ahead: unseeded, the dataset shares the global generators with the model."""

    def __init__(self, fetcher: MapFetcher, pool: Callable[[], Pool]) -> None:
        self._fetcher = fetcher
        self._allocate = functools.partial(_allocate, pool)
        self._is_advancing = False  # An interrupt at this point ends a sampler or a stream.

    def _begin_to_advance(self) -> None:
        if self._is_advancing:
            raise LoadingError("This epoch was interrupted, and cannot go on. Start a new loop.")
        self._is_advancing = True

    def _make(self, task: BatchTask) -> FetchResult:
        try:
            result = self._fetcher.make(task, self._allocate)
        except Exception as error:
            interrupts.pass_on()
            return FetchResult(
                ResultKind.ERROR, error, task=task, counts=self._fetcher.error_counts
            )
        result.task = task
        return result

    def take_if_ready(self) -> None:
        return None

    def delivered(self) -> None:
        pass

    def close(self) -> None:
        self._fetcher.release()


class InlineSource(_Inline):
    def __init__(
        self, fetcher: MapFetcher, tasks: Iterator[BatchTask], pool: Callable[[], Pool]
    ) -> None:
        super().__init__(fetcher, pool)
        self._tasks = tasks
        self._task: BatchTask | None = (
            None  # After an interrupt, it is still here to be done again.
        )

    def take(self) -> FetchResult:
        if self._task is None:
            self._begin_to_advance()
            try:
                self._task = next(self._tasks, None)
            except Exception as error:
                interrupts.pass_on()
                self._is_advancing = False
                return FetchResult(ResultKind.ERROR, error, task=BatchTask(-1), counts=False)
            self._is_advancing = False
        result = FetchResult(ResultKind.END) if self._task is None else self._make(self._task)
        self._task = None
        return result

    def close(self) -> None:
        super().close()
        self._tasks = iter(())


class Snapshots(enum.Enum):
    """When a stream's own state is taken without workers. See Note [Snapshots of a stream]."""

    WHEN_ASKED = enum.auto()
    # Also after the first batch, for a pass that a new copy of the dataset could not repeat.
    FIRST = enum.auto()
    # When asked and there is time for it, since a framework asks at every batch.
    WHEN_ASKED_IF_DUE = enum.auto()
    # Whenever there is time, since a framework has read ahead by the time that it asks.
    IF_DUE = enum.auto()


class InlineStream(_Inline):
    def __init__(
        self, reader: IterableFetcher, book: StreamTasks, pool: Callable[[], Pool], when: Snapshots
    ) -> None:
        super().__init__(reader, pool)
        self._reader, self._book = reader, book
        self._is_closed = False
        (place,) = book.places_to_go_to()
        self._to_resume = place if place.taken else None
        if book.places[0].active:
            reader.open(place.snapshot)
        self._when = when if reader.takes_snapshots else Snapshots.WHEN_ASKED
        if reader.takes_snapshots:
            is_polled = when is Snapshots.WHEN_ASKED_IF_DUE
            book.take_snapshot = reader.snapshot_if_due if is_polled else reader.snapshot

    def take(self) -> FetchResult:
        book = self._book
        if self._is_closed or not book.places[0].active:
            return FetchResult(ResultKind.END)
        self._begin_to_advance()
        if self._to_resume is not None:
            replay.resume(self._reader, self._to_resume._replace(checksum=0), book.shard)
            self._to_resume = None
        task = book.task_for(0)
        result = self._make(task)
        is_first = self._when is Snapshots.FIRST and not task.position
        if result.info is not None and (is_first or self._when is Snapshots.IF_DUE):
            result.info.snapshot = self._reader.snapshot_if_due(task.position + 1)
        book.note(result)
        self._is_advancing = False
        return result

    def probe(self) -> FetchResult:
        return self._make(BatchTask(PROBE))

    def close(self) -> None:
        super().close()
        self._is_closed = True


def _allocate(
    get_pool: Callable[[], Pool], dtype: torch.dtype, shape: tuple[int, ...], size: int
) -> torch.Tensor | None:
    if size < _WORTH_A_BLOCK:
        return None
    pool = get_pool()
    block = pool.acquire(size) if pool.can_lend(size) else None
    return None if block is None else tensor_over(pool.lend(block)[:size], dtype, shape)
