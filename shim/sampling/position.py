"""A point in a loader's run, and the draws that its epoch's order came from."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from shim.sampling import generators
from shim.sampling.plan import BatchTask

T = TypeVar("T")
States = dict[str, str]  # Encoded generator states, by path.


@dataclasses.dataclass(frozen=True)
class Position:
    """docs/formats.md describes each field. They are stored, so none may change its meaning."""

    epoch: int = 0
    batches: int = 0
    world_size: int = 1
    rank: int = 0
    presharded: bool = False
    ahead: list[int] = dataclasses.field(default_factory=list)
    earlier: list[list[int]] = dataclasses.field(default_factory=list)
    target_epochs: list[int | None] = dataclasses.field(default_factory=list)
    draws: dict[str, States] = dataclasses.field(default_factory=dict)
    last_indices: str | None = None
    base_seed: int | None = None
    workers: int | None = None
    stream: dict[str, Any] | None = None
    steps: int | None = None
    substream: int = 0
    next_epoch: int | None = None
    own: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_mid_epoch(self) -> bool:
        return bool(self.batches or self.ahead or self.earlier)

    @property
    def has_begun(self) -> bool:
        """Whether the epoch's order is settled, even if no batch has been given."""
        return self.is_mid_epoch or "first" in self.draws

    @property
    def steps_taken(self) -> int:
        """`batches`, less those whose samples were all skipped."""
        return self.batches if self.steps is None else self.steps


class OrderDraws:
    """Records the generator states that an epoch's order came from, or plays them back.

    A sampler draws when it is started, or for its first batch. Only what it moved is kept.
    """

    def __init__(
        self, held: Mapping[str, Any], global_ones: Mapping[str, Any], replay: dict[str, States]
    ) -> None:
        """The sampler may draw from the generators that it has `held`, and from `global_ones`."""
        self._all = {**global_ones, **held}
        self._is_replay = "start" in replay
        self._draws = dict(replay)
        # Most epochs are never saved, so these states are encoded only when they are asked for.
        self._moved: dict[str, dict[str, Any]] = {}
        self._drawing_from: dict[str, Any] | None = None
        self.first: BatchTask | None = None
        if self._is_replay:
            generators.restore(held, replay.get("before", {}))

    def saved(self) -> dict[str, States]:
        """A sampler that has yet to draw for its first batch will do so from the present states."""
        for phase, states in list(self._moved.items()):
            self._draws[phase] = generators.encoded(states)
            self._moved.pop(phase, None)
        if "first" in self._draws or self._is_replay:
            return dict(self._draws)
        states = self._drawing_from or generators.states(self._all)
        return self._draws | {"first": generators.encoded(states)}

    def run(self, phase: str, function: Callable[..., T], *args: Any) -> T:
        if self._is_replay:
            # The sampler's own generators must go on from here. The global ones are the caller's.
            with generators.preserved(generators.GLOBALS):
                generators.restore(self._all, self._draws.get(phase, {}))
                return function(*args)
        before = generators.states(self._all)
        self._drawing_from = before
        result = function(*args)
        after = generators.states(self._all)
        self._moved[phase] = {path: state for path, state in before.items() if state != after[path]}
        self._drawing_from = None
        return result

    def start_seeded(self, begin: Callable[[], T]) -> T:
        """`run` the start. A state from 0.2.0 or before has its draws under the first batch."""
        if not self._is_replay:
            return self.run("start", begin)
        first = dict(self._draws.get("first", {}))
        start = dict(self._draws["start"])
        generators.restore(self._all, first | start)
        before = generators.states(self._all)
        result = begin()
        after = generators.states(self._all)
        for path in (first.keys() - start.keys()) & before.keys():
            if before[path] != after[path]:
                start[path] = first.pop(path)
                self._draws |= {"start": start, "first": first}
        return result

    def watch(self, tasks: Iterator[BatchTask]) -> Iterator[BatchTask]:
        if (first := self.run("first", next, tasks, None)) is not None:
            self.first = first
            yield first
            yield from tasks
