"""Making one batch from one job. The same code runs inline and in a worker."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils.data import default_collate

from shim.batches.padding import with_mask
from shim.engine.outcome import Kind, Outcome
from shim.engine.stacking import Allocate, Stacker, no_memory
from shim.options import LastBatch
from shim.patches import torch_data
from shim.sampling import generators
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
    # The rest is for streams. A map-style dataset's jobs already say it.
    batch_size: int
    last_batch: LastBatch
    # With a size, a worker reads that many rows at a time, and returns them uncollated unless
    # they make a full batch.
    loose_rows: int | None = None
    partitioned: bool = False  # We may deal its rows out between ranks.
    dealt_by_dataset: bool = False  # A wrapper around it does.


class Producer:
    """Reads rows from a map-style dataset and collates them, for one epoch."""

    def __init__(self, recipe: Recipe, seed: EpochSeed | None, worker: int | None = None) -> None:
        self._recipe, self._seed, self._worker = recipe, seed, worker
        # A seed promises the same batch from any number of workers, none included.
        self._stacker = Stacker(like_inline=worker is None or seed is not None)
        self._collate_fn = recipe.collate_fn
        if recipe.collate_fn is default_collate:
            self._collate_fn = torch_data.default_collate_with(self._stacker)
        self._random: RandomState | None = None
        if seed is not None:
            # See Note [Generators of a stream].
            held = {} if recipe.is_stream else generators.held_by(recipe.dataset, "dataset")
            self._random = RandomState(held | generators.held_by(recipe.collate_fn, "collate_fn"))

    def make(self, job: Job, allocate: Allocate = no_memory) -> Outcome:
        """Do `job`. Default collation takes its memory from `allocate`."""
        self._stacker.allocate = allocate
        return self._make(job)

    def _make(self, job: Job) -> Outcome:
        return self._run(("batch", job.position), self._from_indices, job)

    def _run(
        self,
        purpose: tuple[int | str, ...],
        function: Callable[..., T],
        *args: Any,
        common: bool = False,
    ) -> T:
        """Call `function` under its seed, which is the same on all ranks if `common`."""
        if self._seed is None or self._random is None:
            return function(*args)
        seed = self._seed.shared(*purpose) if common else self._seed.own(*purpose)
        if self._worker is None:
            return self._random.call(seed, function, *args)
        self._random.seed(seed)
        return function(*args)

    def _from_indices(self, job: Job) -> Outcome:
        dataset = self._recipe.dataset
        if not self._recipe.batched:
            return self._batch(dataset[job.indices], 1, 0)
        if getattr(dataset, "__getitems__", None):
            samples = dataset.__getitems__(job.indices)
        else:
            samples = [dataset[index] for index in job.indices]
        return self._batch(samples, len(job.indices) - job.padded, job.padded)

    def _batch(self, samples: Any, rows: int, padded: int) -> Outcome:
        batch = self._collate_fn(samples)
        if self._recipe.mask_key is not None:
            batch = with_mask(batch, self._recipe.mask_key, rows, padded)
        return Outcome(Kind.BATCH, batch, rows, padded)
