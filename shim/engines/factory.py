"""Opening the engine that a scheduler asks for."""

import dataclasses
from collections.abc import Callable

from shim.engines.base import Engine
from shim.engines.process import warm_start
from shim.engines.process.blocks import BlockAllocator
from shim.engines.process.messages import ProcessContext, StartEpoch, WorkerConfig
from shim.engines.process.persistent import PersistentWorkers
from shim.engines.process.workers import WorkerPool
from shim.engines.scheduler import Scheduler
from shim.sampling.base_seed import BaseSeed


@dataclasses.dataclass
class EngineFactory:
    """Opens the engines of one epoch. It is a scheduler's `open_engine`."""

    open_inline: Callable[[StartEpoch], Engine]
    config: WorkerConfig
    epoch: StartEpoch
    context: ProcessContext
    base_seed: BaseSeed
    new_blocks: Callable[[], BlockAllocator]
    persistent: PersistentWorkers | None
    max_restarts: int
    on_restart: Callable[[str], None]
    # Workers copy the dataset as it is at the first `next()`, so that is when to look at it.
    cache_version: Callable[[int], int | None] | None = None  # It takes the number of workers.

    def __call__(self, scheduler: Scheduler) -> Engine:
        epoch = self.epoch
        if self.cache_version is not None:
            epoch = epoch._replace(cache_version=self.cache_version(scheduler.num_workers))
        if not scheduler.num_workers:
            if self.persistent is not None:
                self.persistent.stop_if_idle()
            return self.open_inline(epoch)
        if self.config.fetch.cache is not None:
            self.config.fetch.cache.store.memory.open()
        config = dataclasses.replace(self.config, count=scheduler.num_workers)

        def new_pool() -> WorkerPool:
            return WorkerPool(config, self.context, self.base_seed, self.new_blocks())

        pool = self.persistent.acquire(scheduler, new_pool) if self.persistent else new_pool()
        scheduler.engine = pool  # If a step below raises, the scheduler ends these workers.
        pool.max_restarts = self.max_restarts
        pool.on_restart = self.on_restart
        if not warm_start.take_prefetched(pool, epoch, scheduler):
            pool.start_epoch(epoch)
            for pending in scheduler.pending:
                if pending.result is None:
                    pool.submit(pending)
        return pool
