"""Making one batch from one task. The same code runs inline and in a worker."""

import dataclasses
import functools
from array import array
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from torch.utils.data import Subset, default_collate

from shim import interrupts
from shim.batches.moving import plain_leaves
from shim.batches.padding import filler, mask_for, with_mask
from shim.batches.walk import check_depth
from shim.errors import BatchError, annotate
from shim.fastpaths.compiler import Columnar
from shim.fetch import phases, seeding, skipping
from shim.fetch.result import FetchResult, ResultKind
from shim.fetch.timing import SampleMeter
from shim.memory.allocate import Allocate, Stacker, no_memory
from shim.options import LastBatch
from shim.patches import torch_data
from shim.patches.torch_threads import call_on_one_thread
from shim.sampling import epochs
from shim.sampling.plan import BatchTask
from shim.sampling.seeds import EpochSeed, RandomState

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class FetchConfig:
    """How rows become a batch."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_stream: bool
    batched: bool
    mask_key: str | None  # None: no mask.
    last_batch: LastBatch
    max_skipped: int | None  # None: a sample that raises is an error.
    ranks_in_lockstep: bool  # Other ranks count on this one to yield every batch.
    batch_size: int
    # With a size, a worker reads that many rows at a time, and returns them uncollated unless
    # they make a full batch.
    worker_chunk_size: int | None = None
    read_by_all: bool = False  # Every rank may be reading these same rows, to keep a part.
    # Workers stack as torch does without any, if batches must not depend on where they are made.
    promote_dtypes: bool = False
    fallback_reason: str | None = None  # Why the columnar path is not to be tried.
    readers_last: bool = False  # The same copies of the dataset serve the next epoch.
    is_page_locked: bool = False  # The pool is. See Note [Nothing stays in a locked block].


def _loads_in_bulk(dataset: Any) -> bool:
    # A Subset of a plain dataset only loops, and our own loop knows which sample it is at.
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def describe_task(config: FetchConfig, task: BatchTask) -> str:
    if config.is_stream:
        return f"batch {max(task.position, 0)} of its stream"
    return phases.samples_name(task.indices) if config.batched else phases.sample_name(task.indices)


class MapFetcher:
    """Reads rows from a map-style dataset and collates them, for one epoch."""

    def __init__(
        self,
        config: FetchConfig,
        seed: EpochSeed | None,
        worker: int | None = None,
        step: Any = None,
    ) -> None:
        """`step` is the worker's cell on the `WorkerStatus`."""
        self._step = [phases.IDLE] if step is None else step
        self._config, self._seed, self._worker = config, seed, worker
        self._stacker = Stacker(promote_dtypes=worker is None or config.promote_dtypes)
        self._columnar: Columnar | None = None
        self._unreported = config.fallback_reason
        if config.fallback_reason is None:
            columnar = Columnar(config.dataset, config.collate_fn, config.batch_size)
            self._columnar = None if columnar.why_not else columnar
            self._unreported = columnar.why_not or ""
        self.notices: list[str] = []  # Warnings that go with the next result.
        self._meter = SampleMeter()
        self._marks: list[float] | None = None
        self._loaded_at = 0.0
        self._like_a_worker = seed is not None and worker is None and not config.is_stream
        self._collate_fn = config.collate_fn
        # Default collation puts the rows of a registered type into objects of that type.
        stacks_here = worker is None and config.collate_fn is default_collate
        self._may_hide_tensors = config.is_page_locked and stacks_here
        if config.collate_fn is default_collate:
            self._collate_fn = torch_data.default_collate_with(self._stacker)
        elif self._like_a_worker:
            self._collate_fn = functools.partial(call_on_one_thread, config.collate_fn)
        self._reach: seeding.HeldGenerators | None = (
            None  # Made for the first batch that needs a seed.
        )
        self._epoch_targets: list[Any] = []
        if seed is not None:
            self._epoch_targets = list(epochs.dataset_targets(config.dataset)) * (worker is None)
            # See Note [Generators of a stream].
            roots = {} if config.is_stream else {"dataset": config.dataset}
            self._roots = roots | {"collate_fn": config.collate_fn}

    def make(self, task: BatchTask, allocate: Allocate = no_memory) -> FetchResult:
        """Do `task`. Default collation takes its memory from `allocate`."""
        self._stacker.allocate = allocate
        self._step[0] = phases.READING
        if self._epoch_targets and self._seed is not None:
            epochs.restore_epoch(self._epoch_targets, self._seed.epoch)
        started = perf_counter()
        self._marks = [] if started > self._meter.due else None
        try:
            result = self._make(task)
        except Exception as error:
            interrupts.pass_on()
            indices = task.indices if self._step[0] >= 0 else None
            annotate(
                error,
                f"Raised while {phases.activity(self._step[0], indices, self.describe(task))}.",
            )
            raise
        ended = perf_counter()
        loaded_at = self._loaded_at if self._loaded_at > started else ended
        result.load_seconds, result.collate_seconds = loaded_at - started, ended - loaded_at
        if self._marks and not result.skipped:
            indices = task.indices if self._config.batched else [task.indices]
            if slow := self._meter.slow_ones(indices, self._marks):
                result.told().slow_samples = slow
        if self._unreported is not None and result.kind is ResultKind.BATCH:
            result.told().fallback_reason, self._unreported = self._unreported, None
        if self.notices:
            result.told().notices, self.notices = tuple(self.notices), []
        return result

    @property
    def error_counts(self) -> bool:
        """After `make` has raised. A stream's rows until then go into its next batch."""
        return not (self._config.is_stream and self._step[0] == phases.READING)

    def release(self) -> None:
        """Let go of the memory that the last batch came from."""
        self._stacker.allocate = no_memory

    def describe(self, task: BatchTask) -> str:
        return describe_task(self._config, task)

    def _make(self, task: BatchTask) -> FetchResult:
        if self._columnar is not None:  # A gather draws nothing, so it needs no seed.
            batch = self._columnar.batch(task.indices, self._stacker.allocate)
            if batch is not None:
                return self._masked(batch, len(task.indices) - task.padded, task.padded)
            self._unreported, self._columnar = self._columnar.why_not, None
        build = self._from_indices if self._config.max_skipped is None else self._skipping
        return self._run(("batch", task.position), build, task)

    def _run(self, purpose: tuple[int | str, ...], function: Callable[..., T], *args: Any) -> T:
        if self._seed is None:
            return function(*args)
        seed = self._seed.own(*purpose)
        within = self._reach = self._reach or seeding.HeldGenerators(self._roots)
        if not within.watches_next_batch():
            return self._seeded(within, seed, function, *args)
        result = self._seeded(within, seed, function, *args)
        new, moved = within.after_the_batch()
        self.notices += map(seeding.unreached_notice, moved[:1])
        # A stream's rows cannot be read again, and collate_fn may have edited them.
        if new and within.is_at_first_batch and not self._config.is_stream:
            try:
                return self._seeded(within, seed, function, *args)
            except Exception:
                interrupts.pass_on()
        self.notices += map(seeding.late_notice, new[:1])
        return result

    def _seeded(
        self, within: seeding.HeldGenerators, seed: int, function: Callable[..., T], *args: Any
    ) -> T:
        random = RandomState(within.held)
        # A stream's generators run on from batch to batch, so collation must not disturb them.
        if self._worker is None or self._config.is_stream:
            return random.call(seed, function, *args)
        random.seed(seed)
        return function(*args)

    def _load(self, indices: Any) -> Any:
        dataset, step, marks = self._config.dataset, self._step, self._marks
        step[0] = phases.READING
        if not self._config.batched:
            started, sample = perf_counter(), dataset[indices]
            if marks is not None:
                marks[:] = started, perf_counter()
            return sample
        if _loads_in_bulk(dataset):
            return dataset.__getitems__(indices.tolist() if type(indices) is array else indices)
        if marks is None:
            return [dataset[index] for step[0], index in enumerate(indices)]
        samples = []
        marks.clear()  # Of an attempt that failed.
        for step[0], index in enumerate(indices):
            marks.append(perf_counter())
            samples.append(dataset[index])
        marks.append(perf_counter())
        return samples

    def _from_indices(self, task: BatchTask) -> FetchResult:
        rows = len(task.indices) - task.padded if self._config.batched else 1
        if self._like_a_worker:
            return self._batch(call_on_one_thread(self._load, task.indices), rows, task.padded)
        return self._batch(self._load(task.indices), rows, task.padded)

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
                result = self._from_indices(attempt)
                break
            except Exception:
                interrupts.pass_on()
                found = skipping.find_bad_samples(good, self._load_one, self._collate_fn)
                if not found and retried:
                    self._step[0] = phases.COLLATING
                    raise
            retried = not found
            skipped += found.values()
            good = [index for place, index in enumerate(good) if place not in found]
            attempt = self._refilled(task, good, size)
        else:
            result = FetchResult(ResultKind.EMPTY)
        result.skipped = skipped
        return result

    def _load_one(self, index: Any) -> Any:
        return self._load([index] if self._config.batched else index)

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

    def _batch(self, samples: Any, rows: int, padded: int) -> FetchResult:
        self._step[0], self._loaded_at = phases.COLLATING, perf_counter()
        given = list(samples) if padded and isinstance(samples, list) else None
        if self._may_hide_tensors and plain_leaves(samples[0]) is None:
            self._stacker.allocate = no_memory
        try:
            batch = self._collate_fn(samples)
        except RecursionError:
            try:
                check_depth(samples)
            except BatchError as error:
                raise error from None  # Not with a thousand frames of recursion.
            raise
        check_depth(batch)
        return self._masked(batch, rows, padded, given, samples)

    def _masked(
        self, batch: Any, rows: int, padded: int, given: Any = None, samples: Any = None
    ) -> FetchResult:
        if self._config.mask_key is not None:
            mask = mask_for(rows, padded, given, samples)
            batch = with_mask(batch, self._config.mask_key, mask)
        return FetchResult(ResultKind.BATCH, batch, rows, padded)
