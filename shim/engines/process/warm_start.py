"""Starting persistent workers on the next epoch before it is asked for.

Note [Warm start]
With a seed, the next epoch's batches are already decided, so persistent workers begin on them once
they have finished this one's. It is a guess. The next epoch is planned as if none had been made,
and takes the early batches only if its seed and first tasks are the very ones that were guessed.
"""

from collections.abc import Callable, Iterable

from shim import interrupts
from shim.engines.base import PendingTask
from shim.engines.process.messages import StartEpoch
from shim.engines.process.workers import WorkerPool
from shim.engines.scheduler import Scheduler
from shim.fetch.result import ResultKind
from shim.memory.serialization import dumps
from shim.sampling.plan import BatchTask
from shim.sampling.seeds import EpochSeed

# Gives the next epoch's seed and up to so many of its first tasks, or None if it is not safe to.
NextEpochPlanner = Callable[[int], tuple[EpochSeed, list[BatchTask]] | None]


def prefetch_next_epoch(planner: NextEpochPlanner, scheduler: Scheduler) -> None:
    """A scheduler's `on_idle`."""
    pool = scheduler.engine
    if (
        isinstance(pool, WorkerPool)
        and pool.is_persistent
        and (plan := planner(scheduler.least_window))
    ):
        seed, tasks = plan
        pool.start_epoch(epoch := pool.epoch._replace(seed=seed, worker_epoch=seed.epoch))
        pool.prefetched = [PendingTask(task, n % pool.config.count) for n, task in enumerate(tasks)]
        pool.prefetched_for = _key(epoch, pool.prefetched)
        for pending in pool.prefetched:
            pool.submit(pending)


def take_prefetched(pool: WorkerPool, epoch: StartEpoch, scheduler: Scheduler) -> bool:
    """Give `scheduler` the prefetched tasks, if they are just its own and all is well."""
    early = pool.prefetched
    if not early or pool.prefetched_for != _key(epoch, scheduler.pending) or not pool.is_healthy:
        return False
    pool.poll(0, None)
    if any(each.error or (each.result and each.result.kind is ResultKind.ERROR) for each in early):
        return False  # The cause may have passed since.
    scheduler.pending.clear()
    scheduler.pending.extend(early)
    pool.prefetched = []
    return True


def _key(epoch: StartEpoch, tasks: Iterable[PendingTask]) -> object:
    """Indices may be the sampler's own arrays, which it can refill in place."""
    try:
        return epoch, [dumps(pending.task) for pending in tasks]
    except Exception:
        interrupts.pass_on()
        return object()
