"""Which worker pool an iterator gets. A loader keeps at most one between epochs."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from shim.engines.process.blocks import BlockAllocator
from shim.engines.process.worker_loop import WorkerConfig
from shim.engines.process.workers import WorkerPool
from shim.memory.pool import Pool
from shim.sampling.seeds import mix


class Owner(Protocol):
    def vacate(self) -> bool:
        """Give up the worker pool, if the rest of the epoch can be done by another."""


class PersistentWorkers:
    """Persistent workers go to the newest iterator, as in torch. An older one gets its own."""

    def __init__(self, pool: Callable[[], Pool], lend_small: bool) -> None:
        self._pool, self._lend_small = pool, lend_small
        self._kept: WorkerPool | None = None
        self._tenant: Callable[[], Owner | None] = lambda: None
        self._hired = 0

    def hire(
        self, contract: WorkerConfig, context: Any, tenant: Owner, is_newest: bool
    ) -> WorkerPool:
        if not contract.persistent:
            return WorkerPool(contract, context, BlockAllocator(self._pool(), self._lend_small))
        holder = self._tenant()
        if holder is not None and self.has_workers and not (is_newest and holder.vacate()):
            return self._another(contract, context)
        crew = self._kept
        if crew is not None and crew.contract.count != contract.count:
            crew.stop()
        if crew is None or crew.stopped:
            crew = self._kept = self._another(contract, context)
        self._tenant = weakref.ref(tenant)
        return crew

    def _another(self, contract: WorkerConfig, context: Any) -> WorkerPool:
        if self._hired:
            # torch draws one base seed for a persistent loader, and its draws must not repeat.
            base_seed = mix(contract.base_seed, self._hired) >> 2
            contract = dataclasses.replace(contract, base_seed=base_seed)
        self._hired += 1
        return WorkerPool(contract, context, BlockAllocator(self._pool(), self._lend_small))

    @property
    def has_workers(self) -> bool:
        return self._kept is not None and not self._kept.stopped

    def keeps(self, crew: WorkerPool) -> bool:
        return crew is self._kept

    def dismiss_idle(self) -> None:
        if self._tenant() is None:
            self.close()

    def dismiss(self) -> None:
        """End the kept workers: now, or else when the iterator that has them is done."""
        self.dismiss_idle()
        self._kept, self._hired = None, 0

    def hand_back(self, crew: WorkerPool) -> None:
        if crew is self._kept:
            self._tenant = lambda: None
        else:
            crew.stop()

    def close(self) -> None:
        if self._kept is not None:
            self._kept.stop()
