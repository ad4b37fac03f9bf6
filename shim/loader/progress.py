"""How far one epoch has got, counted in what the caller has been given.

Note [The position is always whole]
A signal handler may ask for the state between any two steps of ours, and an interrupt may end them
there. So the position is one immutable value, which the iterator stores as its last act before it
returns a batch. Python runs no handler between a store and a return.
"""

import dataclasses
import pickle
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from shim.fetch.result import FetchResult, ResultKind
from shim.fetch.stream_state import StreamState
from shim.loader.passes import StoreStream
from shim.sampling.plan import BatchTask, digest
from shim.sampling.position import OrderDraws, Position


class Cursor(NamedTuple):
    """The place just after one result."""

    batches: int
    steps: int
    ahead: frozenset[int] = frozenset()
    task: BatchTask | None = None
    stream_state: StreamState | None = None
    fingerprint: str | None = None
    dataset_states: tuple[bytes | None, ...] = ()  # Each worker's, of a map-style dataset.


def workers_own(states: tuple[bytes | None, ...]) -> dict[str, Any]:
    """As a position's `own` holds them."""
    return {"workers": [each and pickle.loads(each) for each in states]} if any(states) else {}


@dataclasses.dataclass(eq=False)
class Progress:
    """One epoch's."""

    start: Position
    reached: Cursor  # It includes results that the caller has not been given.
    rank: int
    order: OrderDraws | None
    store_stream: StoreStream | None
    read_ahead: Callable[[], int]  # See FrameworkAdapter.
    given: tuple[Cursor | None, Cursor | None] = (None, None)  # The latest, and the one before.
    outer: "weakref.ref[Progress] | None" = None  # The loop that this one was started in.
    was_read: bool = False
    is_finished: bool = False
    is_open: bool = True

    def __post_init__(self) -> None:
        self._first = self.reached
        self._last_step: Position | None = None

    def advance(self, result: FetchResult) -> None:
        (count, steps, ahead), task = self.reached[:3], result.task
        if task is None or task.position == count:
            count += 1
            while count in ahead:
                ahead -= {count}
                count += 1
        elif task.position > count:
            ahead |= {task.position}
        steps += result.kind is not ResultKind.EMPTY or result.was_step
        states = self.reached.dataset_states
        if states and result.diagnostics and (state := result.diagnostics.get("dataset_state")):
            states = (*states[: result.worker], state, *states[result.worker + 1 :])
        stream = result.stream_state
        self.reached = Cursor(count, steps, ahead, task, stream, result.fingerprint, states)

    @property
    def steps_given(self) -> int:
        return self.given[0].steps if self.given[0] else 0

    def position(self, batches_per_step: int) -> Position | None:
        """Return None once the caller has seen the epoch end."""
        cursor, last = self.given[0], self._last_step
        # A framework may also ask within a step, having asked at the step's start.
        is_within = last and cursor and 0 < cursor.batches - last.batches < batches_per_step
        if self.is_finished or not is_within:
            last = self._last_step = self._position(batches_per_step)
        return last

    def _position(self, batches_per_step: int) -> Position | None:
        given = self.given
        lag = min(self.read_ahead(), 1) if given[0] else 0
        if self.is_finished and not lag:
            return None
        start = dataclasses.replace(self.start, draws=self.order.saved() if self.order else {})
        own = start.own | workers_own((given[lag] or self._first).dataset_states)
        if "samplers" in own and self.order and self.order.first:
            own["first_indices"] = digest(self.order.first.indices)
        start = dataclasses.replace(start, own=own)
        if (cursor := given[lag]) is None:
            stored = self.store_stream(None) if self.store_stream else None
            batches = max(self._first.batches, start.batches)  # A framework may skip some.
            return dataclasses.replace(start, batches=batches, stream=stored)
        if spare := cursor.batches % batches_per_step:
            cursor = Cursor(cursor.batches - spare, max(cursor.steps - spare, 0), cursor.ahead)
        count, steps, ahead, task, stream, last, _ = cursor
        return dataclasses.replace(
            start,
            rank=self.rank,
            batches=count,
            steps=None if steps == count else steps,
            ahead=sorted(ahead),
            last_indices=digest(task.indices) if task and task.position == count - 1 else last,
            stream=self.store_stream(stream) if self.store_stream else None,
        )
