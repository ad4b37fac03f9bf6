"""The state that a loader gains when it is taken over: its epochs, position and resources."""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from shim import interrupts
from shim.backends import current, registry
from shim.engines.inline import Snapshots
from shim.engines.streams.tasks import StreamBook
from shim.errors import OptionsError
from shim.fetch import stream_state
from shim.loader import checkpoint as state_format
from shim.loader import passes, resume, warm_start
from shim.loader.epoch import Epoch, Memory
from shim.loader.iterator import BatchIterator, RollingIterator
from shim.loader.progress import Progress, Tracker
from shim.loader.resources import Resources
from shim.loader.spec import Layout
from shim.options import LastBatch, Options, Settings, batch_factor
from shim.patches import accelerate, lightning, torch_data
from shim.reporting.recorder import Tally
from shim.sampling import epochs, generators, samplers
from shim.sampling.position import Position
from shim.sampling.seeds import mix
from shim.sampling.sharding import ALONE
from shim.stats import Stats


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
        self.had_generator = False  # The sampler's generator is known to be the caller's.
        # What an integration wants to know again when it next meets this loader, or its rebuild.
        self.tags: set[str] = set()
        self._warned: set[str] = set()
        self._memory = Memory(site)
        self._identity: state_format.Identity | None = None
        self._loaded: Position | None = None
        self._starting: Position | None = None  # Of an epoch that has no iterator yet.
        self._tracker = Tracker()
        self._saves_states = False
        self._resources: Resources | None = None
        self._iterators: weakref.WeakSet[BatchIterator] = weakref.WeakSet()

    def copy_for(self, loader: Any) -> "Runtime":
        """For a copy or a pickle of `loader`. It counts its own epochs, and has its own workers."""
        listeners = epochs.listeners(torch_data.index_sampler(loader), loader.dataset)
        twin = copy.copy(self)
        twin.stats, twin.clock = copy.deepcopy(self.stats), self.clock.detached(listeners)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        left_behind = ("host", "_memory", "_starting", "_tracker", "_resources", "_iterators")
        return {name: value for name, value in vars(self).items() if name not in left_behind}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An earlier release's pickle lacks newer attributes, and has None for those left behind.
        vars(self).update(vars(Runtime(state["site"])))
        vars(self).update(item for item in state.items() if item[1] is not None)

    def configure(self, settings: Settings, changed: dict[str, tuple[Any, Any]]) -> None:
        self.settings, self.options, self.changed = settings, settings.resolved(), changed
        self._resources = self._memory.base_seed = self._memory.tuner = None

    def succeed(self, source: "Runtime") -> None:
        """Count as the same loader as `source`, of which a framework has made this copy."""
        self.site, self.stats, self.tags = source.site, source.stats, source.tags
        self.had_generator, self.host = source.had_generator, source.host
        self._warned = source._warned  # noqa: SLF001

    def close(self) -> None:
        for iterator in list(self._iterators):
            iterator.close()
        if self._resources is not None:
            self._resources.roster.close()
        self._resources = self._memory.base_seed = None

    def end_idle_workers(self) -> None:
        """As when torch's persistent iterator is shut down, so the next one draws a new seed."""
        if self._resources is not None:
            self._resources.roster.dismiss()
        self._memory.base_seed = None

    def layout(self, loader: Any) -> Layout:
        return Layout.of(loader, self.options, self.host, self.had_generator)

    def length(self, loader: Any) -> int:
        layout, rows = self.layout(loader), None
        if layout.is_stream:
            torch_data.promise_length(loader, rows := len(layout.dataset))
        return layout.length(self._memory.stream_is_dealt, rows)

    def set_epoch(self, loader: Any, epoch: int) -> None:
        pending, running = self._pending_resume(), self._tracker.latest
        self._loaded = pending if pending and pending.has_begun and pending.epoch == epoch else None
        if not (running and running.is_open and running.start.epoch == epoch):
            self._tracker.latest = None
        self._starting = None
        self.clock.choose(epoch, self.layout(loader).audience())

    def iterate(self, loader: Any) -> Iterator[Any]:
        _check_pace(loader)
        interrupts.note_handlers()
        layout, memory = self.layout(loader), self._memory
        device, reader = lightning.caller()
        if reader is not None:
            self._follow_lightning(loader, reader)
        resources = self._resources_for(loader, self.host.device if self.host else device)
        start, begun = self._begin(layout)
        tally = self._tally(loader, layout, start)
        book, is_later_pass = None, passes.carries_on(memory.book, loader)
        if layout.is_stream:
            start, book = self._open_book(loader, start, tally)
        self._starting = start
        self._follow(book)
        self._identity = None
        epoch = Epoch(loader, layout, start, memory, tally)
        foresee = warm_start.for_epoch_after(start, loader, layout)
        snapshots = self._snapshots(reader is not None, is_later_pass and start.stream is None)
        source = epoch.source(resources, begun.announce, foresee, book, snapshots)
        workers = loader.num_workers if layout.is_stream else None
        progress = Progress(
            dataclasses.replace(start, base_seed=memory.base_seed, workers=workers),
            resume.first_cursor(start, layout),
            layout.rank,
            epoch.order,
            functools.partial(passes.stored, book, is_later_pass) if book else None,
            reader and reader.lag,
        )
        length = functools.partial(layout.length, memory.stream_is_dealt)
        placer = resources.placer.for_epoch()
        iterator = BatchIterator(
            source,
            placer,
            layout,
            epoch.seed,
            tally,
            self._tracker,
            progress,
            length,
            resources.begin_epoch(),
        )
        self._iterators.add(iterator)
        self.clock.count(start.next_epoch or start.epoch + 1)
        self._tracker.begin(progress)
        self._loaded = self._starting = None
        if start.is_mid_epoch and not begun.is_callers:
            return RollingIterator(iterator, progress, functools.partial(self.iterate, loader))
        return iterator

    def _follow_lightning(self, loader: Any, reader: lightning.Reader) -> None:
        """Take the checkpoint's state, and be at no earlier epoch than the trainer."""
        current.offer_to(reader.trainer)
        if state := lightning.take_saved_state(reader.trainer, loader, _has_only_our_state):
            self.load_state_dict(loader, state)
        epoch = reader.epoch
        pending, last = self._pending_resume(), self._tracker.latest
        if pending is not None and pending.epoch < epoch:
            self._loaded = self._tracker.latest = None
        is_unused = last is not None and not last.was_read
        self.clock.rewind(
            max(last.start.epoch if last and is_unused else self.clock.upcoming, epoch)
        )

    def _pending_resume(self) -> Position | None:
        last = self._tracker.latest
        # Frameworks make iterators that they never read, which must not use up a resume.
        is_unread = last is not None and last.start.has_begun and not last.was_read
        return last.start if last and is_unread else self._loaded

    def _begin(self, layout: Layout) -> tuple[Position, epochs.Begun]:
        audience, pending = layout.audience(), self._pending_resume()
        if pending is not None:
            self.clock.rewind(pending.epoch)
        insistent = layout.host if layout.host and (layout.skipped or layout.host.skips) else None
        seeded = self.options.seed is not None
        begun = self.clock.look_ahead(audience, seeded, insistent)
        self.clock.begin(begun, audience, seeded)
        told = epochs.told(audience)
        start = resume.epoch_start(begun.epoch, layout, told, self.clock.substream)
        if pending is not None and pending.has_begun and self._resumes(pending, begun, told):
            order = {"draws": pending.draws, "base_seed": pending.base_seed}
            start = pending if pending.is_mid_epoch else dataclasses.replace(start, **order)  # type: ignore[arg-type]
        return start, begun

    @property
    def _may_ask_a_stream(self) -> bool:
        """torch never takes a dataset's state, so there has to be a sign that it will be wanted."""
        return self._saves_states or self.options.seed is not None

    def _open_book(self, loader: Any, start: Position, tally: Tally) -> tuple[Position, StreamBook]:
        book = passes.book_at(start, tally)
        if book is None:
            # A replayed epoch starts from the dataset as it is.
            earlier = None if start.is_mid_epoch else self._memory.book
            mark, to_load = passes.next_start(earlier, loader, self._may_ask_a_stream)
            book = StreamBook(mark, to_load, tally)
            start = dataclasses.replace(start, stream=stream_state.stored(mark))
        return start, book

    def _follow(self, book: StreamBook | None) -> None:
        last, self._memory.book = self._memory.book, book
        if last is not None:
            last.take_snapshot = None  # This lets go of the last pass before the next one starts.

    def _snapshots(self, is_read_ahead: bool, starts_unknown: bool) -> Snapshots:
        if is_read_ahead:
            return Snapshots.IF_DUE
        if self.host:
            return Snapshots.WHEN_ASKED_IF_DUE
        return (
            Snapshots.FIRST if starts_unknown and self._may_ask_a_stream else Snapshots.WHEN_ASKED
        )

    def _resumes(self, loaded: Position, begun: epochs.Begun, told: list[int | None]) -> bool:
        """False if the caller has asked for another epoch since the state was loaded."""
        if self.options.seed is None and len(told) == len(loaded.told):
            return told == loaded.told
        return begun.epoch == loaded.epoch

    def state_dict(self, loader: Any) -> dict[str, Any]:
        layout, self._saves_states = self.layout(loader), True
        position = self._loaded or self._position(layout) or self._next_start(loader, layout)
        # accelerate asks for the state at every batch, and a length can be slow to find.
        is_known = self._identity is not None and (layout.is_stream or layout.host)
        self._identity = identity = (
            self._identity if self._identity and is_known else layout.identity
        )
        return state_format.encode(identity, position)

    def _position(self, layout: Layout) -> Position | None:
        """Return None between epochs."""
        progress = self._tracker.running
        if progress is None and self._starting is not None:
            return self._starting
        if (progress := progress or self._tracker.latest) is None:
            return None
        position = progress.position(layout.host.batches_per_step if layout.host else 1)
        if position is None or self.clock.upcoming <= position.epoch + 1:
            return position
        return dataclasses.replace(position, next_epoch=self.clock.upcoming)

    def _next_start(self, loader: Any, layout: Layout) -> Position:
        audience = layout.audience()
        epoch, told = self.clock.upcoming, epochs.told(audience)
        # A prepared loader counts the epoch only after it has asked for this state.
        told = [epoch, *told[1:]] if layout.host else told
        start = resume.epoch_start(epoch, layout, told, self.clock.substream)
        mark, _ = passes.next_start(self._memory.book, loader, may_ask=True)
        return dataclasses.replace(
            start, base_seed=self._memory.base_seed, stream=stream_state.stored(mark)
        )

    def load_state_dict(self, loader: Any, state: object) -> None:
        layout = self.layout(loader)
        position = resume.fitted(
            state_format.decode(state, layout.identity), layout, loader.num_workers
        )
        book = None if position.is_mid_epoch else passes.book_at(position)
        self.clock.set_substream(position.substream)
        audience = layout.audience()
        same_listeners = self.options.seed is None and len(position.told) == len(audience)
        self.clock.resume(position.epoch, audience, position.told if same_listeners else None)
        if not position.is_mid_epoch and not layout.is_stream:
            generators.restore(layout.sampler_generators(), position.draws.get("before", {}))
        if loader.persistent_workers and position.base_seed is not None:
            # torch's persistent loader draws this once in its life, and the run has done so.
            self._memory.base_seed = mix(position.base_seed, position.epoch) >> 2
        self._loaded, self._starting, self._tracker.latest = position, None, None
        self._memory.book, self._saves_states, self._identity = book, True, None
        if layout.host:
            layout.host.remember(self.state_dict(loader))

    def _resources_for(self, loader: Any, frameworks: torch.device | None) -> Resources:
        device = registry.current_device(self.options, frameworks)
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
        tally = Tally(
            self.stats,
            layout.batch_size,
            must_yield,
            warning,
            self._warned,
            options.max_skipped,
            torch_data.promised_length(loader),
        )
        if options.partition and layout.given_share == ALONE:
            tally.notify(
                "partition=True does nothing here: the DistributedSampler has num_replicas=1, so "
                "all ranks get the same rows. To split them, pass process_id and num_processes."
            )
        return tally


def _has_only_our_state(loader: object) -> bool:
    method = getattr(type(loader), "state_dict", None)
    return getattr(method, "__module__", None) == "shim.loader.dataloader"


def _check_pace(loader: Any) -> None:
    if (reason := torch_data.context_obstacle(loader)) is not None:
        raise OptionsError(f"This loader cannot run, as {reason}. Use another, or no workers.")
    if loader.timeout and not loader.num_workers:
        raise OptionsError(
            f"timeout={loader.timeout} needs workers, but num_workers is 0. Remove the timeout, "
            "or use workers."
        )
    if loader.num_workers and loader.prefetch_factor == 0:
        raise OptionsError("prefetch_factor=0 would give the workers no job. Use 1 or more.")
