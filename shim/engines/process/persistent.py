"""Which crew an iterator gets. A loader keeps at most one between epochs."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from shim.engines.process.blocks import Stores
from shim.engines.process.worker_loop import Contract
from shim.engines.process.workers import Crew
from shim.memory.pool import Pool
from shim.sampling.seeds import mix


class Tenant(Protocol):
    def vacate(self) -> bool:
        """Give up the crew, if the rest of the epoch can be done by another."""


class Roster:
    """Persistent workers go to the newest iterator, as in torch. An older one gets its own."""

    def __init__(self, pool: Callable[[], Pool], lend_small: bool) -> None:
        self._pool, self._lend_small = pool, lend_small
        self._kept: Crew | None = None
        self._tenant: Callable[[], Tenant | None] = lambda: None
        self._hired = 0

    def hire(self, contract: Contract, context: Any, tenant: Tenant, is_newest: bool) -> Crew:
        if not contract.persistent:
            return Crew(contract, context, Stores(self._pool(), self._lend_small))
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

    def _another(self, contract: Contract, context: Any) -> Crew:
        if self._hired:
            # torch draws one base seed for a persistent loader, and its draws must not repeat.
            base_seed = mix(contract.base_seed, self._hired) >> 2
            contract = dataclasses.replace(contract, base_seed=base_seed)
        self._hired += 1
        return Crew(contract, context, Stores(self._pool(), self._lend_small))

    @property
    def has_workers(self) -> bool:
        return self._kept is not None and not self._kept.stopped

    def keeps(self, crew: Crew) -> bool:
        return crew is self._kept

    def dismiss_idle(self) -> None:
        if self._tenant() is None:
            self.close()

    def dismiss(self) -> None:
        """End the kept workers: now, or else when the iterator that has them is done."""
        self.dismiss_idle()
        self._kept, self._hired = None, 0

    def hand_back(self, crew: Crew) -> None:
        if crew is self._kept:
            self._tenant = lambda: None
        else:
            crew.stop()

    def close(self) -> None:
        if self._kept is not None:
            self._kept.stop()
