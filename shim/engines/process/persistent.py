"""Which worker pool an iterator gets. A loader keeps at most one between epochs."""

import weakref
from collections.abc import Callable

from shim.engines.process.workers import WorkerPool
from shim.engines.scheduler import Scheduler


class PersistentWorkers:
    """They go to the newest iterator, as in torch. An older one gets its own."""

    def __init__(self) -> None:
        self._kept: WorkerPool | None = None

    @property
    def has_workers(self) -> bool:
        return self._kept is not None and not self._kept.is_stopped

    @property
    def _owner(self) -> Scheduler | None:
        return self._kept.owner() if self._kept and self._kept.owner else None

    def acquire(self, scheduler: Scheduler, new_pool: Callable[[], WorkerPool]) -> WorkerPool:
        owner, is_newest = self._owner, scheduler.thread is None
        if owner is not None and not (is_newest and owner.hand_over_engine()):
            return new_pool()
        pool = self._kept
        if pool is not None and pool.config.count != scheduler.num_workers:
            pool.close(abort=True)
        if pool is None or pool.is_stopped:
            pool = self._kept = new_pool()
        pool.is_persistent, pool.owner = True, weakref.ref(scheduler)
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
