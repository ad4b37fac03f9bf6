"""Making batches from a map-style dataset."""

import functools
from typing import Any

from torch.utils.data import default_collate

from shim import interrupts
from shim.batches.padding import filler, mask_for, with_mask
from shim.fastpaths.compiler import FastPath
from shim.fetch import phases, skipping
from shim.fetch.base import Fetcher
from shim.fetch.config import FetchConfig
from shim.fetch.result import FetchResult, ResultKind
from shim.fetch.samples import SampleReader
from shim.options import LastBatch
from shim.patches.torch_threads import call_on_one_thread
from shim.sampling.plan import BatchTask
from shim.sampling.seeds import EpochSeed


class MapFetcher(Fetcher):
    """It tries the fast path, if the dataset and collate_fn have one, and then the general one."""

    can_reread = True

    def __init__(
        self,
        config: FetchConfig,
        seed: EpochSeed | None,
        worker: int | None = None,
        phase: phases.Cell | None = None,
    ) -> None:
        super().__init__(config, seed, worker, phase)
        self._samples = SampleReader(config.dataset, config.batched, self._phase)
        self._read = self._samples.read
        if seed is not None and worker is None:
            self._read = functools.partial(call_on_one_thread, self._read)
            if config.collate_fn is not default_collate:
                self._collate_fn = functools.partial(call_on_one_thread, config.collate_fn)
        self._path = config.fast_path()

    def _fetch(self, task: BatchTask) -> FetchResult:
        path = self._path if self._path and not self._path.is_off else None
        if path and not (path.context or path.compile(task.indices, self._collated, self._phase)):
            self._fallback_reason, path = path.reason, None
        uses_rng = path and path.context and path.context.uses_rng
        if path and not uses_rng and (result := self._fast(path, task)):
            return result  # A seed costs more than many a fast batch.
        general = self._general if self._config.max_skipped is None else self._skipping
        if path and uses_rng:
            return self._seeded(
                ("batch", task.position), lambda: self._fast(path, task) or general(task)
            )
        return self._seeded(("batch", task.position), functools.partial(general, task))

    def _fast(self, path: FastPath, task: BatchTask) -> FetchResult | None:
        context, allocate = path.context, self._stacker.allocate
        assert context is not None
        if context.has_effects and self._seed is not None and self._worker is None:
            batch = call_on_one_thread(lambda rows: path.batch(rows, allocate), task.indices)
        else:
            batch = path.batch(task.indices, allocate)
        self._fallback_reason = path.reason
        if batch is None:
            return None
        if self._reported_reason != "" == path.reason:
            self.diagnostics["checked_path"] = path.signature
            self.diagnostics["path_draws"] = context.uses_rng
            self.diagnostics["path_name"] = context.name
        rows, key = len(task.indices) - task.padded, self._config.mask_key
        if key is not None:
            batch = with_mask(batch, key, mask_for(rows, task.padded, None, None))
        return FetchResult(ResultKind.BATCH, batch, rows, task.padded)

    def _general(self, task: BatchTask) -> FetchResult:
        rows = len(task.indices) - task.padded if self._config.batched else 1
        samples = self._read(task.indices)
        if self._samples.slow:
            self.diagnostics["slow_samples"], self._samples.slow = self._samples.slow, []
        return self._collate(samples, rows, task.padded)

    def _skipping(self, task: BatchTask) -> FetchResult:
        """Load the batch as usual. Only if that fails, find out which samples are to blame."""
        batched = self._config.batched
        size = len(task.indices) if batched else 1
        good = list(task.indices)[: size - task.padded] if batched else [task.indices]
        skipped: list[skipping.Skipped] = []
        attempt: BatchTask | None = task
        retried = False
        while attempt is not None:
            try:
                result = self._general(attempt)
                break
            except Exception:
                interrupts.pass_on()
                found = skipping.find_bad_samples(good, self._load_one, self._collate_fn)
                if not found and retried:
                    self._phase[0] = phases.COLLATING
                    raise
            retried = not found
            skipped += found.values()
            good = [index for place, index in enumerate(good) if place not in found]
            attempt = self._refilled(task, good, size)
        else:
            result = FetchResult(ResultKind.EMPTY)
        result.skipped = skipped
        return result

    def _load_one(self, index: object) -> Any:
        return self._samples.read([index] if self._config.batched else index)

    def _refilled(self, task: BatchTask, good: list[Any], size: int) -> BatchTask | None:
        """The task for what is left of a batch, if there is to be one."""
        config = self._config
        if not config.batched:
            return task if good else None
        if config.last_batch is LastBatch.KEEP:
            return BatchTask(task.position, good) if good else None
        repeated = good
        if not good and config.ranks_in_lockstep:
            others = ([index] for index in range(min(len(config.dataset), 100)))
            loadable = (
                o
                for o in others
                if not skipping.find_bad_samples(o, self._load_one, self._collate_fn)
            )
            repeated = next(loadable, [])
        missing = size - len(good)
        return (
            BatchTask(task.position, good + filler(repeated, missing), missing)
            if repeated
            else None
        )
