"""The contracts between the iterator, the scheduler, its tasks and its engines."""

import dataclasses
from collections.abc import Iterator
from typing import Protocol

from shim.fetch.result import FetchResult, ResultKind
from shim.memory.pool import Block
from shim.sampling.plan import BatchTask

# Stands for the task that a sampler failed to give.
SAMPLER_ERROR = BatchTask(-1)
NOT_READY = FetchResult(ResultKind.NOT_READY)


class Source(Protocol):
    """One epoch's results, in the order of delivery. After END there is only END.

    After an interrupt, a source either goes on with nothing lost, or raises from then on.
    """

    def take(self, wait: bool = True) -> FetchResult:
        """Without `wait`, this runs none of the user's code, and may return NOT_READY."""

    def delivered(self) -> None:
        """Note that the caller has been given a result."""

    def close(self) -> None:
        """Give up the rest of the epoch."""


class Stage:
    """A source that works on the results of another."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def delivered(self) -> None:
        self._source.delivered()

    def close(self) -> None:
        self._source.close()


class TaskSource(Protocol):
    """One epoch's tasks: `MapTasks` or `StreamTasks`."""

    is_sampled: bool  # They come from the user's sampler, and any worker can do any of them.
    turn: int  # The worker that is to get the next one.
    finished: set[int]  # Workers that have nothing more to give.

    def next_task(self, worker: int) -> BatchTask | None: ...

    def on_result(self, result: FetchResult) -> None: ...


class MapTasks:
    is_sampled = True
    turn = 0

    def __init__(self, tasks: Iterator[BatchTask]) -> None:
        self._tasks = tasks
        self.finished = set[int]()

    def next_task(self, worker: int) -> BatchTask | None:
        return next(self._tasks, None)

    def on_result(self, result: FetchResult) -> None:
        pass


@dataclasses.dataclass(eq=False, slots=True)
class PendingTask:
    """A task, from when it is drawn until its result is taken."""

    task: BatchTask
    worker: int
    result: FetchResult | None = None
    # The rest is for an engine with workers.
    block: Block | None = None
    previous_block: Block | None = None  # Holds part of the batch until the worker has moved it.
    error: Exception | None = None  # It will replace the worker's result.
    is_cancelled: bool = False


class Engine(Protocol):
    """Runs one epoch's tasks: `InlineEngine` or `WorkerPool`."""

    is_busy: bool  # If `poll` raises while this is set, the engine cannot go on.

    def submit(self, pending: PendingTask) -> None: ...

    def poll(self, seconds: float, needed: PendingTask | None) -> None:
        """Give results to the tasks that are done. The caller is waiting for the `needed` one."""

    def collect(self, pending: PendingTask) -> FetchResult:
        """Return a finished task's result, fit to be delivered."""

    def cancel(self, pending: PendingTask) -> None: ...

    def explain_stall(self, worker: int) -> str: ...

    def close(self, abort: bool) -> None:
        """With `abort`, even persistent workers end."""
