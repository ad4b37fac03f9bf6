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
# It yields an epoch's indices in runs, and makes each draw at the moment that the sampler would.
Order = Callable[[Any], Iterator[Run]]
T = TypeVar("T")

# Stands in for torch's global generator, which another thread may be using.
_source: contextvars.ContextVar[torch.Generator | None] = contextvars.ContextVar(
    "shim.order", default=None
)


def call_with_seed(seed: int, function: Callable[..., T], *args: Any) -> T:
    """`call_with_torch_seed`, for code that draws only through the orders of this module."""
    # In a copy, since an interrupt could come before a reset, and leave it set for every loader.
    context = contextvars.copy_context()
    context.run(_source.set, torch.Generator().manual_seed(seed))
    return context.run(function, *args)


def _permutation(count: int, generator: torch.Generator) -> npt.NDArray[Any]:
    # The order is the same in either width, and the narrow one takes half the time.
    dtype = torch.int32 if count < 1 << 31 else torch.int64
    return torch.randperm(count, generator=generator, dtype=dtype, device="cpu").numpy()


def _sequential(sampler: Any) -> Iterator[Run]:
    return iter([range(len(sampler.data_source))])


def _shuffled(sampler: Any) -> Iterator[Run]:
    count, generator = len(sampler.data_source), sampler.generator
    is_callers = generator is not None
    if not is_callers:
        generator = torch.Generator()
        generator.manual_seed(torch_data.draw_base_seed(_source.get()))
    for _ in range(sampler.num_samples // count):
        yield _permutation(count, generator)
    rest = sampler.num_samples % count  # The dataset may have grown or shrunk by now.
    if rest or is_callers:  # torch shuffles once more even for no rows, which moves the generator.
        yield _permutation(count, generator)[:rest]


def _shuffled_at_once(sampler: Any) -> Iterator[Run]:
    count, wanted = len(sampler.data_source), sampler.num_samples
    runs = (_permutation(count, sampler.generator)[: wanted - at] for at in range(0, wanted, count))
    return itertools.chain([next(runs)], runs)


def _reseeded(sampler: Any) -> Iterator[Run]:
    sampler.generator = sampler.generator or torch.Generator()
    sampler.generator.manual_seed(sampler.initial_seed + sampler.epoch)
    yield from _shuffled(sampler)
    sampler.set_epoch(sampler.epoch + 1)


def _distributed(sampler: Any) -> Iterator[Run]:
    count, ranks = len(sampler.dataset), sampler.num_replicas
    each = count // ranks if sampler.drop_last else -(-count // ranks)
    if not sampler.total_size == each * ranks == sampler.num_samples * ranks:
        # The dataset's length has changed. The sampler's own code says what happens then.
        return iter([np.array(list(sampler), np.int64)])
    places = np.arange(sampler.rank, sampler.total_size, ranks) % max(count, 1)
    if sampler.shuffle:
        generator = torch.Generator()
        generator.manual_seed(sampler.seed + sampler.epoch)
        places = _permutation(count, generator)[places]
    return iter([places])


def _order_of(sampler: Any) -> Order | None:
    cls: Any = type(sampler)
    order: Order
    traits = traits_of(sampler)
    if cls is data.SequentialSampler:
        order = _sequential
    elif cls is data.DistributedSampler:
        order = _distributed
    elif cls is data.RandomSampler or traits.reseeds_itself or traits.starts_at_once:
        if sampler.replacement or (sampler.generator and sampler.generator.device.type != "cpu"):
            return None
        order = _shuffled if cls is data.RandomSampler else _reseeded
        order = _shuffled_at_once if traits.starts_at_once else order
    else:
        return None
    return order if samplers.is_unpatched(sampler) and _agrees(order, cls) else None


@functools.lru_cache(16)
def _agrees(order: Order, cls: Any) -> bool:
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
    """If so, it draws from no global generator but torch's, and only for its first batch."""
    return samplers.is_regular(batch_sampler) and _order_of(batch_sampler.sampler) is not None


def _packed(run: Run) -> "array[int]":
    if isinstance(run, range):
        run = np.arange(run.start, run.stop)
    return array("q", run.astype(np.int64).tobytes())


class EpochIndices:
    """All of one epoch's indices. Only the slices that are asked for are widened to 64 bits."""

    def __init__(self, runs: list[Run]) -> None:
        self._run = runs[0] if len(runs) == 1 else np.concatenate([np.empty(0, np.int32), *runs])

    def __len__(self) -> int:
        return len(self._run)

    def __getitem__(self, part: slice) -> "array[int]":
        return _packed(self._run[part])


def whole(sampler: Iterable[Any]) -> EpochIndices | None:
    """Return None if only the sampler's own code can give the indices."""
    order = _order_of(sampler)
    return None if order is None else EpochIndices([run for run in order(sampler) if len(run)])


def chunks(sampler: Iterable[Any], size: Callable[[], int]) -> Iterator[Any]:
    """Start it, for runs of `size()` indices and then a shorter one. Those yield plain ints."""
    order = _order_of(sampler)
    return samplers.chunks(sampler, size) if order is None else _in_batches(order(sampler), size)


def _in_batches(runs: Iterator[Run], size: Callable[[], int]) -> Iterator[Any]:
    packed = array("q")
    for run in runs:
        # Packing many batches at a time spreads its fixed cost.
        step = max(size(), 8192)
        for start in range(0, len(run), step):
            packed += _packed(run[start : start + step])
            first = 0
            while (end := first + size()) <= len(packed):
                yield packed[first:end]
                first = end
            del packed[:first]
    if packed:
        yield packed
