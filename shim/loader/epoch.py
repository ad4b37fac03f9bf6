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
from shim.engines.process.worker_loop import Contract, EpochStart
from shim.engines.process.workers import Shift
from shim.engines.scheduler import Foresee, Pace, WorkerSource
from shim.engines.streams import distributed
from shim.engines.streams.rebatch import RegroupedSource, ReplayedSource
from shim.engines.streams.tasks import StreamBook
from shim.fetch import stream_state
from shim.fetch.iterable import StreamReader
from shim.fetch.map import Recipe
from shim.fetch.result import Kind, Source
from shim.fetch.stream_state import Place
from shim.loader import resume
from shim.loader.resources import Resources
from shim.loader.spec import Layout
from shim.options import DataLoaderMode, LastBatch, OnError
from shim.patches import accelerate, torch_data
from shim.reporting.recorder import Tally
from shim.sampling import generators, plan, samplers, sharding
from shim.sampling.plan import Job
from shim.sampling.position import OrderDraws, Position
from shim.sampling.seeds import EpochSeed, WorkerInit, mix


@dataclasses.dataclass
class Memory:
    """What one epoch leaves for the next."""

    site: str
    base_seed: int | None = None
    stream_is_dealt: bool | None = None
    tuner: Tuner | None = None
    book: StreamBook | None = None  # A stream's latest.


