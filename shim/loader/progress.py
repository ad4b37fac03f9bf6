"""How far one loop has got, counted in what the caller has been given.

Note [The position is always whole]
A signal handler may ask for the state between any two steps of ours, and an interrupt may end them
there. So the position is one immutable value, which the iterator stores as its last act before it
returns a batch. Python runs no handler between a store and a return.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from shim.fetch.result import FetchResult, ResultKind
from shim.fetch.stream_state import StreamState
from shim.fetch.worker_state import WorkerStates, advanced
from shim.loader import own_state
from shim.sampling.plan import BatchTask, digest, fingerprint
from shim.sampling.position import OrderDraws, Position

# It turns the place of a stream's readers into the form that a loader's state holds.
StoreStream = Callable[[StreamState | None], dict[str, Any] | None]


class Cursor(NamedTuple):
    """The place just after one result."""

    batches: int
    steps: int
    ahead: frozenset[int] = frozenset()
    task: BatchTask | None = None
    stream_state: StreamState | None = None
    fingerprint: str | None = None
    # These are the states of the workers' copies of a map-style dataset.
    dataset_states: WorkerStates = ()


@dataclasses.dataclass(eq=False)
class Progress:
    """How far the training loop has got in one epoch. The loop's iterator keeps it up to date."""

    start: Position
    reached: Cursor  # It includes results that the caller has not been given.
    rank: int
    order: OrderDraws | None
    store_stream: StoreStream | None
    read_ahead: Callable[[], int]  # See FrameworkAdapter.
    # These are the places after the latest batch that was given, and after the one before it.
    given: tuple[Cursor | None, Cursor | None] = (None, None)
    was_read: bool = False
    is_finished: bool = False
    state_error: str | None = None  # This says why a worker could not send its dataset's state.

    def __post_init__(self) -> None:
        self._first = self.reached
        self._last_step: Position | None = None

    def can_be_renumbered(self, start: Position, num_workers: int) -> bool:
        """With workers, a sampler has been read already, and a later `set_epoch` came too late."""
        has_read_sampler = num_workers > 0 and self.order is not None
        return start.target_epochs == self.start.target_epochs or not has_read_sampler

    def with_same_draws(self, start: Position) -> Position:
        """Return `start` for a loop that takes the place of this unread one."""
        assert self.order is not None
        return dataclasses.replace(start, draws=self.order.saved(), base_seed=self.start.base_seed)

    def renumber(self, start: Position) -> None:
        """Take the epoch of `start`. This loop was made before the caller could choose one."""
        self.start = dataclasses.replace(
            self.start, epoch=start.epoch, target_epochs=start.target_epochs
        )

    def advance(self, result: FetchResult) -> None:
        count, steps, ahead, _, _, _, states = self.reached
        task = result.task
        if task is None or task.position == count:
            count += 1
            while count in ahead:
                ahead -= {count}
                count += 1
        elif task.position > count:
            ahead |= {task.position}
        if result.kind is not ResultKind.EMPTY or result.was_step:
            steps += 1
        if states and task is not None:
            worker = result.worker
            state = advanced(states[worker], task, result.dataset_state)
            states = (*states[:worker], state, *states[worker + 1 :])
            if result.diagnostics:
                self.state_error = result.diagnostics.get("state_error", self.state_error)
        stream = result.stream_state
        self.reached = Cursor(count, steps, ahead, task, stream, result.fingerprint, states)

    @property
    def steps_given(self) -> int:
        latest = self.given[0]
        return 0 if latest is None else latest.steps

    @property
    def has_seen_the_end(self) -> bool:
        """A framework that reads ahead sees the epoch's end before its training loop does."""
        return self.is_finished and not (self.given[0] and self.read_ahead())

    def position(self, batches_per_step: int) -> Position | None:
        """Return None once the caller has seen the epoch end."""
        if self.is_finished or not self._is_within_a_step(batches_per_step):
            self._last_step = self._position(batches_per_step)
        return self._last_step

    def _is_within_a_step(self, batches_per_step: int) -> bool:
        """A framework may ask for the state within a step, having asked at the step's start."""
        latest = self.given[0]
        if latest is None or self._last_step is None:
            return False
        return 0 < latest.batches - self._last_step.batches < batches_per_step

    def _position(self, batches_per_step: int) -> Position | None:
        if self.has_seen_the_end:
            return None
        latest, previous = self.given
        cursor = previous if latest is not None and self.read_ahead() else latest
        start = self._start_with_states(cursor or self._first)
        if cursor is None:
            batches = max(self._first.batches, start.batches)  # A framework may skip some.
            return dataclasses.replace(start, batches=batches, stream=self._stored(None))
        if spare := cursor.batches % batches_per_step:
            cursor = Cursor(cursor.batches - spare, max(cursor.steps - spare, 0), cursor.ahead)
        last_indices = cursor.fingerprint
        if cursor.task is not None and cursor.task.position == cursor.batches - 1:
            last_indices = fingerprint(cursor.task.indices)
        return dataclasses.replace(
            start,
            rank=self.rank,
            batches=cursor.batches,
            steps=None if cursor.steps == cursor.batches else cursor.steps,
            ahead=sorted(cursor.ahead),
            last_indices=last_indices,
            stream=self._stored(cursor.stream_state),
        )

    def _start_with_states(self, cursor: Cursor) -> Position:
        """Return the epoch's start, with its order's draws and the workers' states at `cursor`."""
        own = dict(self.start.own)
        if any(cursor.dataset_states):
            own = own_state.without_workers(own) | own_state.of_workers(cursor.dataset_states)
        if self.order is None:
            return dataclasses.replace(self.start, draws={}, own=own)
        if "samplers" in own and self.order.first is not None:
            own["first_indices"] = digest(self.order.first.indices)
        return dataclasses.replace(self.start, draws=self.order.saved(), own=own)

    def _stored(self, stream: StreamState | None) -> dict[str, Any] | None:
        return None if self.store_stream is None else self.store_stream(stream)
