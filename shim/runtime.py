"""The state that a loader gains when it is taken over: its epochs, position and resources."""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from shim import foresight, resuming
from shim import state as state_format
from shim.backends import current, registry
from shim.engine import streams
from shim.epoch import Epoch, Memory
from shim.errors import OptionsError
from shim.iterator import BatchIterator, RollingIterator
from shim.layout import Layout
from shim.options import LastBatch, Options, Settings, batch_factor
from shim.patches import accelerate, lightning
from shim.resources import Resources
from shim.sampling import epochs, generators, samplers
from shim.sampling.position import Position, Progress
from shim.sampling.seeds import mix
from shim.stats import Stats
from shim.tally import Tally


class Runtime:
    """It reads the loader's attributes anew for each epoch, and never holds the loader."""

    def __init__(self, site: str) -> None:
        self.site = site
        self.stats = Stats()
        self.clock = epochs.EpochClock()
        self.settings = Settings(Options())
        self.options = Options()
        # For each attribute that the options changed: the caller's value, and ours.
        self.changed: dict[str, tuple[Any, Any]] = {}
        self.host: accelerate.Host | None = None
        # What an integration wants to know again when it next meets this loader, or its rebuild.
        self.tags: set[str] = set()
        self._warned: set[str] = set()
        self._memory = Memory(site)
        self._identity: state_format.Identity | None = None
        self._loaded: Position | None = None
        self._progress: Progress | None = None
        self._resources: Resources | None = None
        self._iterators: weakref.WeakSet[BatchIterator] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        own = {"stats": copy.deepcopy(self.stats), "clock": self.clock.detached()}
        left_behind = dict.fromkeys(["host", "_progress", "_resources", "_iterators"])
        return vars(self) | own | left_behind | {"_memory": Memory(self.site)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _iterators=weakref.WeakSet())

    def configure(self, settings: Settings, changed: dict[str, tuple[Any, Any]]) -> None:
        self.settings, self.options, self.changed = settings, settings.resolved(), changed
        self._resources = self._memory.base_seed = self._memory.tuner = None

    def succeed(self, source: "Runtime") -> None:
        """Count as the same loader as `source`, of which a framework has made this copy."""
        self.site, self.stats, self.tags = source.site, source.stats, source.tags
        self._warned = source._warned  # noqa: SLF001

    def close(self) -> None:
        for iterator in list(self._iterators):
            iterator.close()
        if self._resources is not None:
            self._resources.roster.close()
        self._resources = self._memory.base_seed = None

    def layout(self, loader: Any) -> Layout:
        return Layout.of(loader, self.options, self.host)

    def length(self, loader: Any) -> int:
        return self.layout(loader).length(self._memory.stream_is_dealt)

    def set_epoch(self, loader: Any, epoch: int) -> None:
        pending, progress = self._pending_resume(), self._progress
        self._loaded = (
            pending if pending and pending.is_mid_epoch and pending.epoch == epoch else None
        )
        is_running = progress and progress.start.epoch == epoch and len(self._iterators)
        self._progress = progress if is_running else None
        self.clock.choose(epoch, self.layout(loader).audience())

    def iterate(self, loader: Any) -> Iterator[Any]:
        _check_pace(loader)
        layout = self.layout(loader)
        resources = self._resources_for(loader)
        reader = lightning.reader()
        if reader is not None:
            self._catch_up(reader.epoch)
            current.offer_to(reader.trainer)
        start, begun = self._begin(layout)
        tally = self._tally(loader, layout, start)
        self._identity = None
        epoch = Epoch(loader, layout, start, self._memory, tally)
        foresee = foresight.for_epoch_after(start.epoch, loader, layout)
        source = epoch.source(resources, begun.announce, foresee)
        workers = loader.num_workers if layout.is_stream else None
        start = dataclasses.replace(start, base_seed=self._memory.base_seed, workers=workers)
        progress = Progress(start, layout.skipped, epoch.order, reader and reader.lag)
        self._progress = progress
        length = functools.partial(layout.length, self._memory.stream_is_dealt)
        iterator = BatchIterator(
            source, resources.placer.for_epoch(), layout, epoch.seed, tally, progress, length
        )
        self._iterators.add(iterator)
        if start.is_mid_epoch and not begun.is_callers:
            return RollingIterator(iterator, functools.partial(self.iterate, loader))
        return iterator

    def _catch_up(self, epoch: int) -> None:
        """Be at no earlier epoch than the framework that is asking for one."""
        pending, last = self._pending_resume(), self._progress
        if pending is not None and pending.epoch < epoch:
            self._loaded = self._progress = None
        is_unused = last is not None and not last.was_read
        self.clock.rewind(
            max(last.start.epoch if last and is_unused else self.clock.upcoming, epoch)
        )

    def _pending_resume(self) -> Position | None:
        last = self._progress
        # Frameworks make iterators that they never read, which must not use up a resume.
        is_unread = last is not None and last.start.is_mid_epoch and not last.was_read
        return last.start if last and is_unread else self._loaded

    def _begin(self, layout: Layout) -> tuple[Position, epochs.Begun]:
        audience, pending = layout.audience(), self._pending_resume()
        if pending is not None:
            self.clock.rewind(pending.epoch)
        insistent = layout.host if layout.host and (layout.skipped or layout.host.skips) else None
        begun = self.clock.begin(audience, self.options.seed is not None, insistent)
        self._loaded = None
        told = epochs.told(audience)
        if pending is not None and pending.is_mid_epoch and self._resumes(pending, begun, told):
            return pending, begun
        return resuming.epoch_start(begun.epoch, layout, told), begun

    def _resumes(self, loaded: Position, begun: epochs.Begun, told: list[int | None]) -> bool:
        """False if the caller has asked for another epoch since the state was loaded."""
        if self.options.seed is None and len(told) == len(loaded.told):
            return told == loaded.told
        return begun.epoch == loaded.epoch

    def state_dict(self, loader: Any) -> dict[str, Any]:
        layout = self.layout(loader)
        position = self._loaded
        if position is None and self._progress is not None:
            position = self._progress.position(layout.host.batches_per_step if layout.host else 1)
        if position is None:
            held = {} if layout.is_stream else layout.sampler_generators()
            epoch, told = self.clock.upcoming, epochs.told(layout.audience())
            position = dataclasses.replace(
                # A prepared loader counts the epoch only after it has asked for this state.
                resuming.epoch_start(epoch, layout, [epoch, *told[1:]] if layout.host else told),
                draws={"before": generators.encoded(generators.states(held))},
                base_seed=self._memory.base_seed,
            )
        if position.stream is not None:
            position = dataclasses.replace(position, stream=streams.stored(position.stream))
        # accelerate asks for the state at every batch, and a stream's length can be slow to find.
        self._identity = self._identity if self._identity and layout.is_stream else layout.identity
        return state_format.encode(self._identity, position)

    def load_state_dict(self, loader: Any, state: object) -> None:
        layout = self.layout(loader)
        position = resuming.fitted(
            state_format.decode(state, layout.identity), layout, loader.num_workers
        )
        audience = layout.audience()
        same_listeners = self.options.seed is None and len(position.told) == len(audience)
        self.clock.resume(position.epoch, audience, position.told if same_listeners else None)
        if not position.is_mid_epoch and not layout.is_stream:
            generators.restore(layout.sampler_generators(), position.draws.get("before", {}))
        if loader.persistent_workers and position.base_seed is not None:
            # torch's persistent loader draws this once in its life, and the run has done so.
            self._memory.base_seed = mix(position.base_seed, position.epoch) >> 2
        self._loaded, self._progress = position, None
        if layout.host:
            layout.host.remember(self.state_dict(loader))

    def _resources_for(self, loader: Any) -> Resources:
        device = registry.current_device(self.options, self.host.device if self.host else None)
        needs = (device, loader.num_workers, loader.pin_memory)
        if self._resources is None or not self._resources.suit(*needs):
            self._resources = Resources(*needs, self.options)
        return self._resources

    def _tally(self, loader: Any, layout: Layout, start: Position) -> Tally:
        options = self.options
        must_yield = options.last_batch is LastBatch.DROP or batch_factor(options) > 1
        must_yield = must_yield and not (start.is_mid_epoch or layout.skipped)
        callers_sampler = self.changed.get("batch_sampler", (layout.sampler,))[0]
        warning = None
        if (
            self.settings.forces_drop
            and not getattr(callers_sampler, "drop_last", False)
            and (layout.is_stream or samplers.is_sequential(layout.sampler))
        ):
            warning = (
                f"in each epoch of the unshuffled loader built at {self.site}. If it is for "
                "evaluation, build it with for_training=False. If not, pass last_batch='drop'."
            )
        profile = self.stats.profile
        profile.is_persistent, profile.is_stream = loader.persistent_workers, layout.is_stream
        return Tally(
            self.stats, layout.batch_size, must_yield, warning, self._warned, options.max_skipped
        )


def _check_pace(loader: Any) -> None:
    if loader.timeout and not loader.num_workers:
        raise OptionsError(
            f"timeout={loader.timeout} needs workers, but num_workers is 0. Remove the timeout, "
            "or use workers."
        )
    if loader.num_workers and loader.prefetch_factor == 0:
        raise OptionsError("prefetch_factor=0 would give the workers no job. Use 1 or more.")
