"""The state machine for a loader's position. No other file changes that position.

Note [The position's states]

| State | The position is |
|---|---|
| `BetweenEpochs` | The start of the next epoch |
| `Loaded` | That of a saved state, until a loop starts from it |
| `Starting` | The start of an epoch whose iterator is being made |
| `Running` | After the last batch that the loop was given |
| `Left` | Where the latest loop was left, before its end |

| Transition | From | To |
|---|---|---|
| `load` | Any | `Loaded` |
| `set_epoch`, `start_at` | Any | `BetweenEpochs`, unless the state is already in that epoch |
| `begin` | Any but a loop under way | `Starting`, or `Loaded` if it is to resume |
| `run` | Any | `Running` |
| `give_batch` | Any but `Loaded` | `Running`, with the loop that gives the batch |
| `close` | `Running` | `Left`, `BetweenEpochs`, or `Running` with the loop around this one |

A loop may take a look at its own loader, with `next(iter(loader))`. The look is a loop too. Its
position counts only until its iterator is dropped, or the loop around it gives another batch.

A signal handler may ask for the position at any moment, so a transition stores the state once.
"""

import dataclasses
import weakref

from shim.loader.adapter import Outlook
from shim.loader.progress import Progress
from shim.loader.spec import LoaderSpec
from shim.sampling import epochs
from shim.sampling.epochs import EpochChoice, EpochCounter
from shim.sampling.position import Position
from shim.sampling.series import Numbering


@dataclasses.dataclass(frozen=True)
class BetweenEpochs:
    pass


@dataclasses.dataclass(frozen=True)
class Loaded:
    position: Position


@dataclasses.dataclass(frozen=True)
class Starting:
    position: Position


@dataclasses.dataclass(frozen=True)
class Running:
    loop: Progress


@dataclasses.dataclass(frozen=True)
class Left:
    loop: Progress


State = BetweenEpochs | Loaded | Starting | Running | Left


