"""One epoch of an iterable dataset."""

import dataclasses
import functools
import math

from shim.engines.base import Engine, Source
from shim.engines.process.messages import StartEpoch
from shim.engines.scheduler import Scheduler
from shim.engines.streams import distributed
from shim.engines.streams.inline import InlineStreamEngine
from shim.engines.streams.rebatch import RebatchedSource
from shim.engines.streams.tasks import StreamTasks
from shim.fetch.config import FetchConfig
from shim.fetch.iterable import IterableFetcher
from shim.fetch.result import ResultKind
from shim.loader import checkpoint, resume
from shim.loader.epoch import Epoch
from shim.loader.progress import Progress
from shim.loader.resources import Resources
from shim.loader.spec import LoaderSpec
from shim.loader.stream_passes import StreamPasses
from shim.options import DataLoaderMode
from shim.patches import webdataset
from shim.sampling.plan import PROBE, BatchTask
from shim.sampling.position import Position


class StreamEpoch(Epoch[StreamPasses]):
    def open(self, resources: Resources, worker_epoch: int | None) -> Source:
        spec = self.spec
        seed = self.seed
        pool = resources.pool
        passes = self.passes
        tasks = passes.tasks
        saved = self.start.stream if self.start.is_mid_epoch else None
        assert tasks is not None
        self._draw_base_seed()
        if spec.options.seed is not None and webdataset.is_shuffled_after(self.loader):
            self.recorder.notify(
                "The seed does not reach webdataset's shuffle after this loader. Use its "
                "shuffle(rng=random.Random(seed)). A resume still loses the rows in its buffer."
            )
        fetch = self._stream_config(resources)
        tasks.reporter = self.recorder
        when = passes.when_to_snapshot(spec, self.start)
        if saved is not None and saved["dealt"]:
            tasks.shard = spec.own_shard

        def inline(epoch: StartEpoch) -> Engine:
            return InlineStreamEngine(IterableFetcher(fetch, seed), pool, tasks, when)

        epoch = StartEpoch(
            seed, worker_epoch, tasks.starts_to_load(), tasks.shard, seeds_stages=fetch.seeds_stages
        )
        scheduler = self._scheduler(tasks, self._engines(resources, fetch, epoch, inline))
        source: Source = self._started(scheduler)
        if fetch.worker_chunk_size is not None:
            source = RebatchedSource(source, IterableFetcher(fetch, seed), tasks, fetch.batch_size)
        if spec.stream_is_partitioned:
            decide = functools.partial(
                _decide, spec, scheduler, tasks, self.start, passes, self._key
            )
            source = distributed.PartitionedStream(
                source, decide, fetch.last_batch, fetch.mask_key, self.recorder
            )
        return self._replayed(source)

    def _stream_config(self, resources: Resources) -> FetchConfig:
        spec = self.spec
        options = spec.options
        fetch = self._fetch_config(resources, "the dataset is iterable")
        if self.snapshot_steps == 0:
            fetch = dataclasses.replace(fetch, snapshot_interval=math.inf)
        elif self.snapshot_steps is not None:
            interval = max(self.snapshot_steps // (spec.num_workers or 1), 1)
            fetch = dataclasses.replace(fetch, snapshot_interval=interval)
        if options.mode is DataLoaderMode.ASYNC_REBATCHED and spec.num_workers and spec.batch_size:
            chunk = options.rebatched_worker_size or spec.batch_size
            fetch = dataclasses.replace(fetch, worker_chunk_size=chunk)
        if checkpoint.UNSEEDED_STAGES in self.start.own:
            fetch = dataclasses.replace(fetch, seeds_stages=False)
        return fetch

    def new_progress(self) -> Progress:
        spec = self.spec
        start = self.passes.with_base_seed(self.start)
        start = dataclasses.replace(start, workers=spec.num_workers)
        first = resume.first_cursor(start, spec)
        store = self.passes.state_store(spec)
        return Progress(start, first, spec.rank, None, store, spec.adapter.read_ahead)


def _decide(
    spec: LoaderSpec,
    scheduler: Scheduler,
    tasks: StreamTasks,
    start: Position,
    passes: StreamPasses,
    key: str,
) -> distributed.Agreement | None:
    """Settle whether we shard a stream's rows. If not, the ranks must agree on its end.

    Note [Ranks that resume in different ways]
    One rank may go on from a snapshot while another reads its stream again, as when all have loaded
    the first rank's state. So every rank joins the same collectives here, however it resumes.
    """
    peers = distributed.peers_of(spec.shard, f"{key}/{spec.options.seed}")
    saved = start.stream if start.is_mid_epoch else None
    was_sharded: bool | None = None if saved is None else saved["dealt"]
    may_be_sharded = not spec.stream_shards_itself
    is_sharded = may_be_sharded if was_sharded is None else was_sharded
    steps_alone = 0
    if peers is not None and (may_be_sharded or start.is_mid_epoch):
        digest = _first_rows(scheduler) if may_be_sharded and saved is None else None
        answers = peers.gather((was_sharded, digest))
        known = [each for each, _ in answers if each is not None]
        if known:
            is_sharded = known[0]
            steps_alone = start.steps_taken - spec.skipped if saved is None else 0
        elif may_be_sharded and len({each for _, each in answers}) > 1:
            is_sharded = False
            tasks.reporter.notify(
                "This stream begins differently on each rank, so it is taken to be sharded "
                "already, and is not split again. If that is so, give the dataset `rank` and "
                "`world_size` attributes: len(loader) is then right from the start. If not, make "
                "its first rows the same on all ranks."
            )
    passes.is_sharded = is_sharded
    tasks.shard = spec.own_shard if is_sharded else None
    return None if is_sharded or peers is None else distributed.Agreement(peers, steps_alone)


def _first_rows(scheduler: Scheduler) -> str | None:
    """Return a digest of the stream's first rows, which are still to be delivered."""
    probe = scheduler.run_first(BatchTask(PROBE))
    if probe.kind is ResultKind.ERROR:
        raise probe.value
    return None if probe.info is None else probe.info.digest
