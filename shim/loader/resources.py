"""What a loader keeps from one epoch to the next: its placer, pool, cache, workers and tuner."""

import functools
import os
import weakref
from collections.abc import Callable

import torch

from shim.backends import registry
from shim.calls.replacer import Replacer
from shim.engines.auto.tuner import Tuner
from shim.engines.process.blocks import BlockAllocator
from shim.engines.process.persistent import PersistentWorkers
from shim.fastpaths.audit import AuditRecord
from shim.fastpaths.race import RaceRecord
from shim.fetch.loader_cache import LoaderCache
from shim.loader.kept_workers import WorkersCopy
from shim.memory.pool import Pool
from shim.options import Options

# A training and a validation loader take turns, and would pay for their pages at every epoch.
_IDLE_POOLS = 2
_idle: "list[weakref.ref[Resources]]" = []  # The oldest comes first.


class Resources:
    """They suit one device, one worker count and one process. Dropping them frees everything."""

    def __init__(self, device: torch.device, workers: int, pin_memory: bool, options: Options):
        self._made_for = (os.getpid(), device, workers, pin_memory)
        has_workers = workers > 0 or options.num_workers == "auto"
        self.placer = registry.placer_for(device, pin_memory, has_workers, options.vendor)
        page_lock = self.placer.page_lock
        # Private memory can use huge pages. Page-locking is known to work on the shared kind.
        shared = has_workers or page_lock is not None
        self.pool = functools.cache(
            functools.partial(Pool, options.max_buffer_bytes, shared, page_lock)
        )
        # A small tensor is worth copying out of its block only if it is going to stay on the host.
        self.new_blocks = functools.partial(_new_blocks, self.pool, device.type != "cpu")
        self.workers = PersistentWorkers()
        self.workers_copy: WorkersCopy | None = None
        self.tuner: Tuner | None = None
        self.audits = AuditRecord()
        self.races = RaceRecord()
        self.replacer = Replacer()
        self.cache: LoaderCache | None = None
        self._epochs = 0  # This many epochs are under way.

    def suit(self, device: torch.device, workers: int, pin_memory: bool) -> bool:
        return self._made_for == (os.getpid(), device, workers, pin_memory)

    def begin_epoch(self) -> Callable[[], None]:
        """Return the function to call at its end."""
        self._epochs += 1
        return functools.partial(_end_epoch, weakref.ref(self))

    def end_epoch(self) -> None:
        self._epochs -= 1
        if self.cache is not None and not (self._epochs or self.workers.has_workers):
            self.cache.store.memory.close_if_empty()
        if not self.pool.cache_info().currsize:
            return
        alive = (resources for ref in _idle if (resources := ref()) not in (None, self))
        idle = [each for each in (*alive, self) if each is not None and not each._epochs]  # noqa: SLF001
        _idle[:] = map(weakref.ref, idle[-_IDLE_POOLS:])
        for resources in idle[:-_IDLE_POOLS]:
            resources.free_the_pool()

    def free_the_pool(self) -> None:
        if self.workers.has_workers:  # They have its descriptor.
            self.pool().discard_free()
        else:
            self.pool.cache_clear()


def _end_epoch(watched: weakref.ref[Resources]) -> None:
    if (resources := watched()) is not None:
        resources.end_epoch()


def _new_blocks(pool: Callable[[], Pool], lend_small: bool) -> BlockAllocator:
    return BlockAllocator(pool(), lend_small)
