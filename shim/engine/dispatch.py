"""One epoch through a crew: which worker gets which job, and in what order outcomes come."""

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Iterator

from shim.engine.crew import Crew, Ticket
from shim.engine.producer import Kind, Outcome
from shim.engine.worker import EpochStart
from shim.errors import LoaderTimeoutError, LoadingError
from shim.sampling.plan import Job

# How long a wait lasts before the workers' health is checked.
_CHECK_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class Pace:
    prefetch_factor: int
    timeout: float
    in_order: bool


class WorkerSource:
    """Jobs go round the workers in turn, and one is drawn for each delivery, as in torch.

    Both matter: unseeded, a batch's draws depend on its worker, and a sampler may share the
    global generators with the model. A stream has no `jobs`: each worker is asked for its next.
    """

    def __init__(
        self,
        crew: Crew,
        start: EpochStart,
        jobs: Iterator[Job] | None,
        pace: Pace,
        hand_back: Callable[[Crew], None],
    ) -> None:
        self._crew, self._start, self._jobs, self._pace = crew, start, jobs, pace
        self._hand_back = hand_back
        count = crew.contract.count
        self._tickets: deque[Ticket] = deque()
        self._active = [True] * count
        self._sent = [0] * count
        self._turn = 0
        self._dropped = 0
        self._started = self._closed = self._stalled = False
        self._broken: str | None = None
        for _ in range(pace.prefetch_factor * count):
            self._draw()

    def _draw(self) -> None:
        worker = self._next_worker()
        if worker is None:
            return
        try:
            job = Job(self._sent[worker]) if self._jobs is None else next(self._jobs, None)
        except Exception as error:
            self._tickets.append(Ticket(Job(-1), worker, error=error, done=True))
            return
        if job is not None:
            self._sent[worker] += 1
            self._tickets.append(Ticket(job, worker))
            if self._started:
                self._crew.submit(self._tickets[-1])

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

    def take(self) -> Outcome:
        outcome = self._take(wait=True)
        assert outcome is not None
        return outcome

    def take_if_ready(self) -> Outcome | None:
        # With no ticket, the epoch need not be over: the next job is drawn on delivery.
        return self._take(wait=False) if self._tickets else None

    def _take(self, wait: bool) -> Outcome | None:
        if not self._crew.is_ours:
            raise LoadingError("An iterator cannot be used across a fork. Start a new loop.")
        if self._broken is not None:
            raise LoadingError(f"{self._broken} This epoch cannot go on. Start a new loop.")
        try:
            outcome = self._next_outcome(wait)
        except BaseException as error:
            # A message may be half handled, so these workers cannot be trusted again.
            self._broken = str(error) or f"It was interrupted by {type(error).__name__}."
            self._crew.stop()
            raise
        if outcome is None and wait:
            self._stalled = True
            raise LoaderTimeoutError(f"DataLoader timed out after {self._pace.timeout} seconds.")
        self._stalled = False
        return outcome

    def _next_outcome(self, wait: bool) -> Outcome | None:
        crew = self._crew
        if self._tickets and not self._started:
            self._started = True
            crew.begin(self._start)
            for ticket in self._tickets:
                if not ticket.done:
                    crew.submit(ticket)
        while self._tickets:
            ready = self._wait() if wait else self._poll()
            if ready is None:
                return None
            self._tickets.remove(ready)
            outcome = crew.open(ready)
            if outcome.kind is Kind.END:
                self._dropped += outcome.dropped
                self._retire(ready.worker)
                continue
            if self._jobs is None:
                self._draw()
            return outcome
        self.close()
        dropped, self._dropped = self._dropped, 0
        return Outcome(Kind.END, dropped=dropped)

    def _poll(self, seconds: float = 0, urgent: Ticket | None = None) -> Ticket | None:
        self._crew.pump(seconds, urgent)
        if self._pace.in_order:
            return self._tickets[0] if self._tickets[0].done else None
        return next((ticket for ticket in self._tickets if ticket.done), None)

    def _wait(self) -> Ticket | None:
        """Return the next finished ticket, or None on a timeout."""
        ready = self._poll()
        deadline = time.monotonic() + (self._pace.timeout or float("inf"))
        while ready is None and (left := deadline - time.monotonic()) > 0:
            ready = self._poll(min(left, _CHECK_SECONDS), urgent=self._tickets[0])
        return ready

    def _retire(self, worker: int) -> None:
        """Pass the turns of a worker whose stream has ended to the others."""
        self._active[worker] = False
        spare = [ticket for ticket in self._tickets if ticket.worker == worker]
        for ticket in spare:
            self._tickets.remove(ticket)
            self._crew.abandon(ticket)
        for _ in range(len(spare) + 1):
            self._draw()

    def delivered(self) -> None:
        if self._jobs is not None and not self._closed and self._broken is None:
            self._draw()

    def close(self) -> None:
        if self._closed or not self._crew.is_ours:
            return
        self._closed = True
        while self._tickets:
            self._crew.abandon(self._tickets.pop())
        if self._stalled:
            self._crew.stop()
        self._hand_back(self._crew)
