"""One epoch through a worker pool: which worker gets which task, and in what order results come."""

import dataclasses
import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from shim import interrupts
from shim.engines.process.blocks import PendingTask
from shim.engines.process.persistent import PersistentWorkers
from shim.engines.process.worker_loop import EpochConfig, WorkerConfig
from shim.engines.process.workers import Shift, WorkerPool
from shim.engines.streams.tasks import StreamTasks
from shim.errors import LoaderTimeoutError, LoadingError
from shim.fetch.result import FetchResult, ResultKind
from shim.fetch.stream_state import ReaderState
from shim.sampling.plan import PROBE, BatchTask
from shim.sampling.seeds import EpochSeed

# Gives the next epoch's seed and up to so many of its first tasks, or None if it is not safe to.
Foresee = Callable[[int], tuple[EpochSeed, list[BatchTask]] | None]

# How long a wait lasts before the workers' health is checked.
_CHECK_SECONDS = 0.5
# With no timeout, a wait this long gets a warning. A first batch from a cold disk can take half.
STALL_SECONDS = 60.0


@dataclasses.dataclass(frozen=True)
class Pace:
    """The arguments of torch's loader that say how workers are run."""

    context: Any
    prefetch_factor: int
    timeout: float
    in_order: bool


class WorkerSource:
    """Tasks go round the workers in turn, and one is drawn for each delivery, as in torch.

    Both matter: unseeded, a batch's draws depend on its worker, and a sampler may share the
    global generators with the model. A stream's tasks come from its book.
    """

    def __init__(
        self,
        roster: PersistentWorkers,
        contract: WorkerConfig,
        shift: Shift,
        tasks: Iterator[BatchTask] | StreamTasks,
        pace: Pace,
        foresee: Foresee | None = None,
    ) -> None:
        self._foresee, self._all_are_drawn = foresee, False
        self._roster, self._contract, self._shift = roster, contract, shift
        self._tasks, self._pace = tasks, pace
        self._book = tasks if isinstance(tasks, StreamTasks) else None
        # Hired at the first `take`: accelerate makes iterators on ranks that never read them.
        self._crew: WorkerPool | None = None
        self._pid = os.getpid()
        self._reader: int | None = None  # The thread that last hired.
        count = contract.count
        self._tickets: deque[PendingTask] = deque()
        self._active = self._book.active if self._book else [True] * count
        self._turn = self._book.turn if self._book else 0
        self._closed = self._stalled = self._has_warned = self._is_waiting = False
        self._broken: str | None = None
        # A stream's first tasks wait until its rank's share has been settled.
        self._primed = False
        if self._book is None:
            self._prime()

    def _prime(self) -> None:
        self._primed = True
        for _ in range(self._pace.prefetch_factor * self._contract.count):
            self._draw()

    def _draw(self) -> None:
        worker = self._next_worker()
        if worker is None:
            return
        tasks = self._tasks
        try:
            task = tasks.task_for(worker) if isinstance(tasks, StreamTasks) else next(tasks, None)
        except Exception as error:
            interrupts.pass_on()
            self._tickets.append(
                PendingTask(BatchTask(-1), worker, error=error, counts=False, done=True)
            )
            return
        if task is None:
            self._all_are_drawn = True
        else:
            self._add(PendingTask(task, worker))

    def _add(self, ticket: PendingTask) -> None:
        self._tickets.append(ticket)
        if self._crew is not None:
            self._crew.submit(ticket)

    def _next_worker(self) -> int | None:
        count, active = len(self._active), self._active
        worker = self._turn
        if not (active[worker] and self._pace.in_order):
            turns = [(worker + step) % count for step in range(count)]
            turns = [each for each in turns if active[each]]
            if not turns:
                return None
            loads = [ticket.worker for ticket in self._tickets]
            worker = turns[0] if self._pace.in_order else min(turns, key=loads.count)
        self._turn = (worker + 1) % count
        return worker

    def take(self) -> FetchResult:
        if not self._primed:
            self._prime()
        return self._take_surely()

    def probe(self) -> FetchResult:
        self._add(PendingTask(BatchTask(PROBE), 0))
        return self._take_surely()

    def _take_surely(self) -> FetchResult:
        while (result := self._take(wait=True)) is None:
            assert self._crew is not None
            why = self._crew.explain_stall(self._tickets[0].worker)
            if self._pace.timeout:
                raise LoaderTimeoutError(
                    f"DataLoader timed out after {self._pace.timeout} seconds. {why}"
                )
            self._has_warned = True
            warnings.warn(
                f"No batch has come for {STALL_SECONDS:g} seconds. Pass timeout= to make this an "
                f"error. {why}",
                stacklevel=2,
            )
        return result

    def take_if_ready(self) -> FetchResult | None:
        # With no task, the epoch need not be over: the next task is drawn on delivery.
        return self._take(wait=False) if self._tickets else None

    def _take(self, wait: bool) -> FetchResult | None:
        if self._pid != os.getpid():
            raise LoadingError("An iterator cannot be used across a fork. Start a new loop.")
        if self._broken is not None:
            raise LoadingError(f"{self._broken} This epoch cannot go on. Start a new loop.")
        try:
            result = self._next_result(wait)
        except BaseException as error:
            if self._is_waiting and self._crew is not None and not self._crew.is_handling:
                self._is_waiting, self._stalled = False, True
            else:
                self._break(error)
            raise
        self._stalled = result is None and wait
        return result

    def _break(self, error: BaseException) -> None:
        """End the epoch. A message may be half handled, so the workers cannot be used again."""
        self._broken = str(error) or f"It was interrupted by {type(error).__name__}."
        if self._crew is not None:
            self._crew.stop()

    def _next_result(self, wait: bool) -> FetchResult | None:
        while self._tickets:
            crew = self._crew or self._hire()
            self._is_waiting = True
            ready = self._wait(crew) if wait else self._poll(crew)
            self._is_waiting = False
            if ready is None:
                return None
            self._tickets.remove(ready)
            result = crew.stores.open(ready)
            if ready.is_fatal:
                self._break(result.value)
                return result
            if self._book is None or not self._primed:
                return result
            self._book.note(result)
            if result.kind is not ResultKind.END:
                self._draw()
                return result
            self._retire(crew, ready.worker)
            if result.skipped:
                return FetchResult(ResultKind.EMPTY, skipped=result.skipped)
        self.close()
        return FetchResult(ResultKind.END)

    def _hire(self) -> WorkerPool:
        is_newest, self._reader = self._reader is None, threading.get_ident()
        crew = self._crew = self._roster.hire(self._contract, self._pace.context, self, is_newest)
        if claimed := crew.claim(self._shift, [ticket.task for ticket in self._tickets]):
            self._tickets = deque(claimed)
            return crew
        crew.begin(self._shift)
        for ticket in self._tickets:
            if not ticket.done:
                crew.submit(ticket)
        return crew

    def vacate(self) -> bool:
        # A stream's position is inside its workers, and another thread may be using them now.
        if self._crew is None or self._book or self._reader != threading.get_ident():
            return False
        crew, self._crew = self._crew, None
        for index, ticket in enumerate(list(self._tickets)):
            if ticket.error is None or not ticket.done:
                self._tickets[index] = PendingTask(ticket.task, ticket.worker)
                crew.stores.abandon(ticket)
        if self._stalled:
            crew.stop()
        return True

    def _poll(
        self, crew: WorkerPool, seconds: float = 0, urgent: PendingTask | None = None
    ) -> PendingTask | None:
        crew.pump(seconds, urgent)
        return self._ready()

    def _ready(self) -> PendingTask | None:
        if self._pace.in_order:
            return self._tickets[0] if self._tickets[0].done else None
        return next((ticket for ticket in self._tickets if ticket.done), None)

    def _wait(self, crew: WorkerPool) -> PendingTask | None:
        """Return the next finished task, or None once the wait has been too long."""
        # Even with a batch at hand, a worker may be asking for a block.
        ready = self._ready() and self._poll(crew)
        patience = self._pace.timeout or (float("inf") if self._has_warned else STALL_SECONDS)
        deadline = time.monotonic() + patience
        while ready is None and (left := deadline - time.monotonic()) > 0:
            ready = self._poll(crew, min(left, _CHECK_SECONDS), urgent=self._tickets[0])
        return ready

    def _retire(self, crew: WorkerPool, worker: int) -> None:
        """Pass the turns of a worker whose stream has ended to the others."""
        self._active[worker] = False
        spare = [ticket for ticket in self._tickets if ticket.worker == worker]
        for ticket in spare:
            self._tickets.remove(ticket)
            crew.stores.abandon(ticket)
        for _ in range(len(spare) + 1):
            self._draw()

    def delivered(self) -> None:
        if self._book is None and not self._closed and self._broken is None:
            try:
                self._draw()
                if self._all_are_drawn and self._foresee is not None:
                    self._start_ahead(self._foresee)
            except BaseException as error:
                self._break(error)
                raise

    def _start_ahead(self, foresee: Foresee) -> None:
        crew, count = self._crew, self._contract.count
        # Until then, a worker that dies would have to be restarted in this epoch.
        if crew is None or not all(ticket.done for ticket in self._tickets):
            return
        self._foresee = None
        if self._roster.keeps(crew) and (seen := foresee(self._pace.prefetch_factor * count)):
            seed, tasks = seen
            start = EpochConfig(seed, seed.epoch, [ReaderState()] * count)
            tickets = [PendingTask(task, turn % count) for turn, task in enumerate(tasks)]
            crew.start_ahead(self._shift._replace(start=start), tickets)

    def close(self) -> None:
        if self._closed or self._pid != os.getpid():
            return
        self._closed = True
        crew, self._crew = self._crew, None
        if crew is not None:
            for ticket in self._tickets:
                crew.stores.abandon(ticket)
            if self._stalled:
                crew.stop()
            self._roster.hand_back(crew)
        self._tickets.clear()
