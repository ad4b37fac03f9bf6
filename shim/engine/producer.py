"""Making one batch from one job. The same code runs inline and in a worker."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils.data import Subset, default_collate

from shim.batches.padding import filler, mask_for, with_mask
from shim.batches.walk import check_depth
from shim.engine import board, skipping
from shim.engine.outcome import Kind, Outcome
from shim.engine.stacking import Allocate, Stacker, no_memory
from shim.errors import BatchError, annotate
from shim.options import LastBatch
from shim.patches import torch_data
from shim.sampling import epochs, generators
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
    # The rest is for streams. A map-style dataset's jobs already say it.
    batch_size: int
    # With a size, a worker reads that many rows at a time, and returns them uncollated unless
    # they make a full batch.
    loose_rows: int | None = None
    read_by_all: bool = False  # Every rank may be reading these same rows, to keep a part.


def _loads_in_bulk(dataset: Any) -> bool:
    # A Subset of a plain dataset only loops, and our own loop knows which sample it is at.
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def describe_job(recipe: Recipe, job: Job) -> str:
    if recipe.is_stream:
        return f"batch {max(job.position, 0)} of its stream"
    return board.samples_name(job.indices) if recipe.batched else board.sample_name(job.indices)


class Producer:
    """Reads rows from a map-style dataset and collates them, for one epoch."""

    def __init__(
        self, recipe: Recipe, seed: EpochSeed | None, worker: int | None = None, step: Any = None
    ) -> None:
        """`step` is the worker's cell on the `Board`."""
        self._step = [board.IDLE] if step is None else step
        self._recipe, self._seed, self._worker = recipe, seed, worker
        # A seed promises the same batch from any number of workers, none included.
        self._stacker = Stacker(like_inline=worker is None or seed is not None)
        self._collate_fn = recipe.collate_fn
        if recipe.collate_fn is default_collate:
            self._collate_fn = torch_data.default_collate_with(self._stacker)
        self._random: RandomState | None = None
        self._listeners: list[Any] = []
        if seed is not None:
            self._listeners = list(epochs.dataset_listeners(recipe.dataset)) * (worker is None)
            # See Note [Generators of a stream].
            held = {} if recipe.is_stream else generators.held_by(recipe.dataset, "dataset")
            self._random = RandomState(held | generators.held_by(recipe.collate_fn, "collate_fn"))

    def make(self, job: Job, allocate: Allocate = no_memory) -> Outcome:
        """Do `job`. Default collation takes its memory from `allocate`."""
        self._stacker.allocate = allocate
        self._step[0] = board.READING
        if self._listeners and self._seed is not None:
            epochs.insist(self._listeners, self._seed.epoch)
        try:
            return self._make(job)
        except Exception as error:
            indices = job.indices if self._step[0] >= 0 else None
            annotate(
                error, f"Raised while {board.activity(self._step[0], indices, self.describe(job))}."
            )
            raise

    def describe(self, job: Job) -> str:
        return describe_job(self._recipe, job)

    def _make(self, job: Job) -> Outcome:
        build = self._from_indices if self._recipe.max_skipped is None else self._skipping
        return self._run(("batch", job.position), build, job)

    def _run(self, purpose: tuple[int | str, ...], function: Callable[..., T], *args: Any) -> T:
        if self._seed is None or self._random is None:
            return function(*args)
        # A stream's generators run on from batch to batch, so collation must not disturb them.
        if self._worker is None or self._recipe.is_stream:
            return self._random.call(self._seed.own(*purpose), function, *args)
        self._random.seed(self._seed.own(*purpose))
        return function(*args)

    def _load(self, indices: Any) -> Any:
        dataset, step = self._recipe.dataset, self._step
        step[0] = board.READING
        if not self._recipe.batched:
            return dataset[indices]
        if _loads_in_bulk(dataset):
            return dataset.__getitems__(indices)
        return [dataset[index] for step[0], index in enumerate(indices)]

    def _from_indices(self, job: Job) -> Outcome:
        rows = len(job.indices) - job.padded if self._recipe.batched else 1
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
                found = skipping.culprits(good, self._load_one, self._collate_fn)
                if not found and retried:
                    self._step[0] = board.COLLATING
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
        self._step[0] = board.COLLATING
        given = list(samples) if padded and isinstance(samples, list) else None
        try:
            batch = self._collate_fn(samples)
        except RecursionError:
            try:
                check_depth(samples)
            except BatchError as error:
                raise error from None  # Not with a thousand frames of recursion.
            raise
        check_depth(batch)
        if self._recipe.mask_key is not None:
            mask = mask_for(rows, padded, given, samples)
            batch = with_mask(batch, self._recipe.mask_key, mask)
        return Outcome(Kind.BATCH, batch, rows, padded)
