"""Putting together the plan and the engine for one epoch."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shim.engines.auto.source import AutoSource
from shim.engines.auto.tuner import Tuner
from shim.engines.factory import Engines
from shim.engines.inline import InlineStream, Snapshots
from shim.engines.process.worker_loop import EpochConfig, WorkerConfig
from shim.engines.process.workers import Shift
from shim.engines.scheduler import Foresee, Pace, WorkerSource
from shim.engines.streams import distributed
from shim.engines.streams.rebatch import RegroupedSource, ReplayedSource
from shim.engines.streams.tasks import StreamTasks
from shim.fetch import stream_state
from shim.fetch.iterable import IterableFetcher
from shim.fetch.map import FetchConfig
from shim.fetch.result import ResultKind, Source
from shim.fetch.stream_state import ReaderState
from shim.loader import resume
from shim.loader.resources import Resources
from shim.loader.spec import LoaderSpec
from shim.options import DataLoaderMode, LastBatch, OnError
from shim.patches import accelerate, torch_data
from shim.reporting.recorder import EpochRecorder
from shim.sampling import generators, plan, samplers, sharding
from shim.sampling.plan import BatchTask
from shim.sampling.position import OrderDraws, Position
from shim.sampling.seeds import EpochSeed, WorkerInit, mix


@dataclasses.dataclass
class Memory:
    """What one epoch leaves for the next."""

    site: str
    base_seed: int | None = None
    stream_is_sharded: bool | None = None
    tuner: Tuner | None = None
    book: StreamTasks | None = None  # A stream's latest.


class Epoch:
    """Making one draws from the generators just as making torch's iterator would."""

    def __init__(
        self,
        loader: Any,
        spec: LoaderSpec,
        start: Position,
        memory: Memory,
        recorder: EpochRecorder,
        is_dry_run: bool = False,
    ) -> None:
        self._is_dry_run = is_dry_run
        self._loader, self._spec, self._start = loader, spec, start
        self._memory, self._recorder = memory, recorder
        seed = spec.options.seed
        if seed is None and spec.stream_is_partitioned:
            seed = 0  # Ranks can only deal a stream out if they all draw the same one.
        self.seed: EpochSeed | None = None
        if seed is not None:
            rank, handovers = spec.data_parallel_rank, len(start.earlier)
            self.seed = EpochSeed(seed, start.epoch, rank, handovers, start.substream)
            if spec.stream_is_read_by_all or spec.shuffler:
                self._order_check()([hex(seed), start.substream])
        self.order: OrderDraws | None = None
        self.tasks: Iterator[BatchTask] = iter(())
        if spec.is_stream:
            self._draw_base_seed()
        else:
            self.tasks = self._unfinished(self._plan())

    def _draw_base_seed(self) -> bool:
        """Make torch's draw, if torch would make it now."""
        loader, memory = self._loader, self._memory
        if self.seed is not None:
            # The draw moves the caller's generator, so that it gives the order it gives torch.
            if loader.generator not in (None, torch.default_generator):
                torch_data.draw_base_seed(loader.generator)
            return False
        if self._start.has_begun and self._start.base_seed is not None:
            # The unbroken run drew long ago. A replay needs its draws, and anything else new ones.
            is_replayed = self._spec.is_stream and stream_state.keeps_draws(self._start.stream)
            replays = is_replayed or not self._start.is_mid_epoch
            fresh = mix(self._start.base_seed, self._start.batches) >> 2
            memory.base_seed = self._start.base_seed if replays else fresh
            return False
        if loader.persistent_workers and memory.base_seed is not None:
            return False
        memory.base_seed = torch_data.draw_base_seed(loader.generator)
        return True

    def _plan(self) -> Iterator[BatchTask]:
        spec, start, seed = self._spec, self._start, self.seed
        begin: Callable[[], Iterator[BatchTask]]
        if spec.own_shard is not None or start.earlier:
            check = self._order_check()
            deal = spec.deal().tasks
            begin = functools.partial(deal, start.earlier, self._recorder, check, seed is not None)
        else:
            policy = spec.options.last_batch
            begin = functools.partial(
                plan.tasks, spec.sampler, spec.batched, policy, self._recorder
            )
        if seed is not None and spec.shuffler:
            generators.reseed(spec.shuffler, seed.shared("order") | 1 << 62)
        if seed is not None:
            begin = functools.partial(plan.seeded, begin, spec.sampler, seed)
        elif spec.skipped:
            begin = functools.partial(plan.lazily, begin)

        order = self.order = OrderDraws(spec.sampler_generators(), seed is not None, start.draws)
        # A sampler may draw when it is started, so this is torch's sequence, step for step.
        tasks = order.run("start", begin)
        if self._draw_base_seed() and self._loader.num_workers:
            tasks = order.run("start", begin)
        if (tail := accelerate.shard_tail(spec.sampler)) is not None:
            tasks = _with_shard_tail(tasks, tail, spec, self._recorder)
        is_masked = spec.last_batch is LastBatch.PAD and spec.own_shard is None
        if is_masked and (position := samplers.batch_ending_in_a_repeat(spec.sampler)) is not None:
            tasks = (
                j._replace(padded=j.padded + 1) if j.position == position else j for j in tasks
            )
        return order.watch(tasks)

    def _unfinished(self, tasks: Iterator[BatchTask]) -> Iterator[BatchTask]:
        first = resume.first_cursor(self._start, self._spec)
        if not (first.batches or first.ahead):
            return tasks
        return plan.resumed(
            tasks, first.batches, first.ahead, self._start.last_indices, self._recorder
        )

    def _order_check(self) -> Callable[[Any], None]:
        if self._is_dry_run or not _can_talk(self._spec):
            return lambda units: None
        length = self._spec.identity.dataset_length
        return functools.partial(distributed.check_same_order, f"{self._key}/{length}")

    @property
    def _key(self) -> str:
        """Names this epoch to the other ranks, whose hosts may have the script in other folders."""
        return f"{self._memory.site.rpartition('/')[2]}/{self._start.epoch}"

    def source(
        self,
        resources: Resources,
        worker_epoch: int | None,
        foresee: Foresee | None,
        book: StreamTasks | None,
        snapshots: Snapshots,
    ) -> Source:
        loader, spec, config = self._loader, self._spec, self._config(resources)
        # torch would not call it, and it may change what the dataset gives.
        init_fn = loader.worker_init_fn if loader.num_workers else None
        base_seed, persistent = self._memory.base_seed or 0, loader.persistent_workers
        contract = WorkerConfig(config, 0, base_seed, init_fn, persistent, spec.is_tuned)
        mark = self._start.stream if self._start.is_mid_epoch else None
        if book is not None and mark is not None and mark["dealt"]:
            book.shard = spec.own_shard
        places = [ReaderState()] if book is None else book.places_to_go_to()
        start = EpochConfig(self.seed, worker_epoch, places, book.shard if book else None)
        shift = Shift(start, spec.options.max_restarts, self._recorder.restart)
        pool, pace = resources.pool, self._pace()
        engines = Engines(resources.roster, pool, contract, shift, pace, snapshots)

        source: Source
        if book is not None:
            source = self._stream_source(engines, book, mark)
        elif spec.is_tuned:
            tuner = self._memory.tuner = self._memory.tuner or self._tuner(init_fn)
            tuner.batches_to_a_start = None if persistent else _length(spec.sampler)
            source = AutoSource(engines, tuner, self.tasks, foresee, self._recorder.on_engine)
        else:
            self._recorder.on_engine(loader.num_workers)
            source = engines.open(loader.num_workers, self.tasks, foresee)
        return self._replayed(source) if resume.is_replayed(self._start, spec) else source

    def _stream_source(
        self, engines: Engines, book: StreamTasks, mark: dict[str, Any] | None
    ) -> Source:
        spec, config = self._spec, engines.contract.config
        self._recorder.on_engine(self._loader.num_workers)
        reading = engines.open_stream(self._loader.num_workers, book)
        source: Source = reading
        if config.worker_chunk_size is not None:
            source = RegroupedSource(
                source, IterableFetcher(config, self.seed), book, config.batch_size
            )
        if spec.stream_is_partitioned:
            decide = functools.partial(
                _decide, spec, reading, book, mark, self._memory, self._recorder, self._key
            )
            source = distributed.PartitionedStream(
                source, decide, config.last_batch, config.mask_key, self._recorder
            )
        return source

    def _replayed(self, source: Source) -> Source:
        start, in_steps = self._start, self._start.rank != self._spec.rank
        count = (start.steps_taken if in_steps else start.batches) - self._spec.skipped
        return ReplayedSource(source, count, in_steps, start.last_indices, self._recorder)

    def _tuner(self, init_fn: Any) -> Tuner:
        loader = self._loader
        needs_workers = loader.timeout or self._spec.options.mode is not DataLoaderMode.SYNC
        return Tuner(loader.num_workers, int(bool(needs_workers) or not _only_seeds(init_fn)))

    def _pace(self) -> Pace:
        loader = self._loader
        in_order = self.seed is not None or getattr(loader, "in_order", True)
        context = loader.multiprocessing_context or torch.multiprocessing
        return Pace(context, loader.prefetch_factor or 2, loader.timeout, in_order)

    def _config(self, resources: Resources) -> FetchConfig:
        spec, options, size = self._spec, self._spec.options, self._spec.batch_size
        regroups = options.mode is DataLoaderMode.ASYNC_REBATCHED and self._loader.num_workers > 0
        regroups = regroups and spec.is_stream and size is not None
        return FetchConfig(
            spec.dataset,
            self._loader.collate_fn,
            spec.is_stream,
            spec.batched,
            options.mask_key if spec.last_batch is LastBatch.PAD else None,
            spec.last_batch,
            options.max_skipped if options.on_error is OnError.SKIP else None,
            spec.shard.world > 1,
            size or 1,
            (options.rebatched_worker_size or size) if regroups else None,
            spec.stream_is_read_by_all,
            promote_dtypes=self.seed is not None or spec.is_tuned,
            fallback_reason=_fallback_reason(spec),
            is_page_locked=resources.placer.page_lock is not None,
            readers_last=self._loader.persistent_workers or not self._loader.num_workers,
        )


