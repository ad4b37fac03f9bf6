"""Making batches from a map-style dataset."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils.data import default_collate

from shim import interrupts, introspection
from shim.batches.padding import filler, mask_for, with_mask
from shim.fastpaths.compiler import FastPath
from shim.fetch import native_pools, phases, skipping
from shim.fetch.base import Fetcher
from shim.fetch.cached import CachedReader
from shim.fetch.config import FetchConfig
from shim.fetch.result import FetchResult, ResultKind, state_error
from shim.fetch.samples import SampleReader
from shim.fetch.seeding import SelfChanges
from shim.fetch.worker_state import Snapshotter
from shim.options import LastBatch
from shim.patches.torch_threads import call_on_one_thread
from shim.sampling import epochs, generators
from shim.sampling.plan import BatchTask
from shim.sampling.seeds import EpochSeed
from shim.stats import SAMPLES_NOTE

T = TypeVar("T")
_MAKE_GENERATORS = {"default_rng", "RandomState", "Random", "SystemRandom", "Generator"}


class MapFetcher(Fetcher):
    """It tries the fast path, if the dataset and collate_fn have one, and then the general one."""

    can_reread = True

    def __init__(
        self,
        config: FetchConfig,
        seed: EpochSeed | None,
        worker: int | None = None,
        phase: phases.Cell | None = None,
        cache_version: int | None = None,
    ) -> None:
        """Whole samples are cached only with a `cache_version`, which is from `LoaderCache`."""
        super().__init__(config, seed, worker, phase)
        self._samples = SampleReader(config.dataset, config.batched, self._phase, config.threads)
        if config.has_advice:
            self._samples.time_sparingly()
        self._cached: CachedReader | None = None
        self._cache_version = cache_version
        self._path = config.fast_path()
        self._is_as_in_a_worker = seed is not None and worker is None
        if self._is_as_in_a_worker and config.collate_fn is not default_collate:
            self._collate_fn = functools.partial(_as_in_a_worker, config.collate_fn)
        self._read: Callable[[Any], Any] | None = None  # Chosen for the first general batch.
        # This is the number of the next general batch that is watched for draws, or 0 for none.
        self._looks_at = 0 if config.has_advice and config.threads == 1 else 1
        self._batches = 0
        is_watched = seed is not None and not worker  # One worker is enough to see it.
        self._self_changes = SelfChanges(config.dataset) if is_watched else None
        self._always_has_diagnostics = config.sends_state
        epoch = 0 if seed is None else seed.epoch
        takes_every_state = seed is None or config.snapshot_interval is not None
        self._snapshotter = Snapshotter(config.dataset, epoch, takes_every_state)

    def close(self) -> None:
        for user in (self._samples, self._path.context if self._path else None):
            if user is not None and user.threads is not None:
                user.threads.close()

    def _add_diagnostics(self, task: BatchTask) -> None:
        try:
            if (state := self._snapshotter.after(task)) is not None:
                self.diagnostics["dataset_state"] = state
        except Exception as error:
            self.diagnostics["state_error"] = state_error(self._config.dataset, error)

    def _fetch(self, task: BatchTask) -> FetchResult:
        path = self._path if self._path and not self._path.is_off else None
        if path and not path.context:
            # A cycle would keep the dataset alive until the next garbage collection.
            collate = functools.partial(MapFetcher._collated, weakref.proxy(self))
            if not path.compile(task.indices, collate, self._phase):
                self._fallback_reason = path.reason
                path = None
        path = None if path and path.gives_samples else path
        uses_rng = path and path.context and path.context.uses_rng
        if path and not uses_rng and (result := self._fast(path, task)):
            return result  # A seed costs more than many a fast batch.
        make = self._general
        if path and uses_rng:
            make = functools.partial(self._fast_or_general, path)
        if self._config.max_skipped is not None:
            make = functools.partial(self._skipping, make)
        return self._seeded(("batch", task.position), functools.partial(make, task))

    def _fast_or_general(self, path: FastPath, task: BatchTask) -> FetchResult:
        return (None if path.is_off else self._fast(path, task)) or self._general(task)

    def _fast(self, path: FastPath, task: BatchTask) -> FetchResult | None:
        if (batch := self._try_path(path, task)) is None:
            return None
        rows = len(task.indices) - task.padded
        key = self._config.mask_key
        if key is not None:
            batch = with_mask(batch, key, mask_for(rows, task.padded, None, None))
        return FetchResult(ResultKind.BATCH, batch, rows, task.padded)

    def _try_path(self, path: FastPath, task: BatchTask) -> Any:
        context = path.context
        allocate = self._stacker.allocate
        assert context is not None
        batch = path.batch(task.indices, allocate, task.position)
        self._fallback_reason = path.reason
        if batch is None:
            if path.difference:
                self.diagnostics["audit_failed"] = path.difference
            return None
        # This is the first fast batch, or the first since a fallback.
        if not path.reason and self._reported_reason != "":
            seconds = self._config.audits.passed[path.signature]
            self.diagnostics["audit_passed"] = path.signature, seconds
            self.diagnostics["path_draws"] = context.uses_rng or path.gives_samples
            self.diagnostics["path_name"] = context.description
            applies = context.reads_files
            self.diagnostics["can_cache"] = applies
            self.diagnostics["can_use_threads"] = False  # It reads ahead by itself.
            can_cache = applies or path.gives_samples  # The collate_fn may make calls.
            self._report_options(can_cache, applies, "the fast path opens no files")
        if context.threads is not None and self._config.threads == 1:
            self.note("threads", "files are slow to read, so each batch's are read at once")
        return batch

    def _report_options(self, can_cache: bool, can_use_threads: bool, why_not: str) -> None:
        if self._config.cache is not None and not can_cache:
            self.note("cache", f"it does not apply, since {why_not}")
        if self._config.threads > 1 and not can_use_threads:
            self.note("threads", f"it does not apply, since {why_not}")

    def _choose_reader(self) -> Callable[[Any], Any]:
        config = self._config
        samples = self._samples
        version = self._cache_version
        can_use_threads = config.batched and not samples.reads_in_bulk
        self.diagnostics["can_use_threads"] = can_use_threads
        why = "__getitems__ loads a batch in one call" if config.batched else "batch_size is None"
        self._report_options(True, can_use_threads, why)
        read = samples.read
        # The samples of a batch that leaves a fast path would take the cache from that path.
        has_path = self._path is not None and self._path.context is not None
        if config.cache and version is not None and not has_path:
            self._cached = CachedReader(samples, config.cache, version, self._worker is None)
            read = self._cached.read
        if self._self_changes is not None:
            read = functools.partial(self._self_changes.call, read)
        return functools.partial(_as_in_a_worker, read) if self._is_as_in_a_worker else read

    def _read_watching_draws(self, read: Callable[[Any], Any], indices: Any) -> Any:
        """Read the samples, and see whether that draws random numbers.

        The report's advice needs to know once. With a seed and threads a draw needs a warning, so
        the look is then repeated, ever more rarely.
        """
        config = self._config
        may_race = bool(self._seed and self._samples.threads and not self._samples.reads_in_bulk)
        held = generators.reachable(config.dataset, "", in_code=True).values()
        every = [
            *generators.GLOBALS.values(),
            *(each for each in held if generators.is_on_cpu(each)),
        ]
        before = generators.marks(every)
        samples = read(indices)
        has_drawn = before != generators.marks(every)
        self.diagnostics["can_cache"] = not (
            has_drawn
            or list(epochs.dataset_targets(config.dataset))
            or introspection.names_any(config.dataset, _MAKE_GENERATORS)
        )
        if may_race and has_drawn and config.batched:
            self.warn(
                f"With threads={config.threads}, samples draw from one generator in whatever order "
                "they run, so the seed does not reproduce these batches. Use threads=1 for that."
            )
        elif may_race:
            self._looks_at *= 2
        return samples

    def _general(self, task: BatchTask) -> FetchResult:
        rows = len(task.indices) - task.padded if self._config.batched else 1
        path = self._path
        is_fast = path and path.gives_samples and not path.is_off
        if path and is_fast and (samples := self._try_path(path, task)) is not None:
            return self._with_faster_calls(task, self._collate, samples, rows, task.padded)
        return self._with_faster_calls(task, self._read_and_collate, task, rows)

    def _read_and_collate(self, task: BatchTask, rows: int) -> FetchResult:
        if self._read is None:
            self._read = self._choose_reader()
        read = self._read
        self._batches += 1
        if self._batches == self._looks_at:
            samples = self._read_watching_draws(read, task.indices)
        else:
            samples = read(task.indices)
        if self._self_changes is not None and self._self_changes.note:
            self.note("seed", self._self_changes.note)
            self._self_changes.note = None
        if self._cached is not None:
            self._report_samples(self._cached)
        if self._samples.slow:
            if not (self._survey and self._survey.is_profiling):  # The profiler slows them down.
                self.diagnostics["slow_samples"] = self._samples.slow
            self._samples.slow = []
        return self._collate(samples, rows, task.padded)

    def _report_samples(self, cached: CachedReader) -> None:
        cache = self._config.cache
        assert cache is not None
        if cache.refusal:
            self.note(SAMPLES_NOTE, f"they are not cached, since {cache.refusal}")
            self._cached = None
        elif cached.note:
            self.note(SAMPLES_NOTE, cached.note)

    def _skipping(self, make: Callable[[BatchTask], FetchResult], task: BatchTask) -> FetchResult:
        """Load the batch as usual. Only if that fails, find out which samples are to blame."""
        batched = self._config.batched
        size = len(task.indices) if batched else 1
        good = list(task.indices)[: size - task.padded] if batched else [task.indices]
        skipped: list[skipping.Skipped] = []
        attempt: BatchTask | None = task
        retried = False
        while attempt is not None:
            try:
                result = make(attempt)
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


def _as_in_a_worker(function: Callable[[Any], T], argument: object) -> T:
    return native_pools.call_capped(functools.partial(call_on_one_thread, function), argument)
