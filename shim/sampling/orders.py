"""The orders of the common samplers, drawn as arrays instead of a Python int for each row."""

import contextvars
import functools
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch.utils import data

from shim import interrupts
from shim.patches import torch_data
from shim.sampling import samplers
from shim.sampling.seeds import call_with_torch_seed
from shim.sampling.traits import traits_of

Run = npt.NDArray[Any] | range
# An order takes a sampler, and yields one epoch's indices in runs. It makes each random draw at the
# moment that the sampler would.
Order = Callable[[Any], Iterator[Run]]
T = TypeVar("T")

# This stands in for torch's global generator, which another thread may be using.
_source: contextvars.ContextVar[torch.Generator | None] = contextvars.ContextVar(
    "shim.order", default=None
)


def call_with_seed(seed: int, function: Callable[..., T], *args: object) -> T:
    """Do as `call_with_torch_seed`, for code that draws only through the orders of this module."""
    # The variable is set in a copy of the context. Otherwise an interrupt could come before it is
    # reset, and leave it set for every loader.
    context = contextvars.copy_context()
    context.run(_source.set, torch.Generator().manual_seed(seed))
    return context.run(function, *args)


def _permutation(count: int, generator: torch.Generator) -> npt.NDArray[Any]:
    # The order is the same in either width, and the narrow one takes half the time.
    dtype = torch.int32 if count < 1 << 31 else torch.int64
    return torch.randperm(count, generator=generator, dtype=dtype, device="cpu").numpy()


def _sequential(sampler: Any) -> Iterator[Run]:
    """Return the order of a `SequentialSampler`."""
    return iter([range(len(sampler.data_source))])


def _shuffled(sampler: Any) -> Iterator[Run]:
    """Yield the order of a `RandomSampler` without replacement."""
    count = len(sampler.data_source)
    generator = sampler.generator
    has_callers_generator = generator is not None
    if not has_callers_generator:
        generator = torch.Generator()
        generator.manual_seed(torch_data.draw_base_seed(_source.get()))
    for _ in range(sampler.num_samples // count):
        yield _permutation(count, generator)
    rest = sampler.num_samples % count  # The dataset may have grown or shrunk by now.
    # torch shuffles once more even for no rows, which moves the caller's generator.
    if rest or has_callers_generator:
        yield _permutation(count, generator)[:rest]


def _shuffled_at_once(sampler: Any) -> Iterator[Run]:
    """Return the order of a sampler that makes its first shuffle as soon as it is started."""
    count = len(sampler.data_source)
    wanted = sampler.num_samples
    runs = (_permutation(count, sampler.generator)[: wanted - at] for at in range(0, wanted, count))
    return itertools.chain([next(runs)], runs)


def _reseeded(sampler: Any) -> Iterator[Run]:
    """Yield the order of a `RandomSampler` that seeds itself with `initial_seed + epoch`."""
    sampler.generator = sampler.generator or torch.Generator()
    sampler.generator.manual_seed(sampler.initial_seed + sampler.epoch)
    yield from _shuffled(sampler)
    sampler.set_epoch(sampler.epoch + 1)


def _distributed(sampler: Any) -> Iterator[Run]:
    """Return this rank's order from a `DistributedSampler`."""
    count = len(sampler.dataset)
    ranks = sampler.num_replicas
    rows_per_rank, left_over = divmod(count, ranks)
    if left_over and not sampler.drop_last:
        rows_per_rank += 1
    if sampler.num_samples != rows_per_rank or sampler.total_size != rows_per_rank * ranks:
        # The dataset's length has changed. The sampler's own code says what happens then.
        return iter([np.array(list(sampler), np.int64)])
    places = np.arange(sampler.rank, sampler.total_size, ranks) % max(count, 1)
    if sampler.shuffle:
        generator = torch.Generator()
        generator.manual_seed(sampler.seed + sampler.epoch)
        places = _permutation(count, generator)[places]
    return iter([places])


def _order_of(sampler: Any) -> Order | None:
    """Return the function that gives this sampler's order, or None if only its own code can."""
    cls: Any = type(sampler)
    order: Order
    traits = traits_of(sampler)
    if cls is data.SequentialSampler:
        order = _sequential
    elif cls is data.DistributedSampler:
        order = _distributed
    elif cls is data.RandomSampler or traits.reseeds_itself or traits.starts_at_once:
        if sampler.replacement:
            return None
        if sampler.generator and sampler.generator.device.type != "cpu":
            return None
        if traits.starts_at_once:
            order = _shuffled_at_once
        elif cls is data.RandomSampler:
            order = _shuffled
        else:
            order = _reseeded
    else:
        return None
    if samplers.is_unpatched(sampler) and _matches_class(order, cls):
        return order
    return None


@functools.lru_cache(16)
def _matches_class(order: Order, cls: Callable[..., Iterable[int]]) -> bool:
    """Whether this release of the class's `__iter__` gives our order, on a small example."""
    arguments = (range(37), 3, 2) if order is _distributed else (range(37),)

    def ours() -> list[int]:
        return [int(index) for run in order(cls(*arguments)) for index in run]

    try:
        theirs = call_with_torch_seed(1, lambda: list(cls(*arguments)))
        return bool(theirs == call_with_torch_seed(1, call_with_seed, 1, ours))
    except Exception:
        interrupts.pass_on()
        return False


def is_known(batch_sampler: Any) -> bool:
    """Whether this module can give the order of a batch sampler.

    If so, the sampler draws from no global generator but torch's, and only for its first batch.
    """
    return samplers.is_regular(batch_sampler) and _order_of(batch_sampler.sampler) is not None


def _packed(run: Run) -> "array[int]":
    if isinstance(run, range):
        run = np.arange(run.start, run.stop)
    return array("q", run.astype(np.int64).tobytes())


class EpochIndices:
    """All of one epoch's indices. Only the slices that are asked for are widened to 64 bits."""

    def __init__(self, runs: list[Run]) -> None:
        if len(runs) == 1:
            self._run = runs[0]
        else:
            # The empty array is for an epoch with no runs, which `concatenate` would refuse.
            self._run = np.concatenate([np.empty(0, np.int32), *runs])

    def __len__(self) -> int:
        return len(self._run)

    def __getitem__(self, part: slice) -> "array[int]":
        return _packed(self._run[part])


def whole(sampler: Iterable[Any]) -> EpochIndices | None:
    """Return all of one epoch's indices, or None if only the sampler's own code can give them."""
    order = _order_of(sampler)
    if order is None:
        return None
    return EpochIndices([run for run in order(sampler) if len(run)])


def chunks(sampler: Iterable[Any], size: Callable[[], int]) -> Iterator[Any]:
    """Start `sampler`, and return its indices in chunks of `size()`. The last may be shorter.

    A chunk of a known order is an array whose items are plain ints.
    """
    order = _order_of(sampler)
    if order is None:
        return samplers.chunks(sampler, size)
    return _in_batches(order(sampler), size)


def _in_batches(runs: Iterator[Run], size: Callable[[], int]) -> Iterator["array[int]"]:
    packed = array("q")
    for run in runs:
        # Packing many batches at a time spreads its fixed cost.
        step = max(size(), 8192)
        for start in range(0, len(run), step):
            packed += _packed(run[start : start + step])
            first = 0
            end = size()
            while end <= len(packed):
                yield packed[first:end]
                first = end
                end = first + size()
            del packed[:first]
    if packed:
        yield packed
