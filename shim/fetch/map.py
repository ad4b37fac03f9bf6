"""Making one batch from one job. The same code runs inline and in a worker."""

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
from shim.fetch.result import Kind, Outcome
from shim.fetch.timing import SampleMeter
from shim.memory.allocate import Allocate, Stacker, no_memory
from shim.options import LastBatch
from shim.patches import torch_data
from shim.patches.torch_threads import call_on_one_thread
from shim.sampling import epochs
from shim.sampling.plan import Job
from shim.sampling.seeds import EpochSeed, RandomState

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How rows become a batch."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_stream: bool
    batched: bool
    mask_key: str | None  # None: no mask.
    last_batch: LastBatch
    max_skipped: int | None  # None: a sample that raises is an error.
    in_step: bool  # Other ranks count on this one to yield every batch.
    batch_size: int
    # With a size, a worker reads that many rows at a time, and returns them uncollated unless
    # they make a full batch.
    loose_rows: int | None = None
    read_by_all: bool = False  # Every rank may be reading these same rows, to keep a part.
    # Workers stack as torch does without any, if batches must not depend on where they are made.
    like_inline: bool = False
    why_general: str | None = None  # Why the columnar path is not to be tried.
    readers_last: bool = False  # The same copies of the dataset serve the next epoch.
    is_page_locked: bool = False  # The pool is. See Note [Nothing stays in a locked block].


def _loads_in_bulk(dataset: Any) -> bool:
    # A Subset of a plain dataset only loops, and our own loop knows which sample it is at.
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def describe_job(recipe: Recipe, job: Job) -> str:
    if recipe.is_stream:
        return f"batch {max(job.position, 0)} of its stream"
    return phases.samples_name(job.indices) if recipe.batched else phases.sample_name(job.indices)


