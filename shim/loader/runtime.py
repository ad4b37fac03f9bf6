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
from shim.fetch.cached import LoaderCache
from shim.loader import checkpoint
from shim.loader.adapter import DETECTORS, NO_FRAMEWORK, Start
from shim.loader.iterator import BatchIterator, RollingIterator
from shim.loader.map_epoch import MapEpoch
from shim.loader.resources import Resources
from shim.loader.spec import LoaderSpec
from shim.loader.stream_epoch import StreamEpoch
from shim.loader.tracker import PositionTracker
from shim.options import LastBatch, Options, OptionsWithRole, batch_factor
from shim.patches import torch_data
from shim.pickling import stored_as
from shim.reporting.recorder import EpochRecorder
from shim.sampling import epoch_marks, epochs, samplers, sharding
from shim.sampling.position import Position
from shim.sampling.sharding import SINGLE_PROCESS
from shim.stats import Stats

_PICKLE_FORMAT = 1
_PICKLED = ("site", "stats", "settings", "options", "changed", "tags", "warned", "marked_targets")
_PICKLED_OF_COUNTER = ("upcoming", "is_chosen", "substream")


@stored_as("_Runtime")
class Runtime:
    """It reads the loader's attributes anew for each epoch, and never holds the loader."""

    def __init__(self, site: str) -> None:
        self.site = site
        self.stats = Stats()
        self.tracker = PositionTracker()
        self.settings = OptionsWithRole(Options())
        self.options = Options()
        # For each attribute that the options changed: the caller's value, and ours.
        self.changed: dict[str, tuple[Any, Any]] = {}
        self.adapter = NO_FRAMEWORK  # That of a framework's wrapper. It is false once that is gone.
        # What an integration wants to know again when it next meets this loader, or its rebuild.
        self.tags: set[str] = set()
        self.warned: set[str] = set()
        self.marked_targets: list[object] = []  # In a copy: those whose epoch we had set.
        self.snapshot_steps: int | None = None  # The loop's steps between a stream's snapshots.
        self.inherited_cache: LoaderCache | None = None  # That of a loader which this replaces.
        self._is_compared = False
        self._resources: Resources | None = None
        self._iterators: weakref.WeakSet[BatchIterator] = weakref.WeakSet()

    def copy_for(self, loader: DataLoader[Any]) -> "Runtime":
        """For a copy or a pickle of `loader`. It counts its own epochs, and has its own workers."""
        twin = copy.copy(self)
        targets = epochs.epoch_targets(torch_data.index_sampler(loader), loader.dataset)
        twin.stats = copy.deepcopy(self.stats)
        twin.marked_targets = epoch_marks.marked_among(targets)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Pickled loaders hold this. docs/internals.md has the rule for changing it."""
        counter, loaded = self.tracker.counter, self.tracker.loaded
        state = {"format": _PICKLE_FORMAT, "loaded": loaded and checkpoint.stored(loaded)}
        state |= {name: getattr(self, name) for name in _PICKLED}
        return state | {name: getattr(counter, name) for name in _PICKLED_OF_COUNTER}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise StateError("This loader was pickled by a later release. Upgrade dataloader-shim.")
        vars(self).update(vars(Runtime("")), **{name: state[name] for name in _PICKLED})
        counter = self.tracker.counter
        counter.upcoming, counter.is_chosen = state["upcoming"], state["is_chosen"]
        counter.set_substream(state["substream"])
        self.tracker.loaded = state["loaded"] and checkpoint.position_from(state["loaded"])
        epoch_marks.mark_again(self.marked_targets)
        self.marked_targets = []

    def configure(self, settings: OptionsWithRole, changed: dict[str, tuple[Any, Any]]) -> None:
        self.settings, self.options, self.changed = settings, settings.resolved(), changed
        self._resources = self.tracker.base_seed = None
        self.stats.profile.is_fast = False

    def inherit_from(self, source: "Runtime") -> None:
        """Count as the same loader as `source`, of which a framework has made this copy."""
        self.site, self.stats, self.tags = source.site, source.stats, source.tags
        self.adapter, self.warned = source.adapter, source.warned

    def close(self) -> None:
        for iterator in list(self._iterators):
            iterator.close()
        self.end_idle_workers()
        self._resources = None

    def end_idle_workers(self) -> None:
        """As when torch's persistent iterator is shut down, so the next one draws a new seed."""
        if self._resources is not None:
            self._resources.workers.stop()
        self.tracker.base_seed = None

    @property
    def cache(self) -> LoaderCache | None:
        return self._resources.cache if self._resources else None

    def forget_position(self) -> None:
        """For a state that is to be loaded when the next loop starts."""
        self.tracker.forget()
        self.end_idle_workers()

    def spec(self, loader: DataLoader[Any]) -> LoaderSpec:
        return LoaderSpec.of(loader, self.options, self.adapter or NO_FRAMEWORK, self.tags)

    def length(self, loader: DataLoader[Any]) -> int:
        spec, rows = self.spec(loader), None
        if spec.is_stream:
            torch_data.promise_length(loader, rows := len(spec.dataset))
        return spec.length(self.tracker.passes.is_sharded, rows)

    def load_state_dict(self, loader: DataLoader[Any], state: object) -> None:
        self.tracker.load_state_dict(state, spec := self.spec(loader))
        if (spec.is_stream or spec.has_map_state) and self._resources is not None:
            self._resources.workers.stop()  # Their copies of the dataset have moved on.
        spec.adapter.on_state_loaded(functools.partial(self.tracker.state_dict, spec))

    def iterate(self, loader: DataLoader[Any], rolls_over: bool = True) -> Iterator[Any]:
        """With `rolls_over`, a resumed epoch that has nothing left gives way to the next."""
        _check_arguments(loader)
        interrupts.note_handlers()
        spec, tracker = self.spec(loader), self.tracker
        for detect in DETECTORS if spec.adapter is NO_FRAMEWORK else ():
            spec = dataclasses.replace(spec, adapter=detect() or spec.adapter)
        self._compare_with_other_ranks(spec)
        next_epoch = functools.partial(self.iterate, loader)
        if (when := spec.adapter.before_epoch(loader, tracker)) is not Start.NOW:
            length = functools.partial(spec.length, tracker.passes.is_sharded)
            return RollingIterator(
                iter(()), length, next_epoch if when is Start.WHEN_READ else None
            )
        resources = self._resources_for(loader, spec.adapter.device())
        start, choice = tracker.begin(spec)
        recorder = self._recorder(loader, spec, start)
        recorder.audits = resources.audits
        kind = StreamEpoch if spec.is_stream else MapEpoch
        epoch = kind(loader, spec, start, tracker, recorder, self.site, self.snapshot_steps)
        source = epoch.open(resources, choice.worker_epoch)
        progress = tracker.new_progress(start, spec, epoch.order)
        iterator = BatchIterator(source, resources, epoch, progress)
        self._iterators.add(iterator)
        tracker.follow(progress)
        if start.is_mid_epoch and rolls_over and not choice.is_callers:
            return RollingIterator(iterator, iterator.__len__, next_epoch, progress)
        return iterator

    def _compare_with_other_ranks(self, spec: LoaderSpec) -> None:
        shard = spec.shard
        if not self._is_compared and shard.world > 1 and shard == sharding.process_group():
            self._is_compared, options = True, self.options
            policy = f"last_batch='{spec.last_batch}' and a batch factor of {batch_factor(options)}"
            # Hosts may have the script in different folders.
            key = f"{self.site.rpartition('/')[2]}/{spec.identity.dataset_length}"
            distributed.check_same_options(key, policy)

    def _resources_for(self, loader: DataLoader[Any], frameworks: torch.device | None) -> Resources:
        device = registry.current_device(self.options, frameworks)
        needs = (device, loader.num_workers, loader.pin_memory)
        if self._resources is None or not self._resources.suit(*needs):
            self._resources = Resources(*needs, self.options)
            self._resources.cache, self.inherited_cache = self.inherited_cache, None
        return self._resources

    def _recorder(
        self, loader: DataLoader[Any], spec: LoaderSpec, start: Position
    ) -> EpochRecorder:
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
        profile.is_persistent, profile.is_stream = spec.persistent_workers, spec.is_stream
        profile.threads, profile.is_seeded = options.threads, options.seed is not None
        recorder = EpochRecorder(
            self.stats,
            spec.batch_size,
            must_yield,
            warning,
            self.warned,
            options.max_skipped,
            torch_data.promised_length(loader),
        )
        if options.partition and spec.given_shard == SINGLE_PROCESS:
            recorder.notify(
                "partition=True does nothing here: the DistributedSampler has num_replicas=1, so "
                "all ranks get the same rows. To split them, pass process_id and num_processes."
            )
        return recorder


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