class PositionTracker:
    """Keeps the position of one loader. See Note [The position's states]."""

    def __init__(
        self,
        numbering: Numbering,
        next_epoch: int = 0,
        is_chosen: bool = False,
        loaded: Position | None = None,
    ) -> None:
        """The arguments after `numbering` are for a loader that is unpickled."""
        self._numbering = numbering
        self._counter = EpochCounter(next_epoch, is_chosen)
        self._state: State = BetweenEpochs() if loaded is None else Loaded(loaded)
        # For each loop whose iterator is open, the loop that was under way when it was made.
        self._outer_loops: dict[Progress, weakref.ref[Progress] | None] = {}

    # These only read the state.

    @property
    def next_epoch(self) -> int:
        return self._counter.upcoming

    @property
    def is_next_epoch_chosen(self) -> bool:
        """Whether the caller has named the next epoch, with `set_epoch`."""
        return self._counter.is_chosen

    @property
    def loaded(self) -> Position | None:
        state = self._state
        return state.position if isinstance(state, Loaded) else None

    @property
    def epoch_under_way(self) -> int | None:
        loop = self._loop_under_way()
        return None if loop is None else loop.start.epoch

    @property
    def is_unused(self) -> bool:
        return isinstance(self._state, BetweenEpochs) and self.next_epoch == 0

    def outlook(self) -> Outlook:
        """Say where the next loop would start, if an unread iterator used up no epoch."""
        unread = self._unread_loop()
        epoch = self.next_epoch if unread is None else unread.start.epoch
        return Outlook(epoch, self._unused_resume())

    def within_an_epoch(self, batches_per_step: int) -> Position | None:
        """Return the position, or None if it is the start of the next epoch."""
        state = self._state
        if isinstance(state, BetweenEpochs):
            return None
        if isinstance(state, Loaded | Starting):
            return state.position
        loop = self._loop_under_way() or state.loop
        position = loop.position(batches_per_step)
        if position is not None and self.next_epoch > position.epoch + 1:
            # A look at the loader has used up an epoch's number.
            return dataclasses.replace(position, next_epoch=self.next_epoch)
        return position

    def start_of_next_epoch(self, spec: LoaderSpec) -> Position:
        target_epochs = epochs.target_epochs(spec.targets())
        if spec.adapter.epoch_target():
            # A framework counts the epoch only after it has asked for this state.
            target_epochs[0] = self.next_epoch
        return self._start_of(self.next_epoch, spec, target_epochs)

    def _start_of(self, epoch: int, spec: LoaderSpec, target_epochs: list[int | None]) -> Position:
        return Position(
            epoch,
            world_size=spec.shard.world,
            rank=spec.rank,
            presharded=spec.given_shard is not None,
            target_epochs=target_epochs,
            substream=self._numbering.substream,
        )

    def _unread_loop(self) -> Progress | None:
        state = self._state
        if isinstance(state, Running | Left) and not state.loop.was_read:
            return state.loop
        return None

    def _unused_resume(self) -> Position | None:
        """Frameworks make iterators that they never read, which must not use up a resume."""
        unread = self._unread_loop()
        if unread is not None and unread.start.has_begun:
            return unread.start
        return self.loaded

    def _loop_under_way(self) -> Progress | None:
        """Return the open loop that gave the last batch, if there is one."""
        state = self._state
        if not isinstance(state, Running):
            return None
        if not state.loop.steps_given:
            return self._open_loop_around(state.loop)
        return state.loop if state.loop in self._outer_loops else None

    def _open_loop_around(self, loop: Progress) -> Progress | None:
        reference = self._outer_loops.get(loop)
        outer = None if reference is None else reference()
        return outer if outer in self._outer_loops else None

    # These are the transitions.

    def join_series(self, next_epoch: int, distributed_samplers: list[object]) -> None:
        """Go on counting where the loader that this one replaces left off."""
        if distributed_samplers:
            self._counter.watch(distributed_samplers)
        self._counter.upcoming = next_epoch

    def load(self, position: Position, spec: LoaderSpec) -> None:
        """Go to a saved position, and put the samplers and the dataset back at its epoch."""
        targets = spec.targets()
        has_own_epochs = spec.options.seed is None and len(position.target_epochs) == len(targets)
        own_epochs = position.target_epochs if has_own_epochs else None
        self._counter.resume(position.epoch, targets, own_epochs)
        self._numbering.set_substream(position.substream)
        self._state = Loaded(position)

    def set_epoch(self, epoch: int, spec: LoaderSpec) -> None:
        """The caller has named the next epoch. A resume within that epoch still holds."""
        state = self._state
        resume = self._unused_resume()
        is_running_it = isinstance(state, Running) and state.loop.start.epoch == epoch
        if resume is not None and resume.has_begun and resume.epoch == epoch:
            self._state = state if is_running_it else Loaded(resume)
        elif not is_running_it:
            self._state = BetweenEpochs()
        self._counter.choose(epoch, spec.targets())

    def start_at(self, epoch: int) -> None:
        """A framework has decided that the next loop is the whole of this epoch."""
        resume = self._unused_resume()
        if resume is not None and (resume.has_begun or resume.epoch != epoch):
            self._state = BetweenEpochs()
        self._counter.upcoming = epoch
        self._numbering.series.count(epoch)

    def choose_start(self, spec: LoaderSpec) -> tuple[Position, EpochChoice]:
        """Return where a new loop starts. Until `run`, its epoch stays the next one."""
        targets = spec.targets()
        is_seeded = spec.options.seed is not None
        resume = self._unused_resume()
        if resume is not None:
            self._counter.upcoming = resume.epoch
        is_skipping = spec.skipped or spec.adapter.skips_batches()
        authoritative = spec.adapter.epoch_target() if is_skipping else None
        choice = self._counter.begin(targets, is_seeded, authoritative)
        start = self._start_of(choice.epoch, spec, epochs.target_epochs(targets))
        if resume is None or not resume.has_begun or not _is_same_epoch(resume, start, is_seeded):
            return start, choice
        if resume.is_mid_epoch:
            return resume, choice
        same_order = dataclasses.replace(
            start, draws=resume.draws, base_seed=resume.base_seed, own=resume.own
        )
        return same_order, choice

    def begin(self, start: Position) -> None:
        """An iterator is being made, which will start from `start`."""
        resume = self._unused_resume()
        if resume is not None:
            self._state = Loaded(resume)
        elif self._loop_under_way() is None:
            self._state = Starting(start)

    def run(self, loop: Progress) -> None:
        """The iterator has been made."""
        following = loop.start.next_epoch or loop.start.epoch + 1
        self._counter.count(following)
        self._numbering.series.count(following)
        outer = self._loop_under_way()
        self._outer_loops[loop] = None if outer is None else weakref.ref(outer)
        self._state = Running(loop)

    def give_batch(self, loop: Progress) -> bool:
        """The loop is about to give a batch. Return False if a state was loaded after its start."""
        state = self._state
        if type(state) is Running and state.loop is loop:
            return True
        if isinstance(state, Loaded):
            return False
        self._state = Running(loop)
        return True

    def close(self, loop: Progress) -> None:
        """The loop has ended, or its iterator has been dropped."""
        state = self._state
        if isinstance(state, Running) and state.loop is loop:
            outer = self._open_loop_around(loop)
            if outer is not None and outer.steps_given >= loop.steps_given:
                self._state = Running(outer)
            elif loop.has_seen_the_end:
                self._state = BetweenEpochs()
            else:
                self._state = Left(loop)
        self._outer_loops.pop(loop, None)


def _is_same_epoch(loaded: Position, start: Position, is_seeded: bool) -> bool:
    """Return False if the caller has asked for another epoch since the state was loaded."""
    if not is_seeded and len(start.target_epochs) == len(loaded.target_epochs):
        return start.target_epochs == loaded.target_epochs
    return start.epoch == loaded.epoch
