"""Putting together the tasks, the scheduler and the engines for one epoch."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import torch
from torch.utils.data import DataLoader

from shim.caching.memory import safe_share
from shim.caching.store import Store
from shim.calls.replacer import known_calls
from shim.engines.base import Engine, Source, TaskSource
from shim.engines.factory import EngineFactory
from shim.engines.process.messages import ProcessContext, StartEpoch, WorkerConfig
from shim.engines.scheduler import Scheduler
from shim.engines.streams import distributed
from shim.engines.streams.rebatch import ReplayedSource
from shim.fetch.config import FetchConfig
from shim.fetch.loader_cache import LoaderCache
from shim.loader import resume
from shim.loader.passes import Passes
from shim.loader.progress import Progress
from shim.loader.resources import Resources
from shim.loader.spec import LoaderSpec
from shim.memory import arena
from shim.options import LastBatch, OnError, cache_size
from shim.patches import torch_data
from shim.reporting.recorder import EpochRecorder
from shim.sampling import sharding
from shim.sampling.base_seed import BaseSeed
from shim.sampling.position import OrderDraws, Position
from shim.sampling.seeds import EpochSeed

P = TypeVar("P", bound=Passes)


@dataclasses.dataclass
class Epoch(abc.ABC, Generic[P]):
    """Opening one draws from the generators just as making torch's iterator would."""

    loader: DataLoader[Any]
    spec: LoaderSpec
    start: Position
    passes: P
    recorder: EpochRecorder
    site: str | None  # None for a dry run, which other ranks know nothing of.
    # With 0 no snapshot is taken, and with None they are taken as time allows.
    snapshot_steps: int | None = None
    order: OrderDraws | None = None

    def __post_init__(self) -> None:
        spec = self.spec
        start = self.start
        seed = spec.options.seed
        if seed is None and spec.stream_is_partitioned:
            seed = 0  # Ranks can only split a stream if they all draw the same one.
        self.seed: EpochSeed | None = None
        # It names this epoch to the other ranks, whose hosts may have the script in other folders.
        self._key = f"{(self.site or '').rpartition('/')[2]}/{start.epoch}"
        if seed is not None:
            rank = spec.data_parallel_rank
            reshards = len(start.earlier)
            self.seed = EpochSeed(seed, start.epoch, rank, reshards, start.substream)
            if spec.stream_is_read_by_all or spec.synchronized_generator:
                self._order_check()([hex(seed), start.substream])

    @abc.abstractmethod
    def open(self, resources: Resources, worker_epoch: int | None) -> Source:
        """Start the sampler or the stream. `worker_epoch` is for the workers' `set_epoch`."""

    @abc.abstractmethod
    def new_progress(self) -> Progress:
        """Return the record of the loop over this epoch, which has been opened."""

    def _order_check(self) -> Callable[[object], None]:
        shard = self.spec.shard
        if self.site is None or shard.world == 1 or shard != sharding.process_group():
            return lambda first_units: None
        length = self.spec.identity.dataset_length
        return functools.partial(distributed.check_same_order, f"{self._key}/{length}")

    def _draw_base_seed(self) -> bool:
        """Make torch's draw, if torch would make it now."""
        generator = self.loader.generator
        if self.seed is None:
            return self.passes.choose_base_seed(self.start, self.spec, generator)
        # The draw moves the caller's generator, so that it gives the order it gives torch.
        if generator not in (None, torch.default_generator):
            torch_data.draw_base_seed(generator)
        return False

    def _fetch_config(self, resources: Resources, fallback_reason: str | None) -> FetchConfig:
        spec = self.spec
        options = spec.options
        if options.fast_paths and spec.num_workers:
            known_calls()  # Forked workers then need not import our replacements in each epoch.
        return FetchConfig(
            spec.dataset,
            self.loader.collate_fn,
            spec.is_stream,
            spec.batched,
            options.mask_key if spec.last_batch is LastBatch.PAD else None,
            spec.last_batch,
            options.max_skipped if options.on_error is OnError.SKIP else None,
            spec.shard.world > 1,
            spec.batch_size or 1,
            read_by_all=spec.stream_is_read_by_all,
            promote_dtypes=self.seed is not None or spec.is_tuned,
            fallback_reason=fallback_reason,
            keeps_dataset=spec.keeps_dataset,
            is_page_locked=resources.placer.page_lock is not None,
            audits=resources.audits,
            races=resources.races,
            replacer=resources.replacer if options.fast_paths else None,
            cache=self._cache(resources),
            survey_after=self._survey_after(),
            threads=options.threads,
            # The size of a pool changes how sums are rounded, so torch's workers' must be kept.
            caps_pools=self.seed is not None or options.num_workers is not None,
        )

    def _survey_after(self) -> tuple[int, float] | None:
        """A profiler would not see what threads do, and would keep a batch from the cache."""
        options = self.spec.options
        stats = self.recorder.stats
        profile = stats.profile
        if profile.hot_spots is not None or options.threads > 1 or cache_size(options):
            return None
        return stats.batches, profile.load_seconds + profile.collate_seconds

    def _cache(self, resources: Resources) -> LoaderCache | None:
        options = self.spec.options
        size = cache_size(options)
        if size and resources.cache is None:
            rows = None if self.spec.is_stream else self.spec.identity.dataset_length
            resources.cache = LoaderCache(Store(size, options.cache_dir, rows), rows)
            profile = self.recorder.stats.profile
            profile.dataset_rows = rows
            profile.cache_bytes = 0
            is_small = size is not True and 2 * size < safe_share()
            profile.can_enlarge_cache = is_small and options.cache_dir is None
        return resources.cache

    def _engines(
        self,
        resources: Resources,
        fetch: FetchConfig,
        epoch: StartEpoch,
        inline: Callable[[StartEpoch], Engine],
    ) -> EngineFactory:
        loader = self.loader
        if self.spec.options.persistent_workers and not self.spec.persistent_workers:
            self.recorder.note("persistent_workers", "it does nothing, since there are no workers")
        if (self.spec.num_workers or self.spec.is_tuned) and not arena.CAN_SHARE:
            why = "this system's memory is not shared with workers"
            self.recorder.note("transfer", f"batches are copied through a socket, since {why}")
        self.recorder.stats.profile.are_pools_capped = fetch.caps_pools
        # Without workers torch would not call it, and it may change what the dataset gives.
        init_fn = loader.worker_init_fn if loader.num_workers else None
        return EngineFactory(
            inline,
            WorkerConfig(fetch, init_fn, self.spec.is_tuned),
            epoch,
            loader.multiprocessing_context or cast(ProcessContext, torch.multiprocessing),
            self.passes.base_seed or BaseSeed(0),
            resources.new_blocks,
            resources.workers if self.spec.persistent_workers else None,
            self.spec.options.max_restarts,
            self.recorder.restart,
        )

    def _scheduler(self, tasks: TaskSource, engines: EngineFactory) -> Scheduler:
        loader = self.loader
        in_order = self.seed is not None or getattr(loader, "in_order", True)
        return Scheduler(tasks, engines, loader.prefetch_factor or 2, loader.timeout, in_order)

    def _started(self, scheduler: Scheduler) -> Scheduler:
        self.recorder.on_engine(self.spec.num_workers)
        scheduler.start(self.spec.num_workers)
        return scheduler

    def _replayed(self, source: Source) -> Source:
        spec = self.spec
        start = self.start
        if not resume.is_replayed(start, spec):
            return source
        in_steps = start.rank != spec.rank
        count = (start.steps_taken if in_steps else start.batches) - spec.skipped
        return ReplayedSource(source, count, in_steps, start.last_indices, self.recorder)