class Producer:
    """Reads rows from a map-style dataset and collates them, for one epoch."""

    def __init__(
        self, recipe: Recipe, seed: EpochSeed | None, worker: int | None = None, step: Any = None
    ) -> None:
        """`step` is the worker's cell on the `Board`."""
        self._step = [phases.IDLE] if step is None else step
        self._recipe, self._seed, self._worker = recipe, seed, worker
        self._stacker = Stacker(like_inline=worker is None or recipe.like_inline)
        self._columnar: Columnar | None = None
        self._unreported = recipe.why_general
        if recipe.why_general is None:
            columnar = Columnar(recipe.dataset, recipe.collate_fn, recipe.batch_size)
            self._columnar = None if columnar.why_not else columnar
            self._unreported = columnar.why_not or ""
        self.notices: list[str] = []  # Warnings that go with the next outcome.
        self._meter = SampleMeter()
        self._marks: list[float] | None = None
        self._loaded_at = 0.0
        self._like_a_worker = seed is not None and worker is None and not recipe.is_stream
        self._collate_fn = recipe.collate_fn
        # Default collation puts the rows of a registered type into objects of that type.
        stacks_here = worker is None and recipe.collate_fn is default_collate
        self._may_hide_tensors = recipe.is_page_locked and stacks_here
        if recipe.collate_fn is default_collate:
            self._collate_fn = torch_data.default_collate_with(self._stacker)
        elif self._like_a_worker:
            self._collate_fn = functools.partial(call_on_one_thread, recipe.collate_fn)
        self._reach: seeding.Reach | None = None  # Made for the first batch that needs a seed.
        self._listeners: list[Any] = []
        if seed is not None:
            self._listeners = list(epochs.dataset_listeners(recipe.dataset)) * (worker is None)
            # See Note [Generators of a stream].
            roots = {} if recipe.is_stream else {"dataset": recipe.dataset}
            self._roots = roots | {"collate_fn": recipe.collate_fn}

    def make(self, job: Job, allocate: Allocate = no_memory) -> Outcome:
        """Do `job`. Default collation takes its memory from `allocate`."""
        self._stacker.allocate = allocate
        self._step[0] = phases.READING
        if self._listeners and self._seed is not None:
            epochs.insist(self._listeners, self._seed.epoch)
        started = perf_counter()
        self._marks = [] if started > self._meter.due else None
        try:
            outcome = self._make(job)
        except Exception as error:
            interrupts.pass_on()
            indices = job.indices if self._step[0] >= 0 else None
            annotate(
                error,
                f"Raised while {phases.activity(self._step[0], indices, self.describe(job))}.",
            )
            raise
        ended = perf_counter()
        loaded_at = self._loaded_at if self._loaded_at > started else ended
        outcome.load_seconds, outcome.collate_seconds = loaded_at - started, ended - loaded_at
        if self._marks and not outcome.skipped:
            indices = job.indices if self._recipe.batched else [job.indices]
            if slow := self._meter.slow_ones(indices, self._marks):
                outcome.told().slow_samples = slow
        if self._unreported is not None and outcome.kind is Kind.BATCH:
            outcome.told().why_general, self._unreported = self._unreported, None
        if self.notices:
            outcome.told().notices, self.notices = tuple(self.notices), []
        return outcome

    @property
    def error_counts(self) -> bool:
        """After `make` has raised. A stream's rows until then go into its next batch."""
        return not (self._recipe.is_stream and self._step[0] == phases.READING)

    def release(self) -> None:
        """Let go of the memory that the last batch came from."""
        self._stacker.allocate = no_memory

    def describe(self, job: Job) -> str:
        return describe_job(self._recipe, job)

    def _make(self, job: Job) -> Outcome:
        if self._columnar is not None:  # A gather draws nothing, so it needs no seed.
            batch = self._columnar.batch(job.indices, self._stacker.allocate)
            if batch is not None:
                return self._masked(batch, len(job.indices) - job.padded, job.padded)
            self._unreported, self._columnar = self._columnar.why_not, None
        build = self._from_indices if self._recipe.max_skipped is None else self._skipping
        return self._run(("batch", job.position), build, job)

    def _run(self, purpose: tuple[int | str, ...], function: Callable[..., T], *args: Any) -> T:
        if self._seed is None:
            return function(*args)
        seed = self._seed.own(*purpose)
        within = self._reach = self._reach or seeding.Reach(self._roots)
        if not within.watches_next_batch():
            return self._seeded(within, seed, function, *args)
        result = self._seeded(within, seed, function, *args)
        new, moved = within.after_the_batch()
        self.notices += map(seeding.unreached_notice, moved[:1])
        # A stream's rows cannot be read again, and collate_fn may have edited them.
        if new and within.is_at_first_batch and not self._recipe.is_stream:
            try:
                return self._seeded(within, seed, function, *args)
            except Exception:
                interrupts.pass_on()
        self.notices += map(seeding.late_notice, new[:1])
        return result

    def _seeded(
        self, within: seeding.Reach, seed: int, function: Callable[..., T], *args: Any
    ) -> T:
        random = RandomState(within.held)
        # A stream's generators run on from batch to batch, so collation must not disturb them.
        if self._worker is None or self._recipe.is_stream:
            return random.call(seed, function, *args)
        random.seed(seed)
        return function(*args)

    def _load(self, indices: Any) -> Any:
        dataset, step, marks = self._recipe.dataset, self._step, self._marks
        step[0] = phases.READING
        if not self._recipe.batched:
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

    def _from_indices(self, job: Job) -> Outcome:
        rows = len(job.indices) - job.padded if self._recipe.batched else 1
        if self._like_a_worker:
            return self._batch(call_on_one_thread(self._load, job.indices), rows, job.padded)
        return self._batch(self._load(job.indices), rows, job.padded)

    def _skipping(self, job: Job) -> Outcome:
        """Load the batch as usual. Only if that fails, find out which samples are to blame."""
        batched = self._recipe.batched
        size = len(job.indices) if batched else 1
        good = list(job.indices)[: size - job.padded] if batched else [job.indices]
        skipped: list[skipping.Skipped] = []
        attempt: Job | None = job
        retried = False
        while attempt is not None:
            try:
                outcome = self._from_indices(attempt)
                break
            except Exception:
                interrupts.pass_on()
                found = skipping.culprits(good, self._load_one, self._collate_fn)
                if not found and retried:
                    self._step[0] = phases.COLLATING
                    raise
            retried = not found
            skipped += found.values()
            good = [index for place, index in enumerate(good) if place not in found]
            attempt = self._refilled(job, good, size)
        else:
            outcome = Outcome(Kind.EMPTY)
        outcome.skipped = skipped
        return outcome

    def _load_one(self, index: Any) -> Any:
        return self._load([index] if self._recipe.batched else index)

    def _refilled(self, job: Job, good: list[Any], size: int) -> Job | None:
        """The job for what is left of a batch, if there is to be one."""
        recipe = self._recipe
        if not recipe.batched:
            return job if good else None
        if recipe.last_batch is LastBatch.KEEP:
            return Job(job.position, good) if good else None
        repeated = good
        if not good and recipe.in_step:
            others = ([index] for index in range(min(len(recipe.dataset), 100)))
            loadable = (
                o for o in others if not skipping.culprits(o, self._load_one, self._collate_fn)
            )
            repeated = next(loadable, [])
        missing = size - len(good)
        return Job(job.position, good + filler(repeated, missing), missing) if repeated else None

    def _batch(self, samples: Any, rows: int, padded: int) -> Outcome:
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
    ) -> Outcome:
        if self._recipe.mask_key is not None:
            mask = mask_for(rows, padded, given, samples)
            batch = with_mask(batch, self._recipe.mask_key, mask)
        return Outcome(Kind.BATCH, batch, rows, padded)