class Epoch:
    """Making one draws from the generators just as making torch's iterator would."""

    def __init__(
        self,
        loader: Any,
        layout: Layout,
        start: Position,
        memory: Memory,
        tally: Tally,
        is_rehearsal: bool = False,
    ) -> None:
        self._is_rehearsal = is_rehearsal
        self._loader, self._layout, self._start = loader, layout, start
        self._memory, self._tally = memory, tally
        seed = layout.options.seed
        if seed is None and layout.stream_is_partitioned:
            seed = 0  # Ranks can only deal a stream out if they all draw the same one.
        self.seed: EpochSeed | None = None
        if seed is not None:
            rank, handovers = layout.data_parallel_rank, len(start.earlier)
            self.seed = EpochSeed(seed, start.epoch, rank, handovers, start.substream)
            if layout.stream_is_read_by_all or layout.shuffler:
                self._order_check()([hex(seed), start.substream])
        self.order: OrderDraws | None = None
        self.jobs: Iterator[Job] = iter(())
        if layout.is_stream:
            self._draw_base_seed()
        else:
            self.jobs = self._unfinished(self._plan())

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
            is_replayed = self._layout.is_stream and stream_state.keeps_draws(self._start.stream)
            replays = is_replayed or not self._start.is_mid_epoch
            fresh = mix(self._start.base_seed, self._start.batches) >> 2
            memory.base_seed = self._start.base_seed if replays else fresh
            return False
        if loader.persistent_workers and memory.base_seed is not None:
            return False
        memory.base_seed = torch_data.draw_base_seed(loader.generator)
        return True

    def _plan(self) -> Iterator[Job]:
        layout, start, seed = self._layout, self._start, self.seed
        begin: Callable[[], Iterator[Job]]
        if layout.own_share is not None or start.earlier:
            check = self._order_check()
            deal = layout.deal().jobs
            begin = functools.partial(deal, start.earlier, self._tally, check, seed is not None)
        else:
            policy = layout.options.last_batch
            begin = functools.partial(
                plan.jobs, layout.sampler, layout.batched, policy, self._tally
            )
        if seed is not None and layout.shuffler:
            generators.reseed(layout.shuffler, seed.shared("order") | 1 << 62)
        if seed is not None:
            begin = functools.partial(plan.seeded, begin, layout.sampler, seed)
        elif layout.skipped:
            begin = functools.partial(plan.lazily, begin)

        order = self.order = OrderDraws(layout.sampler_generators(), seed is not None, start.draws)
        # A sampler may draw when it is started, so this is torch's sequence, step for step.
        jobs = order.run("start", begin)
        if self._draw_base_seed() and self._loader.num_workers:
            jobs = order.run("start", begin)
        if (tail := accelerate.shard_tail(layout.sampler)) is not None:
            jobs = _with_shard_tail(jobs, tail, layout, self._tally)
        is_masked = layout.last_batch is LastBatch.PAD and layout.own_share is None
        if (
            is_masked
            and (position := samplers.batch_ending_in_a_repeat(layout.sampler)) is not None
        ):
            jobs = (j._replace(padded=j.padded + 1) if j.position == position else j for j in jobs)
        return order.watch(jobs)

    def _unfinished(self, jobs: Iterator[Job]) -> Iterator[Job]:
        first = resume.first_cursor(self._start, self._layout)
        if not (first.batches or first.ahead):
            return jobs
        return plan.resumed(jobs, first.batches, first.ahead, self._start.last_indices, self._tally)

    def _order_check(self) -> Callable[[Any], None]:
        if self._is_rehearsal or not _can_talk(self._layout):
            return lambda units: None
        length = self._layout.identity.dataset_length
        return functools.partial(distributed.check_same_order, f"{self._key}/{length}")

    @property
    def _key(self) -> str:
        """Names this epoch to the other ranks, whose hosts may have the script in other folders."""
        return f"{self._memory.site.rpartition('/')[2]}/{self._start.epoch}"

    def source(
        self,
        resources: Resources,
        announce: int | None,
        foresee: Foresee | None,
        book: StreamBook | None,
        snapshots: Snapshots,
    ) -> Source:
        loader, layout, recipe = self._loader, self._layout, self._recipe(resources)
        # torch would not call it, and it may change what the dataset gives.
        init_fn = loader.worker_init_fn if loader.num_workers else None
        base_seed, persistent = self._memory.base_seed or 0, loader.persistent_workers
        contract = Contract(recipe, 0, base_seed, init_fn, persistent, layout.is_tuned)
        mark = self._start.stream if self._start.is_mid_epoch else None
        if book is not None and mark is not None and mark["dealt"]:
            book.share = layout.own_share
        places = [Place()] if book is None else book.places_to_go_to()
        start = EpochStart(self.seed, announce, places, book.share if book else None)
        shift = Shift(start, layout.options.max_restarts, self._tally.restart)
        pool, pace = resources.pool, self._pace()
        engines = Engines(resources.roster, pool, contract, shift, pace, snapshots)

        source: Source
        if book is not None:
            source = self._stream_source(engines, book, mark)
        elif layout.is_tuned:
            tuner = self._memory.tuner = self._memory.tuner or self._tuner(init_fn)
            tuner.batches_to_a_start = None if persistent else _length(layout.sampler)
            source = AutoSource(engines, tuner, self.jobs, foresee, self._tally.on_engine)
        else:
            self._tally.on_engine(loader.num_workers)
            source = engines.open(loader.num_workers, self.jobs, foresee)
        return self._replayed(source) if resume.is_replayed(self._start, layout) else source

    def _stream_source(
        self, engines: Engines, book: StreamBook, mark: dict[str, Any] | None
    ) -> Source:
        layout, recipe = self._layout, engines.contract.recipe
        self._tally.on_engine(self._loader.num_workers)
        reading = engines.open_stream(self._loader.num_workers, book)
        source: Source = reading
        if recipe.loose_rows is not None:
            source = RegroupedSource(
                source, StreamReader(recipe, self.seed), book, recipe.batch_size
            )
        if layout.stream_is_partitioned:
            decide = functools.partial(
                _decide, layout, reading, book, mark, self._memory, self._tally, self._key
            )
            source = distributed.PartitionedStream(
                source, decide, recipe.last_batch, recipe.mask_key, self._tally
            )
        return source

    def _replayed(self, source: Source) -> Source:
        start, in_steps = self._start, self._start.rank != self._layout.rank
        count = (start.steps_taken if in_steps else start.batches) - self._layout.skipped
        return ReplayedSource(source, count, in_steps, start.last_indices, self._tally)

    def _tuner(self, init_fn: Any) -> Tuner:
        loader = self._loader
        needs_workers = loader.timeout or self._layout.options.mode is not DataLoaderMode.SYNC
        return Tuner(loader.num_workers, int(bool(needs_workers) or not _only_seeds(init_fn)))

    def _pace(self) -> Pace:
        loader = self._loader
        in_order = self.seed is not None or getattr(loader, "in_order", True)
        context = loader.multiprocessing_context or torch.multiprocessing
        return Pace(context, loader.prefetch_factor or 2, loader.timeout, in_order)

    def _recipe(self, resources: Resources) -> Recipe:
        layout, options, size = self._layout, self._layout.options, self._layout.batch_size
        regroups = options.mode is DataLoaderMode.ASYNC_REBATCHED and self._loader.num_workers > 0
        regroups = regroups and layout.is_stream and size is not None
        return Recipe(
            layout.dataset,
            self._loader.collate_fn,
            layout.is_stream,
            layout.batched,
            options.mask_key if layout.last_batch is LastBatch.PAD else None,
            layout.last_batch,
            options.max_skipped if options.on_error is OnError.SKIP else None,
            layout.share.world > 1,
            size or 1,
            (options.rebatched_worker_size or size) if regroups else None,
            layout.stream_is_read_by_all,
            like_inline=self.seed is not None or layout.is_tuned,
            why_general=_why_general(layout),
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


def _why_general(layout: Layout) -> str | None:
    if layout.is_stream:
        return "the dataset is iterable"
    return None if layout.batched else "batch_size is None"


def _can_talk(layout: Layout) -> bool:
    return layout.share.world > 1 and layout.share == sharding.process_group()


def _with_shard_tail(
    jobs: Iterator[Job], tail: accelerate.ShardTail, layout: Layout, tally: Tally
) -> Iterator[Job]:
    """Count the rows that accelerate drops to even out the ranks, and mask those it repeats."""
    if tail.is_dropped:
        tally.drop(len(layout.share.of(tail.rows)), of_any_rank=tail.rows)
    masks = layout.last_batch is LastBatch.PAD and not tail.is_dropped
    for job in jobs:
        is_tail = masks and job.position == tail.position
        yield job._replace(padded=len(job.indices) - tail.own_rows) if is_tail else job


def _decide(
    layout: Layout,
    reading: InlineStream | WorkerSource,
    book: StreamBook,
    mark: dict[str, Any] | None,
    memory: Memory,
    tally: Tally,
    key: str,
) -> distributed.Peers | None:
    """Settle whether a stream's rows are dealt out. Return those who must agree on its end."""
    peers = distributed.peers_of(layout.share, f"{key}/{layout.options.seed}")
    is_dealt = not layout.stream_shards_itself
    if mark is not None:
        is_dealt = mark["dealt"]
    elif is_dealt and peers is not None:
        probe = reading.probe()
        if probe.kind is Kind.ERROR:
            raise probe.value
        is_dealt = len(set(peers.gather(probe.facts and probe.facts.digest))) == 1
        if not is_dealt:
            tally.notify(
                "This stream begins differently on each rank, so it is taken to be sharded "
                "already, and is not split again. If that is so, give the dataset `rank` and "
                "`world_size` attributes: len(loader) is then right from the start. If not, make "
                "its first rows the same on all ranks."
            )
    memory.stream_is_dealt = is_dealt
    book.share = layout.own_share if is_dealt else None
    return None if is_dealt else peers
