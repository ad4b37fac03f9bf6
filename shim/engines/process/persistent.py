"""Choosing the worker pool that an iterator gets. A loader keeps at most one between epochs."""

import weakref
from collections.abc import Callable

from shim.engines.process.workers import WorkerPool
from shim.engines.scheduler import Scheduler


class PersistentWorkers:
    """The workers that a loader keeps between epochs.

    They go to the newest iterator, as in torch. An older iterator gets workers of its own.
    """

    def __init__(self) -> None:
        self._kept: WorkerPool | None = None

    @property
    def has_workers(self) -> bool:
        return self._kept is not None and not self._kept.is_stopped

    @property
    def _owner(self) -> Scheduler | None:
        """The scheduler that is using the kept workers, if there is one."""
        if self._kept is None or self._kept.owner is None:
            return None
        return self._kept.owner()

    def acquire(self, scheduler: Scheduler, new_pool: Callable[[], WorkerPool]) -> WorkerPool:
        """Return the kept pool for `scheduler`, or a new pool if another scheduler must keep it."""
        owner = self._owner
        is_newest = scheduler.thread is None
        if owner is not None:
            is_handed_over = is_newest and owner.hand_over_engine()
            if not is_handed_over:
                return new_pool()
        pool = self._kept
        if pool is not None and pool.config.count != scheduler.num_workers:
            pool.close(abort=True)
        if pool is None or pool.is_stopped:
            pool = new_pool()
            self._kept = pool
        # An interrupt during this call must not leave a persistent pool that has no owner.
        owner_reference = weakref.ref(scheduler)
        pool.is_persistent = True
        pool.owner = owner_reference
        return pool

    def stop(self) -> None:
        """End the kept workers: now, or else when the iterator that has them is done."""
        if self._kept is not None:
            self._kept.is_persistent = False
            if self._owner is None:
                self._kept.close(abort=True)
        self._kept = None

    def stop_if_idle(self) -> None:
        if self._owner is None:
            self.stop()
