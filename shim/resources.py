"""What a loader keeps from one epoch to the next: its placer, its pool and persistent workers."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from shim.backends import registry
from shim.engine.crew import Crew
from shim.engine.pool import Pool
from shim.engine.worker import Contract


class Resources:
    """They suit one device, one worker count and one process. Dropping them frees everything."""

    def __init__(self, device: torch.device, workers: int, pin_memory: bool, limit: int | None):
        self._made_for = (os.getpid(), device, workers, pin_memory)
        self.placer = registry.placer_for(device, pin_memory)
        page_lock = self.placer.page_lock
        # Private memory can use huge pages. Page-locking is known to work on the shared kind.
        shared = workers > 0 or page_lock is not None
        self.pool: Callable[[], Pool] = functools.cache(
            functools.partial(Pool, limit, shared, page_lock)
        )
        self._idle: Crew | None = None

    def suit(self, device: torch.device, workers: int, pin_memory: bool) -> bool:
        return self._made_for == (os.getpid(), device, workers, pin_memory)

    def crew(self, contract: Contract, context: Any) -> Crew:
        """Take the persistent workers, or new ones if there are none or an iterator has them."""
        crew, self._idle = self._idle, None
        # A small tensor is worth copying out of its block only if it is going to stay on the host.
        lend_small = self.placer.device.type != "cpu"
        return crew or Crew(contract, context or torch.multiprocessing, self.pool, lend_small)

    def keep(self, crew: Crew) -> None:
        if crew.stopped or self._idle is not None:
            crew.stop()
        else:
            self._idle = crew

    def close(self) -> None:
        crew, self._idle = self._idle, None
        if crew is not None:
            crew.stop()
