"""Following a loader's epochs, counted in what the caller has been given.

Note [The position is always whole]
A signal handler may ask for the state between any two steps of ours, and an interrupt may end them
there. So the position is one immutable value, which the iterator stores as its last act before it
returns a batch. Python runs no handler between a store and a return.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from shim.sampling.plan import BatchTask, digest
from shim.sampling.position import OrderDraws, Position


class Cursor(NamedTuple):
    """The place just after one result."""

    batches: int
    steps: int
    ahead: frozenset[int] = frozenset()
    task: BatchTask | None = None
    mark: Any = None  # Resumes a stream.
    fingerprint: str | None = None


@dataclasses.dataclass(eq=False)
class Progress:
    """One epoch's."""

    start: Position
    reached: Cursor  # It includes results that the caller has not been given.
    rank: int
    order: OrderDraws | None
    store_mark: Callable[[Any], dict[str, Any] | None] | None
    lag: Callable[[], int] | None  # How many batches a framework has read ahead.
    given: tuple[Cursor | None, Cursor | None] = (None, None)  # The latest, and the one before.
    was_read: bool = False
    is_finished: bool = False
    is_open: bool = True

    def __post_init__(self) -> None:
        self._first = self.reached
        self._last_step: Position | None = None

    def advance(
        self, task: BatchTask | None, is_step: bool, mark: Any, fingerprint: str | None
    ) -> None:
        """A stream's result has no `task` here."""
        count, steps, ahead = self.reached[:3]
        if task is None or task.position == count:
            count += 1
            while count in ahead:
                ahead -= {count}
                count += 1
        elif task.position > count:
            ahead |= {task.position}
        self.reached = Cursor(count, steps + is_step, ahead, task, mark, fingerprint)

    @property
    def steps_given(self) -> int:
        return self.given[0].steps if self.given[0] else 0

    def position(self, batches_per_step: int) -> Position | None:
        """Return None once the caller has seen the epoch end."""
        cursor, last = self.given[0], self._last_step
        # accelerate's dispatcher also asks within a step, having asked at the step's start.
        is_within = last and cursor and 0 < cursor.batches - last.batches < batches_per_step
        if self.is_finished or not is_within:
            last = self._last_step = self._position(batches_per_step)
        return last

    def _position(self, batches_per_step: int) -> Position | None:
        given = self.given
        lag = min(self.lag(), 1) if self.lag and given[0] else 0
        if self.is_finished and not lag:
            return None
        start = dataclasses.replace(self.start, draws=self.order.saved() if self.order else {})
        if (cursor := given[lag]) is None:
            is_skipping = self._first.batches > start.batches
            return dataclasses.replace(start, batches=self._first.batches) if is_skipping else start
        if spare := cursor.batches % batches_per_step:
            cursor = Cursor(cursor.batches - spare, max(cursor.steps - spare, 0), cursor.ahead)
        count, steps, ahead, task, mark, last = cursor
        return dataclasses.replace(
            start,
            rank=self.rank,
            batches=count,
            steps=None if steps == count else steps,
            ahead=sorted(ahead),
            last_indices=digest(task.indices) if task and task.position == count - 1 else last,
            stream=self.store_mark(mark) if self.store_mark else None,
        )


class Tracker:
    """Which of a loader's iterators its state is about: the one that last gave a batch.

    A loop may take a look at its own loader, with `next(iter(loader))`. That iterator counts only
    from its first batch until it is dropped.
    """

    def __init__(self) -> None:
        self.latest: Progress | None = None
        self._outer: weakref.WeakKeyDictionary[Progress, weakref.ref[Progress]]
        self._outer = weakref.WeakKeyDictionary()

    @property
    def running(self) -> Progress | None:
        """The loop that is under way, if there is one."""
        latest = self.latest
        if latest is None or (latest.is_open and latest.steps_given):
            return latest
        return None if latest.steps_given else self._open_outer(latest)

    def begin(self, progress: Progress) -> None:
        if (running := self.running) is not None:
            self._outer[progress] = weakref.ref(running)
        self.latest = progress

    def close(self, progress: Progress) -> None:
        progress.is_open, outer = False, self._open_outer(progress)
        if self.latest is progress and outer and outer.steps_given > progress.steps_given:
            self.latest = outer

    def _open_outer(self, progress: Progress) -> Progress | None:
        outer = self._outer[progress]() if progress in self._outer else None
        return outer if outer is not None and outer.is_open else None
