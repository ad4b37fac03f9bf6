"""The state that a loader gains when it is taken over: its options, position and resources."""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from shim import interrupts
from shim.backends import registry
from shim.engines.streams import distributed
from shim.errors import OptionsError, StateError
from shim.fetch.loader_cache import LoaderCache
from shim.loader import checkpoint, framework, kept_workers, own_state, recording, resume
from shim.loader.adapter import NO_FRAMEWORK, FrameworkAdapter, Start
from shim.loader.epoch import Epoch
from shim.loader.iterator import BatchIterator, RollingIterator
from shim.loader.map_epoch import MapEpoch
from shim.loader.map_passes import MapPasses
from shim.loader.resources import Resources
from shim.loader.spec import LoaderSpec
from shim.loader.stream_epoch import StreamEpoch
from shim.loader.stream_passes import StreamPasses
from shim.loader.tracker import PositionTracker
from shim.options import Options, OptionsWithRole, batch_factor
from shim.patches import torch_data
from shim.pickling import stored_as
from shim.sampling import epoch_marks, epochs, sharding
from shim.sampling.position import Position
from shim.sampling.series import Numbering
from shim.stats import Stats

_PICKLE_FORMAT = 1
_PICKLED = ("site", "stats", "settings", "options", "changed", "tags", "warned", "marked_targets")


