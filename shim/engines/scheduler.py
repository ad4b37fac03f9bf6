"""Running one epoch through an engine: the prefetch window, worker turns, order and timeouts."""

import dataclasses
import math
import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable

from shim import interrupts
from shim.engines.base import NOT_READY, SAMPLER_ERROR, Engine, PendingTask, TaskSource
from shim.errors import LoaderTimeoutError, LoadingError
from shim.fetch.result import FetchResult, ResultKind
from shim.memory import limits
from shim.sampling.plan import BatchTask

# The workers' health is checked each time that a wait has lasted this long.
_CHECK_SECONDS = 0.5
# With no timeout, a wait this long gets a warning. A first batch from a cold disk can take half.
STALL_SECONDS = 60.0
# The prefetch window grows only during a wait that has lasted this long.
_SLOW_SECONDS = 0.02
# The window grows to at most this many times its first size.
_MAX_WINDOW_GROWTH = 4
# The batches that this growth adds may take this rank's free memory, divided by this number.
_MEMORY_DIVISOR = 16


@dataclasses.dataclass(eq=False)
class Scheduler:
    """Draws an epoch's tasks, submits them to an engine, and returns their results.

    Tasks go round the workers in turn, and a sampler gives one for each delivery, as in torch.
    Both matter: unseeded, a batch's draws depend on its worker, and a sampler may share the global
    generators with the model. For that reason too, nothing is read ahead without workers.

    With `is_dynamic`, a task goes to the worker that has least to do. With `may_read_further` as
    well, the window grows while one slow task would leave the other workers idle.
    """

    tasks: TaskSource
    open_engine: Callable[["Scheduler"], Engine]  # This also submits the pending tasks.
    prefetch_factor: int
    timeout: float
    in_order: bool
    on_idle: Callable[["Scheduler"], None] | None = None  # It is called once every task is done.
    is_dynamic: bool = False
    may_read_further: bool = False
    # This gives the sampler's batch size, which the caller may change during the epoch.
    batch_size: Callable[[], int | None] = lambda: None
    # Reading the sampler may change the dataset, and torch's workers have been started by then.
    starts_workers_first: bool = False
    pending: deque[PendingTask] = dataclasses.field(default_factory=deque)
    engine: Engine | None = None
    thread: int | None = None  # This is the id of the thread that last opened an engine.
    is_paused: bool = False  # No task is drawn, so the pending ones are followed by END.
    is_exhausted: bool = False
    failure: str | None = None  # This says why the epoch cannot go on.
    _is_stalled: bool = False
    _has_warned: bool = False
    _spare_bytes: int | None = None
    _pid: int = dataclasses.field(default_factory=os.getpid)

    def start(self, num_workers: int, timeout: float = 0, redo: BatchTask | None = None) -> None:
        """Begin the epoch, or go on with another number of workers.

        `timeout` applies if the loader has none. `redo` is a task to run before the pending ones.
        """
        self._release_engine()
        self.num_workers = num_workers
        self._timeout = self.timeout or timeout
        self.window = (self.prefetch_factor * num_workers) or 1
        self.least_window = self.window
        self._draws_on_delivery = self.tasks.is_sampled and num_workers > 0
        self.is_paused = False
        self._is_stalled = False
        self.failure = None
        self.thread = None
        if redo is not None:
            self.pending.appendleft(PendingTask(redo, 0))
        workers = num_workers or 1
        for turn, pending in enumerate(self.pending):
            pending.worker = turn % workers
        self._turn = (self.tasks.turn + len(self.pending)) % workers
        self._first_batch_size = self.batch_size()
        # Otherwise workers wait for `take`, since accelerate makes iterators that it never reads.
        if not num_workers or self.starts_workers_first:
            self._open()
        if self._draws_on_delivery:
            self._draw(self.window - len(self.pending))

    def _open(self) -> Engine:
        try:
            self.engine = self.open_engine(self)
        except BaseException as error:
            self._fail(error)
            raise
        self.thread = threading.get_ident()
        return self.engine

    def _draw(self, count: int) -> None:
        """Draw up to `count` tasks, choose a worker for each, and submit them."""
        if self.is_paused or self.is_exhausted:
            return
        tasks = self.tasks
        workers = self.num_workers or 1
        for _ in range(count):
            worker = self._turn
            if self.is_dynamic and workers > 1:
                loads = self._loads()
                least_load = min(loads)
                if least_load >= self.prefetch_factor and self.may_read_further:
                    return  # Another task could be stuck behind a slow one.
                loads_in_turn = loads[worker:] + loads[:worker]
                worker = (worker + loads_in_turn.index(least_load)) % workers
            elif tasks.finished or not self.in_order:
                turns = [(worker + step) % workers for step in range(workers)]
                unfinished = [each for each in turns if each not in tasks.finished]
                if not unfinished:
                    return
                if self.in_order:
                    worker = unfinished[0]
                else:
                    assigned = [pending.worker for pending in self.pending]
                    worker = min(unfinished, key=assigned.count)
            self._turn = (worker + 1) % workers
            try:
                task = tasks.next_task(worker)
            except Exception as error:
                interrupts.pass_on()
                result = FetchResult(ResultKind.ERROR, error, counts=False)
                self.pending.append(PendingTask(SAMPLER_ERROR, worker, result))
                continue
            if task is None:
                self.is_exhausted = True
                return
            pending = PendingTask(task, worker)
            self.pending.append(pending)
            if self.engine is not None:
                self.engine.submit(pending)

    def _loads(self) -> list[int]:
        """Return how many tasks each worker has yet to do."""
        loads = [0] * self.num_workers
        for pending in self.pending:
            if pending.result is None:
                loads[pending.worker] += 1
        return loads

    def _keep_workers_busy(self, engine: Engine, waited: float) -> None:
        """Draw more tasks while the caller waits for the oldest, in a larger window if need be."""
        is_starved = waited >= _SLOW_SECONDS and 0 in self._loads()
        if is_starved and len(self.pending) >= self.window and self._has_room_to_grow():
            self.window += 1
        engine.is_busy = True  # An interrupt now could lose a task.
        self._draw(self.window - len(self.pending))
        engine.is_busy = False

    def _has_room_to_grow(self) -> bool:
        if self._spare_bytes is None:
            self._spare_bytes = limits.available_bytes() // limits.local_ranks() // _MEMORY_DIVISOR
        batch_bytes = max((each.result.nbytes for each in self.pending if each.result), default=0)
        extra_batches = self.window + 1 - self.least_window
        fits = extra_batches * batch_bytes <= self._spare_bytes
        has_same_batch_size = self.batch_size() == self._first_batch_size
        is_below_limit = self.window < _MAX_WINDOW_GROWTH * self.least_window
        return fits and has_same_batch_size and is_below_limit

    def _warn_of_a_late_batch_size(self) -> None:
        if self.batch_size() != self._first_batch_size:
            extra = self.window - self.least_window
            self.least_window = self.window  # This keeps the warning from being repeated.
            warnings.warn(
                f"The batch size changed while workers were reading {extra} batches further ahead "
                "than under torch, so it takes effect that much later. The seed does not reproduce "
                "this epoch. Change it between epochs, or use num_workers=1.",
                stacklevel=2,
            )

    def take(self, wait: bool = True) -> FetchResult:
        """Return the next result. Without `wait`, it is NOT_READY unless a worker has made one."""
        if self.num_workers and self._pid != os.getpid():
            raise LoadingError("An iterator cannot be used across a fork. Start a new loop.")
        if self.failure is not None:
            raise LoadingError(f"{self.failure} This epoch cannot go on. Start a new loop.")
        queue = self.pending
        is_waiting = False
        try:
            while wait or (queue and self.num_workers):
                if not self._draws_on_delivery and len(queue) < self.window:
                    self._draw(self.window - len(queue))
                if not queue:
                    if not self.is_paused:
                        self.close()
                    return FetchResult(ResultKind.END)
                engine = self.engine or self._open()
                is_waiting = True
                if self.num_workers:
                    pending = self._wait(engine, wait)
                else:
                    pending = queue[0]
                    if pending.result is None:
                        engine.poll(0, pending)
                is_waiting = False
                self._is_stalled = False
                if pending.result is None:
                    break
                queue.remove(pending)
                result = engine.collect(pending)
                result.task = pending.task
                result.worker = pending.worker
                if result.is_fatal:
                    self._fail(result.value)
                elif not self.tasks.is_sampled:
                    self._advance_stream(engine, result)
                if result.kind is not ResultKind.END:
                    return result
                if result.skipped:
                    return FetchResult(ResultKind.EMPTY, skipped=result.skipped)
        except BaseException as error:
            if is_waiting and self.engine and not self.engine.is_busy:
                self._is_stalled = True
            else:
                self._fail(error)
            raise
        return NOT_READY

    def _wait(self, engine: Engine, wait: bool) -> PendingTask:
        """Return the task whose result comes next. Without `wait`, it may have none yet."""
        if self._timeout:
            patience = self._timeout
        elif self._has_warned:
            patience = math.inf
        else:
            patience = STALL_SECONDS
        began = time.monotonic()
        deadline = began + patience
        pending = self.pending[0] if self.in_order else self._first_done()
        if pending.result is not None or not wait:
            engine.poll(0, None)  # Even with a batch at hand, a worker may be asking for a block.
        while wait and pending.result is None:
            left = deadline - time.monotonic()
            if left <= 0:
                self._on_stall(engine.explain_stall(pending.worker))
                deadline = math.inf
                left = math.inf
            poll_seconds = _CHECK_SECONDS
            if self.may_read_further and self.num_workers > 1:
                waited = time.monotonic() - began
                self._keep_workers_busy(engine, waited)
                if waited < _CHECK_SECONDS:
                    poll_seconds = _SLOW_SECONDS
            engine.poll(min(left, poll_seconds), pending)
            if not self.in_order:
                pending = self._first_done()
        return pending

    def _first_done(self) -> PendingTask:
        """Return the oldest task that has a result, or the oldest of all if none has."""
        return next((each for each in self.pending if each.result is not None), self.pending[0])

    def _on_stall(self, why: str) -> None:
        if self._timeout:
            raise LoaderTimeoutError(f"DataLoader timed out after {self._timeout} seconds. {why}")
        self._has_warned = True
        warnings.warn(
            f"No batch has come for {STALL_SECONDS:g} seconds. Pass timeout= to make this an "
            f"error. {why}",
            stacklevel=2,
        )

    def _advance_stream(self, engine: Engine, result: FetchResult) -> None:
        """Record a stream's result and refill the window. A finished worker loses its turns."""
        self.tasks.on_result(result)
        if result.worker in self.tasks.finished:
            spare_tasks = [each for each in self.pending if each.worker == result.worker]
            for spare in spare_tasks:
                self.pending.remove(spare)
                engine.cancel(spare)
        self._draw(self.window - len(self.pending))

    def run_first(self, task: BatchTask) -> FetchResult:
        """Run `task` before any other task is drawn, and return its result."""
        pending = PendingTask(task, 0)
        self.pending.append(pending)
        if self.engine is not None:
            self.engine.submit(pending)
        self.is_paused = True
        try:
            return self.take()
        finally:
            self.is_paused = False

    def delivered(self) -> None:
        """Note that the caller has been given a result, which is when torch reads the sampler."""
        if self.window > self.least_window:
            self._warn_of_a_late_batch_size()
        if self._draws_on_delivery and self.failure is None:
            try:
                count = self.window - len(self.pending) if self.may_read_further else 1
                self._draw(count)
                # Until all tasks are done, a worker that dies has to be restarted in this epoch.
                if self.is_exhausted and self.on_idle and all(p.result for p in self.pending):
                    on_idle = self.on_idle
                    self.on_idle = None
                    on_idle(self)
            except BaseException as error:
                self._fail(error)
                raise

    def _fail(self, error: BaseException) -> None:
        """End the epoch. A message may be half handled, so the workers cannot be used again."""
        self.failure = str(error) or f"It was interrupted by {type(error).__name__}."
        self._release_engine(abort=True)

    def hand_over_engine(self) -> bool:
        """Give up the engine to a newer iterator, if another engine could do the rest."""
        # A stream's position is inside its workers, and another thread may be using them now.
        can_hand_over = self.tasks.is_sampled and self.thread == threading.get_ident()
        if can_hand_over:
            self._release_engine()
        return can_hand_over

    def _release_engine(self, abort: bool = False) -> None:
        """Close the engine. The pending tasks stay, so that another engine can do them again."""
        engine = self.engine
        self.engine = None
        if engine is not None:
            for index, pending in enumerate(list(self.pending)):
                if pending.task is not SAMPLER_ERROR:
                    self.pending[index] = PendingTask(pending.task, pending.worker)
                    engine.cancel(pending)
            engine.close(abort or self._is_stalled)

    def close(self) -> None:
        if self._pid == os.getpid():
            self.is_exhausted = True
            self._release_engine()
            self.pending.clear()
