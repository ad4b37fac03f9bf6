"""The one owner of a loader's position: its epoch, its batch and its workers' base seed."""

import dataclasses
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from shim.fetch import stream_state
from shim.loader import checkpoint, own_state, resume
from shim.loader.adapter import NO_FRAMEWORK
from shim.loader.passes import StreamPasses
from shim.loader.progress import Progress, workers_own
from shim.loader.spec import LoaderSpec
from shim.patches import torch_data
from shim.sampling import epochs, generators
from shim.sampling.base_seed import BaseSeed
from shim.sampling.epochs import EpochChoice, EpochCounter
from shim.sampling.position import OrderDraws, Position


class PositionTracker:
    """The position is the first of these that there is.

    1. A state that has been loaded, until a loop starts from it.
    2. That of the loop which is under way: the one that last gave a batch. A loop may take a look
       at its own loader, with `next(iter(loader))`. That counts only until its iterator is dropped.
    3. The start of an epoch whose iterator is being made.
    4. That of the latest loop, if it was left unfinished.
    5. The start of the next epoch.
    """

    def __init__(self) -> None:
        self.counter = EpochCounter()
        self.passes = StreamPasses()
        self.base_seed: BaseSeed | None = None
        self.loaded: Position | None = None
        self.latest: Progress | None = None
        self._starting: Position | None = None
        self._identity: checkpoint.Identity | None = None
        # The own states that the next epoch's sampler has been given, and its workers are to be.
        self.has_loaded_sampler = False
        self.for_workers: tuple[bytes | None, ...] = ()
        # Turns an epoch's start into the place where another library's state was saved.
        self.foreign: Callable[[Position, LoaderSpec], Position] | None = None

    @property
    def _running(self) -> Progress | None:
        latest = self.latest
        if latest is None or (latest.is_open and latest.steps_given):
            return latest
        return None if latest.steps_given else _open_outer(latest)

    @property
    def is_unused(self) -> bool:
        return not (self.latest or self.loaded or self._starting or self.counter.upcoming)

    def forget(self) -> None:
        """The next loop starts the epoch that is due, or that was begun and never read."""
        if self.latest is not None and not self.latest.was_read:
            self.counter.upcoming = self.latest.start.epoch
        self.loaded = self.latest = self._starting = None

    @property
    def _pending_resume(self) -> Position | None:
        last = self.latest
        # Frameworks make iterators that they never read, which must not use up a resume.
        return last.start if last and last.start.has_begun and not last.was_read else self.loaded

    def set_epoch(self, epoch: int, spec: LoaderSpec) -> None:
        pending, last = self._pending_resume, self.latest
        self.loaded = pending if pending and pending.has_begun and pending.epoch == epoch else None
        if not (last and last.is_open and last.start.epoch == epoch):
            self.latest = None
        self._starting = None
        self.counter.choose(epoch, spec.targets())

    def catch_up(self, epoch: int, unused: int | None) -> None:
        """Be at no earlier epoch than a trainer. It may have begun an `unused` one, and left it."""
        pending, last = self._pending_resume, self.latest
        if pending is not None and pending.epoch < epoch:
            self.loaded = self.latest = None
        own = last.start.epoch if last and not last.was_read else self.counter.upcoming
        self.counter.upcoming = max(own if unused is None else unused, epoch)

    def leave_loaded_pass(self) -> None:
        """Go on as after a `break` at the place that was loaded."""
        if (loaded := self.loaded) is not None:
            self.counter.count(loaded.next_epoch or loaded.epoch + loaded.has_begun)
            self.loaded = None if loaded.has_begun else loaded

    def trust_loaded_order(self) -> None:
        """For a pass with nothing left, whose sampler may be at the next epoch when it is read."""
        self.loaded = self.loaded and dataclasses.replace(self.loaded, last_indices=None)

    def begin(self, spec: LoaderSpec) -> tuple[Position, EpochChoice]:
        """Return where a new loop starts. Until `follow`, its epoch stays the next one."""
        targets, pending, seeded = (
            spec.targets(),
            self._pending_resume,
            spec.options.seed is not None,
        )
        if pending is not None:
            self.counter.upcoming = pending.epoch
        is_skipping = spec.skipped or spec.adapter.skips_batches()
        authoritative = spec.adapter.epoch_target() if is_skipping else None
        choice = self.counter.begin(targets, seeded, authoritative)
        start = self._epoch_start(choice.epoch, spec, epochs.target_epochs(targets))
        if pending is not None and pending.has_begun and _is_same_epoch(pending, start, seeded):
            start = dataclasses.replace(start, draws=pending.draws, base_seed=pending.base_seed)
            start = pending if pending.is_mid_epoch else dataclasses.replace(start, own=pending.own)
            self.has_loaded_sampler = own_state.load_samplers(start.own, spec)
            self.for_workers = own_state.for_workers(start.own)
        elif (last := self.latest) and last.start.own.get("workers") and last.given[0] is None:
            # A resumed epoch with nothing left has started no worker.
            self.for_workers = self._of_kept_workers(spec)
        if self.foreign is not None:
            start, self.foreign = resume.fitted(self.foreign(start, spec), spec), None
            self._load_own(start, spec)
            self.has_loaded_sampler = not start.has_begun
        self._starting = start = self.passes.begin(start, spec) if spec.is_stream else start
        self._identity = None
        return start, choice

    def _epoch_start(self, epoch: int, spec: LoaderSpec, targets: list[int | None]) -> Position:
        held = {} if spec.is_stream else spec.sampler_generators()
        return Position(
            epoch,
            world_size=spec.shard.world,
            rank=spec.rank,
            presharded=spec.given_shard is not None,
            target_epochs=targets,
            substream=self.counter.substream,
            draws={"before": generators.encoded(generators.states(held))},
            own=own_state.of_samplers(spec),
        )

    def choose_base_seed(
        self, start: Position, spec: LoaderSpec, generator: torch.Generator | None
    ) -> bool:
        """For an epoch with no seed. Return whether it has drawn one, as torch would now."""
        if start.has_begun and (saved := start.base_seed) is not None:
            # The unbroken run drew long ago. A replay needs its draws, and anything else new ones.
            is_replayed = spec.is_stream and stream_state.keeps_draws(start.stream)
            is_new = start.is_mid_epoch and not is_replayed
            self.base_seed = BaseSeed.resumed(saved, start.batches) if is_new else BaseSeed(saved)
            return False
        if spec.draws_one_base_seed and self.base_seed is not None:
            return False
        self.base_seed = BaseSeed(torch_data.draw_base_seed(generator))
        return True

    def new_progress(self, start: Position, spec: LoaderSpec, order: OrderDraws | None) -> Progress:
        workers = spec.num_workers if spec.is_stream else None
        base_seed = self.base_seed.value if self.base_seed else None
        states = self.for_workers or self._of_kept_workers(spec) or (None,) * spec.num_workers
        self.has_loaded_sampler, self.for_workers = False, ()
        return Progress(
            dataclasses.replace(start, base_seed=base_seed, workers=workers),
            resume.first_cursor(start, spec)._replace(
                dataset_states=states if self.asks_workers(spec) else ()
            ),
            spec.rank,
            order,
            self.passes.state_store(spec),
            spec.adapter.read_ahead,
        )

    def asks_workers(self, spec: LoaderSpec) -> bool:
        """Whether they send a map-style dataset's own state with each batch."""
        is_fixed = spec.num_workers > 0 and not spec.is_tuned
        return spec.has_map_state and is_fixed and self.passes.may_ask(spec)

    def _of_kept_workers(self, spec: LoaderSpec) -> tuple[bytes | None, ...]:
        return self.latest.reached.dataset_states if self.latest and spec.keeps_dataset else ()

    def follow(self, progress: Progress) -> None:
        """The loop has its iterator."""
        self.counter.count(progress.start.next_epoch or progress.start.epoch + 1)
        progress.outer = None if (running := self._running) is None else weakref.ref(running)
        self.latest = progress
        self.loaded = self._starting = None

    def take_up(self, progress: Progress, spec: LoaderSpec) -> bool:
        """For an unseeded loop that was started before the caller could choose its epoch.

        False if it has read a sampler too early. The next loop then makes the same draws.
        """
        start, counter, targets = progress.start, self.counter, spec.targets()
        counter.upcoming = counter.upcoming if counter.is_chosen else start.epoch
        now = epochs.target_epochs(targets)
        if now != start.target_epochs and spec.num_workers and progress.order is not None:
            begun: dict[str, Any] = {"draws": progress.order.saved(), "base_seed": start.base_seed}
            self.latest, self.foreign = None, lambda new, _: dataclasses.replace(new, **begun)
            return False
        epoch = counter.begin(targets, False, None).epoch
        progress.start = dataclasses.replace(start, epoch=epoch, target_epochs=now)
        counter.count(epoch + 1)
        self.latest = progress
        return True

    def close(self, progress: Progress) -> None:
        progress.is_open, outer = False, _open_outer(progress)
        if self.latest is progress and outer and outer.steps_given >= progress.steps_given:
            self.latest = outer

    def state_dict(self, spec: LoaderSpec) -> dict[str, Any]:
        self.passes.saves_states = True
        position = self.loaded or self._within_an_epoch(spec) or self._next_start(spec)
        if spec.has_map_state and position is not self.loaded:
            position = dataclasses.replace(position, own=position.own | own_state.of_dataset(spec))
            is_lacking = "dataset" in position.own and "workers" not in position.own
            if position.is_mid_epoch and spec.num_workers and is_lacking:
                warnings.warn(
                    "This state lacks the dataset's own from the workers, so after a resume they "
                    "start from the training process's. Give a fixed number of workers, and pass a "
                    "seed or call state_dict() once before training.",
                    stacklevel=3,
                )
        # A framework may ask for the state at every batch, and a length can be slow to find.
        if self._identity is None or not (spec.is_stream or spec.adapter is not NO_FRAMEWORK):
            self._identity = spec.identity
        return checkpoint.encode(self._identity, position)

    def _within_an_epoch(self, spec: LoaderSpec) -> Position | None:
        progress = self._running
        if progress is None and self._starting is not None:
            return self._starting
        if (progress := progress or self.latest) is None:
            return None
        position = progress.position(spec.adapter.batches_per_step())
        if position is None or self.counter.upcoming <= position.epoch + 1:
            return position
        return dataclasses.replace(position, next_epoch=self.counter.upcoming)

    def _next_start(self, spec: LoaderSpec) -> Position:
        epoch, targets = self.counter.upcoming, epochs.target_epochs(spec.targets())
        # A framework counts the epoch only after it has asked for this state.
        targets = [epoch, *targets[1:]] if spec.adapter.epoch_target() else targets
        start = self._epoch_start(epoch, spec, targets)
        base_seed = self.base_seed.value if self.base_seed else None
        own, stream = (
            start.own | workers_own(self._of_kept_workers(spec)),
            self.passes.next_start(spec),
        )
        return dataclasses.replace(start, base_seed=base_seed, stream=stream, own=own)

    def load_state_dict(self, state: object, spec: LoaderSpec) -> None:
        position = resume.fitted(checkpoint.decode(state, spec.identity), spec)
        self.has_loaded_sampler = own_state.load_samplers(position.own, spec)
        self._load_own(position, spec)
        self.passes.load(position, spec)
        self.foreign = None
        self.counter.set_substream(position.substream)
        self.resume_epoch(position, spec)
        if not position.is_mid_epoch and not spec.is_stream:
            generators.restore(spec.sampler_generators(), position.draws.get("before", {}))
        self.loaded, self._starting, self.latest, self._identity = position, None, None, None

    def resume_epoch(self, position: Position, spec: LoaderSpec) -> None:
        """Put the samplers and the dataset back at its epoch."""
        targets = spec.targets()
        has_own = spec.options.seed is None and len(position.target_epochs) == len(targets)
        self.counter.resume(position.epoch, targets, position.target_epochs if has_own else None)

    def _load_own(self, position: Position, spec: LoaderSpec) -> None:
        own_state.load_dataset(position.own, spec)
        self.for_workers = own_state.for_workers(position.own)
        if spec.draws_one_base_seed and position.base_seed is not None:
            # torch's persistent loader draws this once in its life, and the run has done so.
            self.base_seed = BaseSeed.resumed(position.base_seed, position.epoch)


def _open_outer(progress: Progress) -> Progress | None:
    outer = progress.outer() if progress.outer else None
    return outer if outer is not None and outer.is_open else None


def _is_same_epoch(loaded: Position, start: Position, seeded: bool) -> bool:
    """False if the caller has asked for another epoch since the state was loaded."""
    if not seeded and len(start.target_epochs) == len(loaded.target_epochs):
        return start.target_epochs == loaded.target_epochs
    return start.epoch == loaded.epoch