@stored_as("_Runtime")
class Runtime:
    """It reads the loader's attributes anew for each epoch, and never holds the loader."""

    def __init__(self, site: str) -> None:
        self.site = site
        self.stats = Stats()
        self.numbering = Numbering()
        self.tracker = PositionTracker(self.numbering)
        self.settings = OptionsWithRole(Options())
        self.options = Options()
        # For each attribute that the options changed, this has the caller's value and ours.
        self.changed: dict[str, tuple[Any, Any]] = {}
        self.adapter = NO_FRAMEWORK  # A framework's adapter is false once its wrapper is gone.
        # An integration leaves these, to find when it next meets this loader or its rebuild.
        self.tags: set[str] = set()
        self.warned: set[str] = set()
        self.marked_targets: list[object] = []  # In a copy, we had set the epochs of these.
        self.snapshot_steps: int | None = None  # The loop's steps between a stream's snapshots.
        self.inherited_cache: LoaderCache | None = None  # It is from a loader that this replaces.
        self.is_epoch_restored = False  # A framework's checkpoint has chosen the next epoch.
        self._is_compared = False
        self._twin: weakref.ref[Runtime] | None = None  # See `hand_epoch_to`.
        self._passes: MapPasses | StreamPasses | None = None
        self._identity: checkpoint.Identity | None = None
        self._early: BatchIterator | None = None  # See `start_early`.
        self._resources: Resources | None = None
        self.iterators: weakref.WeakSet[BatchIterator | RollingIterator] = weakref.WeakSet()

    def copy_for(self, loader: DataLoader[Any]) -> "Runtime":
        """Return the runtime for a copy of `loader`. It has its own epochs and its own workers."""
        twin = copy.copy(self)
        targets = epochs.epoch_targets(torch_data.index_sampler(loader), loader.dataset)
        twin.stats = copy.deepcopy(self.stats)
        twin.marked_targets = epoch_marks.marked_among(targets)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Pickled loaders hold this. docs/formats.md has the rule for changing it."""
        tracker = self.tracker
        return {
            "format": _PICKLE_FORMAT,
            "loaded": None if tracker.loaded is None else checkpoint.stored(tracker.loaded),
            **{name: getattr(self, name) for name in _PICKLED},
            "upcoming": tracker.next_epoch,
            "is_chosen": tracker.is_next_epoch_chosen,
            "substream": self.numbering.substream,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise StateError("This loader was pickled by a later release. Upgrade dataloader-shim.")
        vars(self).update(vars(Runtime("")), **{name: state[name] for name in _PICKLED})
        self.numbering.set_substream(state["substream"])
        loaded = checkpoint.position_from(state["loaded"]) if state["loaded"] else None
        self.tracker = PositionTracker(
            self.numbering, state["upcoming"], state["is_chosen"], loaded
        )
        epoch_marks.mark_again(self.marked_targets)
        self.marked_targets = []

    def configure(self, settings: OptionsWithRole, changed: dict[str, tuple[Any, Any]]) -> None:
        self.settings = settings
        self.options = settings.resolved()
        self.changed = changed
        self._early = None
        self._resources = None
        self._forget_base_seed()
        self.stats.profile.is_fast = False

    def inherit_from(self, source: "Runtime") -> None:
        """Count as the same loader as `source`, of which a framework has made this copy."""
        self.site = source.site
        self.stats = source.stats
        self.tags = source.tags
        self.adapter = source.adapter
        self.warned = source.warned

    def run_alone(self) -> None:
        """Take no notice of the frameworks on the call stack, or of other ranks."""
        self.adapter = FrameworkAdapter()
        self._is_compared = True

    def close(self) -> None:
        self._early = None
        for iterator in list(self.iterators):
            if isinstance(iterator, BatchIterator):
                iterator.close()
        self.end_idle_workers()
        self._resources = None

    def end_idle_workers(self) -> None:
        """As when torch's persistent iterator is shut down, so the next one draws a new seed."""
        if self._resources is not None:
            self._resources.workers.stop()
        self._forget_base_seed()

    def _forget_base_seed(self) -> None:
        if self._passes is not None:
            self._passes.base_seed = None

    @property
    def cache(self) -> LoaderCache | None:
        return self._resources.cache if self._resources else None

    def spec(self, loader: DataLoader[Any]) -> LoaderSpec:
        return LoaderSpec.of(loader, self.options, self.adapter or NO_FRAMEWORK, self.tags)

    def passes(self, spec: LoaderSpec) -> MapPasses | StreamPasses:
        if self._passes is None:
            self._passes = StreamPasses() if spec.is_stream else MapPasses()
        return self._passes

    def length(self, loader: DataLoader[Any]) -> int:
        spec = self.spec(loader)
        rows = None
        if spec.is_stream:
            rows = len(spec.dataset)
            torch_data.promise_length(loader, rows)
        return spec.length(self.passes(spec).is_sharded, rows)

    def state_dict(self, spec: LoaderSpec) -> dict[str, Any]:
        passes = self.passes(spec)
        passes.saves_states = True
        position = self.tracker.loaded
        if position is None:
            within = self.tracker.within_an_epoch(spec.adapter.batches_per_step())
            position = within or self.tracker.start_of_next_epoch(spec)
            position = passes.get_state(position, spec, is_between_epochs=within is None)
        # A framework may ask for the state at every batch, and a length can be slow to find.
        may_be_slow = spec.is_stream or spec.adapter is not NO_FRAMEWORK
        if self._identity is None or not may_be_slow:
            self._identity = spec.identity
        return checkpoint.encode(self._identity, position)

    def load_state_dict(self, loader: DataLoader[Any], state: object) -> None:
        spec = self.spec(loader)
        self._load(resume.position_in(state, spec), spec)

    def _load(self, position: Position, spec: LoaderSpec) -> None:
        with own_state.undone_on_error(spec):
            self.passes(spec).reset(position, spec, lambda: self.tracker.load(position, spec))
        self._identity = None
        self._early = None
        if (spec.is_stream or spec.has_map_state) and self._resources is not None:
            self._resources.workers.stop()  # Their copies of the dataset have moved on.
        spec.adapter.on_state_loaded(functools.partial(self.state_dict, spec))

    def rewind(self) -> None:
        """Give up any resume or unread iterator, for another library's state that is to follow."""
        self.tracker.start_at(self.tracker.outlook().epoch)
        self._early = None
        self.end_idle_workers()

    def repeat_epoch(self) -> None:
        """The latest loop only brought the dataset up to date, so it does not count as an epoch."""
        self.tracker.start_at(self.tracker.next_epoch - 1)

    def hand_epoch_to(self, twin: "Runtime", epoch: int) -> None:
        """A framework's copy of this loader runs `epoch` in its place."""
        self.tracker.start_at(int(epoch) + 1)
        self._twin = weakref.ref(twin)

    def current_epoch(self) -> int:
        """Return the epoch of the loop that is under way, here or in a copy, or else the next."""
        twin = None if self._twin is None else self._twin()
        for runtime in (self, twin):
            if runtime is not None and runtime.tracker.epoch_under_way is not None:
                return runtime.tracker.epoch_under_way
        return int(self.tracker.next_epoch)

    def start_early(self, loader: DataLoader[Any]) -> None:
        """Make the first epoch's iterator now, with its draws. The first loop will get it."""
        iterator = self.iterate(loader, rolls_over=False)
        self._early = iterator if isinstance(iterator, BatchIterator) else None

    def iterate(
        self, loader: DataLoader[Any], rolls_over: bool = True, place: Position | None = None
    ) -> Iterator[Any]:
        """Start a loop.

        Args:
            loader: The loader that has this runtime.
            rolls_over: Whether a resumed epoch that has nothing left gives way to the next.
            place: Where to start within the epoch that is due, from another library's state.
        """
        _check_arguments(loader)
        for each in framework.REGISTERED:
            each.before_loop(loader)
        interrupts.note_handlers()
        spec = self._spec_with_framework(loader)
        self._compare_with_other_ranks(spec)
        self._identity = None
        if self._early is not None:
            self.tracker.start_at(self.tracker.outlook().epoch)
        when = self._follow_framework(loader, spec)
        if when is not Start.NOW:
            length = functools.partial(spec.length, self.passes(spec).is_sharded)
            if when is Start.WHEN_READ:
                return RollingIterator(iter(()), length, functools.partial(self.iterate, loader))
            return RollingIterator(iter(()), length, None)

        resources = self._resources_for(loader, spec.adapter.device())
        start, choice = self.tracker.choose_start(spec)
        self._end_outdated_workers(loader, spec, resources)
        if place is not None:
            start = resume.fitted(resume.in_epoch_of(start, place), spec)
            self.passes(spec).reset(start, spec, set_epochs=lambda: None)
        early = self._early
        self._early = None
        if early is not None and early.progress.can_be_renumbered(start, spec.num_workers):
            early.progress.renumber(start)
            self.tracker.run(early.progress)
            return early
        if early is not None:
            start = early.progress.with_same_draws(start)
            early.close()

        iterator = self._open(loader, spec, start, resources, choice.worker_epoch)
        if start.is_mid_epoch and rolls_over and not choice.is_callers:
            next_epoch = functools.partial(self.iterate, loader)
            rolling = RollingIterator(iterator, iterator.__len__, next_epoch, iterator.progress)
            self.iterators.add(rolling)
            return rolling
        return iterator

    def _end_outdated_workers(
        self, loader: DataLoader[Any], spec: LoaderSpec, resources: Resources
    ) -> None:
        is_our_doing = spec.options.persistent_workers and spec.persistent_workers
        if not is_our_doing or kept_workers.ASKED_BY_CALLER in self.tags:
            return
        if resources.workers_copy is not None and resources.workers.has_workers:
            change = resources.workers_copy.change(loader)
            if change is None:
                return
            note = f"the workers were restarted, since {change} had changed"
            self.stats.profile.notes["persistent_workers"] = note
            self.end_idle_workers()
        resources.workers_copy = kept_workers.WorkersCopy(loader)

    def _spec_with_framework(self, loader: DataLoader[Any]) -> LoaderSpec:
        spec = self.spec(loader)
        if spec.adapter is NO_FRAMEWORK:
            for each in framework.REGISTERED:
                if (adapter := each.adapter_for_caller()) is not None:
                    return dataclasses.replace(spec, adapter=adapter)
        return spec

    def _follow_framework(self, loader: DataLoader[Any], spec: LoaderSpec) -> Start:
        """Carry out the framework's decision, and return when the epoch is to start."""
        decision = spec.adapter.before_epoch(loader, self.tracker.outlook())
        if decision.resume is not None:
            self._load(decision.resume, spec)
        if decision.epoch is not None:
            self.tracker.start_at(decision.epoch)
        return decision.when

    def _open(
        self,
        loader: DataLoader[Any],
        spec: LoaderSpec,
        start: Position,
        resources: Resources,
        worker_epoch: int | None,
    ) -> BatchIterator:
        passes = self.passes(spec)
        start = passes.next(start, spec)
        self.tracker.begin(start)
        warning = None
        if self.settings.forces_drop:
            callers_sampler = self.changed.get("batch_sampler", (spec.sampler,))[0]
            warning = recording.drop_warning(spec, callers_sampler, self.site)
        recorder = recording.new_recorder(loader, spec, start, self.stats, self.warned, warning)
        recorder.audits = resources.audits
        kind: type[Epoch[Any]] = StreamEpoch if spec.is_stream else MapEpoch
        epoch = kind(loader, spec, start, passes, recorder, self.site, self.snapshot_steps)
        source = epoch.open(resources, worker_epoch)
        iterator = BatchIterator(source, resources, epoch, self.tracker)
        self.iterators.add(iterator)
        self.tracker.run(iterator.progress)
        self.is_epoch_restored = False
        return iterator

    def _compare_with_other_ranks(self, spec: LoaderSpec) -> None:
        shard = spec.shard
        if self._is_compared or shard.world == 1 or shard != sharding.process_group():
            return
        self._is_compared = True
        factor = batch_factor(self.options)
        policy = f"last_batch='{spec.last_batch}' and a batch factor of {factor}"
        # Hosts may have the script in different folders.
        key = f"{self.site.rpartition('/')[2]}/{spec.identity.dataset_length}"
        distributed.check_same_options(key, policy)

    def _resources_for(self, loader: DataLoader[Any], frameworks: torch.device | None) -> Resources:
        device = registry.current_device(self.options, frameworks)
        needs = (device, loader.num_workers, loader.pin_memory)
        if self._resources is None or not self._resources.suit(*needs):
            self._resources = Resources(*needs, self.options)
            self._resources.cache = self.inherited_cache
            self.inherited_cache = None
        return self._resources


def _check_arguments(loader: DataLoader[Any]) -> None:
    if (reason := torch_data.context_obstacle(loader)) is not None:
        raise OptionsError(f"This loader cannot run, as {reason}. Use another, or no workers.")
    if loader.timeout and not loader.num_workers:
        raise OptionsError(
            f"timeout={loader.timeout} needs workers, but num_workers is 0. Remove the timeout, "
            "or use workers."
        )
    if loader.num_workers and loader.prefetch_factor == 0:
        raise OptionsError("prefetch_factor=0 would give the workers no task. Use 1 or more.")