def _only_seeds(init_fn: Any) -> bool:
    """Whether the dataset can do without this `worker_init_fn`."""
    function = init_fn.func if isinstance(init_fn, functools.partial) else init_fn
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    is_frameworks = package in ("transformers", "lightning", "lightning_fabric")
    return init_fn is None or type(function) is WorkerInit or is_frameworks


def _length(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except (TypeError, NotImplementedError):
        return None


def _fallback_reason(spec: LoaderSpec) -> str | None:
    if spec.is_stream:
        return "the dataset is iterable"
    return None if spec.batched else "batch_size is None"


def _can_talk(spec: LoaderSpec) -> bool:
    return spec.shard.world > 1 and spec.shard == sharding.process_group()


def _with_shard_tail(
    tasks: Iterator[BatchTask],
    tail: accelerate.ShardTail,
    spec: LoaderSpec,
    recorder: EpochRecorder,
) -> Iterator[BatchTask]:
    """Count the rows that accelerate drops to even out the ranks, and mask those it repeats."""
    if tail.is_dropped:
        recorder.drop(len(spec.shard.of(tail.rows)), of_any_rank=tail.rows)
    masks = spec.last_batch is LastBatch.PAD and not tail.is_dropped
    for task in tasks:
        is_tail = masks and task.position == tail.position
        yield task._replace(padded=len(task.indices) - tail.own_rows) if is_tail else task


def _decide(
    spec: LoaderSpec,
    reading: InlineStream | WorkerSource,
    book: StreamTasks,
    mark: dict[str, Any] | None,
    memory: Memory,
    recorder: EpochRecorder,
    key: str,
) -> distributed.Peers | None:
    """Settle whether a stream's rows are dealt out. Return those who must agree on its end."""
    peers = distributed.peers_of(spec.shard, f"{key}/{spec.options.seed}")
    is_sharded = not spec.stream_shards_itself
    if mark is not None:
        is_sharded = mark["dealt"]
    elif is_sharded and peers is not None:
        probe = reading.probe()
        if probe.kind is ResultKind.ERROR:
            raise probe.value
        is_sharded = len(set(peers.gather(probe.info and probe.info.digest))) == 1
        if not is_sharded:
            recorder.notify(
                "This stream begins differently on each rank, so it is taken to be sharded "
                "already, and is not split again. If that is so, give the dataset `rank` and "
                "`world_size` attributes: len(loader) is then right from the start. If not, make "
                "its first rows the same on all ranks."
            )
    memory.stream_is_sharded = is_sharded
    book.shard = spec.own_shard if is_sharded else None
    return None if is_sharded else peers
