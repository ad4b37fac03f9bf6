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
from shim.engines.streams.tasks import StreamTasks
from shim.errors import OptionsError
from shim.fetch import stream_state
from shim.loader import checkpoint as state_format
from shim.loader import passes, resume, warm_start
from shim.loader.epoch import Epoch, Memory
from shim.loader.iterator import BatchIterator, RollingIterator
from shim.loader.progress import Progress, Tracker
from shim.loader.resources import Resources
from shim.loader.spec import LoaderSpec
from shim.options import LastBatch, Options, Settings, batch_factor
from shim.patches import accelerate, lightning, torch_data
from shim.reporting.recorder import EpochRecorder
from shim.sampling import epochs, generators, samplers
from shim.sampling.position import Position
from shim.sampling.seeds import mix
from shim.sampling.sharding import SINGLE_PROCESS
from shim.stats import Stats


class Runtime:
    """It reads the loader's attributes anew for each epoch, and never holds the loader."""

    def __init__(self, site: str) -> None:
        self.site = site
        self.stats = Stats()
        self.counter = epochs.EpochCounter()
        self.settings = Settings(Options())
        self.options = Options()
        # For each attribute that the options changed: the caller's value, and ours.
        self.changed: dict[str, tuple[Any, Any]] = {}
        self.host: accelerate.PreparedLoader | None = None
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
        epoch_targets = epochs.epoch_targets(torch_data.index_sampler(loader), loader.dataset)
        twin = copy.copy(self)
        twin.stats, twin.counter = copy.deepcopy(self.stats), self.counter.detached(epoch_targets)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        left_behind = ("host", "_memory", "_starting", "_tracker", "_resources", "_iterators")
        return {name: value for name, value in vars(self).items() if name not in left_behind}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An earlier release's pickle lacks newer attributes, and has None for those left behind.
        vars(self).update(vars(Runtime(state["site"])))
        state["counter"] = state.pop("clock", None) or state["counter"]
        vars(self).update(item for item in state.items() if item[1] is not None)

    def configure(self, settings: Settings, changed: dict[str, tuple[Any, Any]]) -> None:
        self.settings, self.options, self.changed = settings, settings.resolved(), changed
        self._resources = self._memory.base_seed = self._memory.tuner = None

    def inherit_from(self, source: "Runtime") -> None:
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

    def spec(self, loader: Any) -> LoaderSpec:
        return LoaderSpec.of(loader, self.options, self.host, self.had_generator)

    def length(self, loader: Any) -> int:
        spec, rows = self.spec(loader), None
        if spec.is_stream:
            torch_data.promise_length(loader, rows := len(spec.dataset))
        return spec.length(self._memory.stream_is_sharded, rows)

    def set_epoch(self, loader: Any, epoch: int) -> None:
        pending, running = self._pending_resume(), self._tracker.latest
        self._loaded = pending if pending and pending.has_begun and pending.epoch == epoch else None
        if not (running and running.is_open and running.start.epoch == epoch):
            self._tracker.latest = None
        self._starting = None
        self.counter.choose(epoch, self.spec(loader).targets())

    def iterate(self, loader: Any) -> Iterator[Any]:
        _check_pace(loader)
        interrupts.note_handlers()
        spec, memory = self.spec(loader), self._memory
        device, reader = lightning.caller()
        if reader is not None:
            self._follow_lightning(loader, reader)
        resources = self._resources_for(loader, self.host.device if self.host else device)
        start, choice = self._begin(spec)
        recorder = self._recorder(loader, spec, start)
        book, is_later_pass = None, passes.carries_on(memory.book, loader)
        if spec.is_stream:
            start, book = self._open_book(loader, start, recorder)
        self._starting = start
        self._follow(book)
        self._identity = None
        epoch = Epoch(loader, spec, start, memory, recorder)
        foresee = warm_start.for_epoch_after(start, loader, spec)
        snapshots = self._snapshots(reader is not None, is_later_pass and start.stream is None)
        source = epoch.source(resources, choice.worker_epoch, foresee, book, snapshots)
        workers = loader.num_workers if spec.is_stream else None
        progress = Progress(
            dataclasses.replace(start, base_seed=memory.base_seed, workers=workers),
            resume.first_cursor(start, spec),
            spec.rank,
            epoch.order,
            functools.partial(passes.stored, book, is_later_pass) if book else None,
            reader and reader.lag,
        )
        length = functools.partial(spec.length, memory.stream_is_sharded)
        placer = resources.placer.for_epoch()
        iterator = BatchIterator(
            source,
            placer,
            spec,
            epoch.seed,
            recorder,
            self._tracker,
            progress,
            length,
            resources.begin_epoch(),
        )
        self._iterators.add(iterator)
        self.counter.count(start.next_epoch or start.epoch + 1)
        self._tracker.begin(progress)
        self._loaded = self._starting = None
        if start.is_mid_epoch and not choice.is_callers:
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
        self.counter.rewind(
            max(last.start.epoch if last and is_unused else self.counter.upcoming, epoch)
        )

    def _pending_resume(self) -> Position | None:
        last = self._tracker.latest
        # Frameworks make iterators that they never read, which must not use up a resume.
        is_unread = last is not None and last.start.has_begun and not last.was_read
        return last.start if last and is_unread else self._loaded

    def _begin(self, spec: LoaderSpec) -> tuple[Position, epochs.EpochChoice]:
        targets, pending = spec.targets(), self._pending_resume()
        if pending is not None:
            self.counter.rewind(pending.epoch)
        authoritative = spec.host if spec.host and (spec.skipped or spec.host.skips) else None
        seeded = self.options.seed is not None
        choice = self.counter.look_ahead(targets, seeded, authoritative)
        self.counter.begin(choice, targets, seeded)
        told = epochs.told(targets)
        start = resume.epoch_start(choice.epoch, spec, told, self.counter.substream)
        if pending is not None and pending.has_begun and self._resumes(pending, choice, told):
            order = {"draws": pending.draws, "base_seed": pending.base_seed}
            start = pending if pending.is_mid_epoch else dataclasses.replace(start, **order)  # type: ignore[arg-type]
        return start, choice

    @property
    def _may_ask_a_stream(self) -> bool:
        """torch never takes a dataset's state, so there has to be a sign that it will be wanted."""
        return self._saves_states or self.options.seed is not None

    def _open_book(
        self, loader: Any, start: Position, recorder: EpochRecorder
    ) -> tuple[Position, StreamTasks]:
        book = passes.book_at(start, recorder)
        if book is None:
            # A replayed epoch starts from the dataset as it is.
            earlier = None if start.is_mid_epoch else self._memory.book
            mark, to_load = passes.next_start(earlier, loader, self._may_ask_a_stream)
            book = StreamTasks(mark, to_load, recorder)
            start = dataclasses.replace(start, stream=stream_state.stored(mark))
        return start, book

    def _follow(self, book: StreamTasks | None) -> None:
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

    def _resumes(
        self, loaded: Position, choice: epochs.EpochChoice, told: list[int | None]
    ) -> bool:
        """False if the caller has asked for another epoch since the state was loaded."""
        if self.options.seed is None and len(told) == len(loaded.told):
            return told == loaded.told
        return choice.epoch == loaded.epoch

    def state_dict(self, loader: Any) -> dict[str, Any]:
        spec, self._saves_states = self.spec(loader), True
        position = self._loaded or self._position(spec) or self._next_start(loader, spec)
        # accelerate asks for the state at every batch, and a length can be slow to find.
        is_known = self._identity is not None and (spec.is_stream or spec.host)
        self._identity = identity = self._identity if self._identity and is_known else spec.identity
        return state_format.encode(identity, position)

    def _position(self, spec: LoaderSpec) -> Position | None:
        """Return None between epochs."""
        progress = self._tracker.running
        if progress is None and self._starting is not None:
            return self._starting
        if (progress := progress or self._tracker.latest) is None:
            return None
        position = progress.position(spec.host.batches_per_step if spec.host else 1)
        if position is None or self.counter.upcoming <= position.epoch + 1:
            return position
        return dataclasses.replace(position, next_epoch=self.counter.upcoming)

    def _next_start(self, loader: Any, spec: LoaderSpec) -> Position:
        targets = spec.targets()
        epoch, told = self.counter.upcoming, epochs.told(targets)
        # A prepared loader counts the epoch only after it has asked for this state.
        told = [epoch, *told[1:]] if spec.host else told
        start = resume.epoch_start(epoch, spec, told, self.counter.substream)
        mark, _ = passes.next_start(self._memory.book, loader, may_ask=True)
        return dataclasses.replace(
            start, base_seed=self._memory.base_seed, stream=stream_state.stored(mark)
        )

    def load_state_dict(self, loader: Any, state: object) -> None:
        spec = self.spec(loader)
        position = resume.fitted(
            state_format.decode(state, spec.identity), spec, loader.num_workers
        )
        book = None if position.is_mid_epoch else passes.book_at(position)
        self.counter.set_substream(position.substream)
        targets = spec.targets()
        same_epoch_targets = self.options.seed is None and len(position.told) == len(targets)
        self.counter.resume(position.epoch, targets, position.told if same_epoch_targets else None)
        if not position.is_mid_epoch and not spec.is_stream:
            generators.restore(spec.sampler_generators(), position.draws.get("before", {}))
        if loader.persistent_workers and position.base_seed is not None:
            # torch's persistent loader draws this once in its life, and the run has done so.
            self._memory.base_seed = mix(position.base_seed, position.epoch) >> 2
        self._loaded, self._starting, self._tracker.latest = position, None, None
        self._memory.book, self._saves_states, self._identity = book, True, None
        if spec.host:
            spec.host.remember(self.state_dict(loader))

    def _resources_for(self, loader: Any, frameworks: torch.device | None) -> Resources:
        device = registry.current_device(self.options, frameworks)
        needs = (device, loader.num_workers, loader.pin_memory)
        if self._resources is None or not self._resources.suit(*needs):
            self._resources = Resources(*needs, self.options)
        return self._resources

    def _recorder(self, loader: Any, spec: LoaderSpec, start: Position) -> EpochRecorder:
        options = self.options
        must_yield = options.last_batch is LastBatch.DROP or batch_factor(options) > 1
        must_yield = must_yield and not (start.is_mid_epoch or spec.skipped)
        callers_sampler = self.changed.get("batch_sampler", (spec.sampler,))[0]
        warning = None
        if (
            self.settings.forces_drop
            and not getattr(callers_sampler, "drop_last", False)
            and (spec.is_stream or samplers.is_sequential(spec.sampler))
        ):
            warning = (
                f"in each epoch of the unshuffled loader built at {self.site}. If it is for "
                "evaluation, build it with for_training=False. If not, pass last_batch='drop'."
            )
        profile = self.stats.profile
        profile.is_persistent, profile.is_stream = loader.persistent_workers, spec.is_stream
        recorder = EpochRecorder(
            self.stats,
            spec.batch_size,
            must_yield,
            warning,
            self._warned,
            options.max_skipped,
            torch_data.promised_length(loader),
        )
        if options.partition and spec.given_shard == SINGLE_PROCESS:
            recorder.notify(
                "partition=True does nothing here: the DistributedSampler has num_replicas=1, so "
                "all ranks get the same rows. To split them, pass process_id and num_processes."
            )
        return recorder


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
