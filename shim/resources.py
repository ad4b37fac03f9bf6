"""What a loader keeps from one epoch to the next: its placer, its pool and persistent workers."""

import functools
import os
from collections.abc import Callable

import torch

from shim.backends import registry
from shim.engine.pool import Pool
from shim.engine.roster import Roster
from shim.options import Options


class Resources:
    """They suit one device, one worker count and one process. Dropping them frees everything."""

    def __init__(self, device: torch.device, workers: int, pin_memory: bool, options: Options):
        self._made_for = (os.getpid(), device, workers, pin_memory)
        self.placer = registry.placer_for(device, pin_memory, options.vendor)
        page_lock = self.placer.page_lock
        # Private memory can use huge pages. Page-locking is known to work on the shared kind.
        shared = workers > 0 or options.num_workers == "auto" or page_lock is not None
        self.pool: Callable[[], Pool] = functools.cache(
            functools.partial(Pool, options.max_buffer_bytes, shared, page_lock)
        )
        # A small tensor is worth copying out of its block only if it is going to stay on the host.
        self.roster = Roster(self.pool, lend_small=device.type != "cpu")

    def suit(self, device: torch.device, workers: int, pin_memory: bool) -> bool:
        return self._made_for == (os.getpid(), device, workers, pin_memory)
