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

# A planner returns the next epoch's seed and up to the given number of its first tasks. It returns
# None if planning ahead is not safe.
NextEpochPlanner = Callable[[int], tuple[EpochSeed, list[BatchTask]] | None]


def prefetch_next_epoch(planner: NextEpochPlanner, scheduler: Scheduler) -> None:
    """Submit the next epoch's first tasks to persistent workers. A scheduler calls it when idle."""
    pool = scheduler.engine
    if not isinstance(pool, WorkerPool) or not pool.is_persistent:
        return
    plan = planner(scheduler.least_window)
    if plan is None:
        return
    seed, tasks = plan
    epoch = pool.epoch._replace(seed=seed, worker_epoch=seed.epoch)
    pool.start_epoch(epoch)
    workers = pool.config.count
    pool.prefetched = [PendingTask(task, turn % workers) for turn, task in enumerate(tasks)]
    pool.prefetched_for = _key(epoch, pool.prefetched)
    for pending in pool.prefetched:
        pool.submit(pending)


def take_prefetched(pool: WorkerPool, epoch: StartEpoch, scheduler: Scheduler) -> bool:
    """Give `scheduler` the prefetched tasks, if they equal its own and none of them has failed."""
    early = pool.prefetched
    if not early or pool.prefetched_for != _key(epoch, scheduler.pending) or not pool.is_healthy:
        return False
    pool.poll(0, None)
    if any(map(_has_failed, early)):
        return False  # The cause of the failure may have passed since.
    scheduler.pending.clear()
    scheduler.pending.extend(early)
    pool.prefetched = []
    return True


def _has_failed(pending: PendingTask) -> bool:
    if pending.error:
        return True
    return pending.result is not None and pending.result.kind is ResultKind.ERROR


def _key(epoch: StartEpoch, tasks: Iterable[PendingTask]) -> object:
    """Return a value that is equal only for the same epoch and tasks.

    The tasks are pickled, since their indices may be arrays that the sampler refills in place.
    """
    try:
        return epoch, [dumps(pending.task) for pending in tasks]
    except Exception:
        interrupts.pass_on()
        return object()
