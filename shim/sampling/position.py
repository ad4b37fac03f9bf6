"""Where a loader is in its run, counted in what the caller has been given."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from shim.sampling import generators
from shim.sampling.plan import Job, digest

T = TypeVar("T")
States = dict[str, str]  # Encoded generator states, by path.


@dataclasses.dataclass(frozen=True)
class Position:
    """docs/resuming.md describes each field. They are stored, so none may change its meaning."""

    epoch: int = 0
    batches: int = 0
    world_size: int = 1
    rank: int = 0
    presharded: bool = False
    ahead: list[int] = dataclasses.field(default_factory=list)
    earlier: list[list[int]] = dataclasses.field(default_factory=list)
    told: list[int | None] = dataclasses.field(default_factory=list)
    draws: dict[str, States] = dataclasses.field(default_factory=dict)
    last_indices: str | None = None
    base_seed: int | None = None
    workers: int | None = None
    stream: dict[str, Any] | None = None

    @property
    def is_mid_epoch(self) -> bool:
        return bool(self.batches or self.ahead or self.earlier)


class OrderDraws:
    """Records the generator states that an epoch's order came from, or plays them back.

    A sampler draws when it is started, or for its first batch. Only what it moved is kept.
    """

    def __init__(self, held: Mapping[str, Any], seeded: bool, replay: dict[str, States]) -> None:
        self._all = {**({} if seeded else generators.GLOBALS), **held}
        self._is_replay = "start" in replay
        self.draws = dict(replay)
        if self._is_replay:
            generators.restore(held, replay.get("before", {}))
        else:
            self.draws["before"] = generators.encoded(generators.states(held))

    def run(self, phase: str, function: Callable[..., T], *args: Any) -> T:
        if not self._is_replay:
            before = generators.states(self._all)
            result = function(*args)
            after = generators.states(self._all)
            moved = {path: state for path, state in before.items() if state != after[path]}
            self.draws[phase] = generators.encoded(moved)
            return result
        # The sampler's own generators must go on from here. The global ones are the caller's.
        with generators.preserved(generators.GLOBALS):
            generators.restore(self._all, self.draws.get(phase, {}))
            return function(*args)

    def watch(self, jobs: Iterator[Job]) -> Iterator[Job]:
        if (first := self.run("first", next, jobs, None)) is not None:
            yield first
            yield from jobs


class Progress:
    """Follows one epoch. An outcome that was an error counts: the caller has had it."""

    def __init__(
        self, start: Position, skipped: int, order: OrderDraws | None, lag: Callable[[], int] | None
    ):
        self.start = start
        self.finished = False
        self.was_read = False
        self._order, self._lag = order, lag
        self._count = max(start.batches, skipped)
        self._ahead = set(start.ahead)
        # The last two, for a caller that reads one batch ahead.
        self._marks: deque[tuple[Any, ...]] = deque([(None, start.stream, start.last_indices)], 2)

    def advance(
        self, job: Job | None, stream: dict[str, Any] | None, fingerprint: str | None
    ) -> None:
        """A stream's outcome has no `job` here, and may have the state that resumes after it."""
        self._marks.append((job, stream, fingerprint))
        if job is None or job.position == self._count:
            self._count += 1
            while self._count in self._ahead:
                self._ahead.remove(self._count)
                self._count += 1
        elif job.position > self._count:
            self._ahead.add(job.position)

    def position(self, batches_per_step: int) -> Position | None:
        """Return None once the caller has seen the epoch end."""
        lag = min(self._lag() if self._lag else 0, len(self._marks) - 1)
        if self.finished and not lag:
            return None
        job, stream, last = self._marks[-1 - lag]
        count = self._count - lag
        if count % batches_per_step:
            count, job, stream, last = count - count % batches_per_step, None, None, None
        return dataclasses.replace(
            self.start,
            batches=count,
            ahead=sorted(self._ahead),
            draws=dict(self._order.draws) if self._order else {},
            last_indices=digest(job.indices) if job and job.position == count - 1 else last,
            stream=stream,
        )
