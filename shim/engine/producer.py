"""Making one batch from one job. The same code runs inline and in a worker."""

import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from torch.utils.data import default_collate

from shim.batches.padding import filler, with_mask
from shim.batches.walk import map_leaves
from shim.engine.stacking import Allocate, Stacker, no_memory
from shim.options import LastBatch
from shim.patches import torch_data
from shim.sampling import generators
from shim.sampling.plan import Job
from shim.sampling.seeds import EpochSeed, RandomState, mix

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How rows become a batch."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_stream: bool
    batched: bool
    # The rest but mask_key is for streams. A map-style dataset's jobs already say it.
    batch_size: int
    last_batch: LastBatch
    mask_key: str | None  # None: no mask.
    # With a size, a worker reads that many rows at a time, and returns them uncollated unless
    # they make a full batch.
    loose_rows: int | None = None


class Kind(enum.IntEnum):
    BATCH = enum.auto()
    ROWS = enum.auto()  # The value is a list of samples, still to be collated.
    ERROR = enum.auto()  # The value is an exception.
    END = enum.auto()


@dataclasses.dataclass(slots=True)
class Outcome:
    """What came of one job."""

    kind: Kind
    value: Any = None
    rows: int = 0
    padded: int = 0
    dropped: int = 0


class Source(Protocol):
    """One epoch's outcomes, in the order of delivery. After END there is only END."""

    def take(self) -> Outcome:
        """Wait for the next outcome."""

    def take_if_ready(self) -> Outcome | None:
        """Return the next outcome if that takes no waiting and runs none of the user's code."""

    def delivered(self) -> None:
        """Note that the caller has been given an outcome."""

    def close(self) -> None:
        """Give up the rest of the epoch."""


class Producer:
    """Reads rows from the dataset and collates them, for one epoch."""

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
        self._stream: Iterator[Any] = iter(())

    def open_stream(self) -> None:
        """Start iterating over the dataset.

        Note [Generators of a stream]
        Workers often split a stream by shuffling alike, with a generator that the dataset holds,
        and then taking every n-th item. Seeding that generator for each worker would lose some
        rows and repeat others. So it gets one new seed for each epoch, the same everywhere.
        """
        dataset = self._recipe.dataset
        if self._seed is not None:
            for path, generator in generators.held_by(dataset, "dataset").items():
                generators.reseed(generator, mix(self._seed.shared("stream"), path))
        self._stream = self._run(("open", self._worker or 0), iter, dataset)

    def make(self, job: Job, allocate: Allocate = no_memory) -> Outcome:
        """Do `job`. Default collation takes its memory from `allocate`."""
        self._stacker.allocate = allocate
        if self._recipe.is_stream:
            return self._run(("stream", self._worker or 0, job.position), self._from_stream)
        return self._run(("batch", job.position), self._from_indices, job)

    def join(self, samples: list[Any], position: int) -> Outcome:
        """Make a batch of samples that workers have read."""
        return self._run(("joined", position), self._from_samples, samples)

    def _run(self, purpose: tuple[int | str, ...], function: Callable[..., T], *args: Any) -> T:
        if self._seed is None or self._random is None:
            return function(*args)
        if self._worker is None:
            return self._random.call(self._seed.own(*purpose), function, *args)
        self._random.seed(self._seed.own(*purpose))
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

    def _from_stream(self) -> Outcome:
        recipe = self._recipe
        wanted = recipe.loose_rows or recipe.batch_size
        samples = list(itertools.islice(self._stream, wanted))
        if len(samples) < wanted:
            self._stream = iter(())  # Some iterators start again when asked after their end.
        if not samples:
            return Outcome(Kind.END)
        if not recipe.batched:
            return self._batch(samples[0], 1, 0)
        if recipe.loose_rows and len(samples) != recipe.batch_size:
            return Outcome(Kind.ROWS, samples)
        return self._from_samples(samples)

    def _from_samples(self, samples: list[Any]) -> Outcome:
        rows = len(samples)
        missing = self._recipe.batch_size - rows
        if missing and self._recipe.last_batch is LastBatch.DROP:
            return Outcome(Kind.END, dropped=rows)
        if missing and self._recipe.last_batch is LastBatch.PAD:
            # Many collators edit their samples, so each repeat gets containers of its own.
            repeats = [map_leaves(lambda leaf: leaf, row) for row in filler(samples, missing)]
            return self._batch(samples + repeats, rows, missing)
        return self._batch(samples, rows, 0)

    def _batch(self, samples: Any, rows: int, padded: int) -> Outcome:
        batch = self._collate_fn(samples)
        if self._recipe.mask_key is not None:
            batch = with_mask(batch, self._recipe.mask_key, rows, padded)
        return Outcome(Kind.BATCH, batch, rows, padded)
