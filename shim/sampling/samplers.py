"""What can be known of a sampler from outside, and the samplers that combine batches."""

import copy
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from torch.utils import data

from shim.patches import originals
from shim.pickling import stored_as
from shim.sampling.traits import traits_of

# Frameworks wrap a sampler in a few layers. The bound ends a chain that refers to itself.
_MAX_LAYERS = 16
_DRAW_FROM_TORCH_ALONE = (
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)


@stored_as("_CombinedBatchSampler")
class CombinedBatchSampler(data.BatchSampler):
    """A `BatchSampler` whose size is already combined, so that a rebuilt loader leaves it alone."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        super().__init__(sampler, batch_size, drop_last)
        # Lightning's wrapper for prediction copies only the attributes that are on the instance.
        self.holds_combined_batches = True


class ShortBatch(list[Any]):
    """Indices that are known to fall short of `full_size`."""

    full_size: int


@stored_as("_JoinedBatchSampler")
class JoinedBatchSampler:
    """Joins each run of `factor` batches from a caller's batch sampler into one."""

    def __init__(self, batch_sampler: Collection[Any], factor: int) -> None:
        self.batch_sampler = batch_sampler
        self.factor = factor
        self.holds_combined_batches = True
        size = declared_size(batch_sampler)
        self.batch_size = None if size is None else size * factor

    def __iter__(self) -> Iterator[list[Any]]:
        for group in chunks(map(list, self.batch_sampler), lambda: self.factor):
            rows = list(itertools.chain.from_iterable(group))
            if len(group) < self.factor:
                widest = max(map(len, group)) * self.factor
                rows = ShortBatch(rows)
                rows.full_size = self.batch_size or widest
            yield rows

    def __len__(self) -> int:
        return (len(self.batch_sampler) + self.factor - 1) // self.factor


def rest_of(iterator: Iterator[Any]) -> Iterator[Any]:
    """Wrap a caller's `iterator`, so that it is safe to pass to itertools or a loop.

    Those call `__iter__` on it again. An iterator that is its own iterable may rewind then, and an
    iterator that only has `__next__` would raise.
    """
    return map(next, itertools.repeat(iterator))


def chunks(items: Iterable[Any], size: Callable[[], int]) -> Iterator[list[Any]]:
    """Start iterating over `items` now, and return lists of `size()`. The last may be shorter."""
    return _chunks_of(rest_of(iter(items)), size)


def _chunks_of(iterator: Iterator[Any], size: Callable[[], int]) -> Iterator[list[Any]]:
    while True:
        wanted = size()
        chunk = list(itertools.islice(iterator, wanted))
        if not chunk:
            return
        is_last = len(chunk) < wanted
        yield chunk
        if is_last:
            return


def size_of_next_batch(batch_sampler: Any) -> Callable[[], int]:
    """Return a function that gives the size of a regular batch sampler's next batch.

    The function follows a change of `batch_size` in mid-epoch if the sampler's class does.
    """
    cls: Any = type(batch_sampler)
    if _follows_batch_size(cls, bool(batch_sampler.drop_last)):
        return lambda: batch_sampler.batch_size
    size: int = batch_sampler.batch_size
    return lambda: size


@functools.cache
def _follows_batch_size(cls: Any, drop_last: bool) -> bool:
    """Whether a batch sampler of this class notices a change of `batch_size` in mid-epoch.

    Releases of torch differ, so this tries the class on a small example.
    """
    example = cls(range(3), 1, drop_last)
    batches = iter(example)
    next(batches)
    example.batch_size = 2
    return len(next(batches)) == 2


def layers(sampler: object) -> Iterator[Any]:
    """Yield `sampler` and each sampler that it wraps, outermost first."""
    for _ in range(_MAX_LAYERS):
        if sampler is None:
            return
        yield sampler
        inner = getattr(sampler, "batch_sampler", None)
        if inner is None:
            inner = getattr(sampler, "sampler", None)
        sampler = inner


def without_skip(sampler: Any) -> tuple[Any, int]:
    """Take off the layers that only skip the first batches, and say how many they skip."""
    count = 0
    while True:
        count_skipped = traits_of(sampler).skipped
        if count_skipped is None:
            return sampler, count
        count += count_skipped(sampler)
        sampler = sampler.batch_sampler


def clone(sampler: Iterable[Any]) -> Any:
    """Return a chain of shallow copies, whose counters can move without the originals'."""
    clones = [copy.copy(layer) for layer in layers(sampler)]
    for outer, inner in itertools.pairwise(clones):
        attributes = getattr(outer, "__dict__", {})
        name = "sampler" if attributes.get("batch_sampler") is None else "batch_sampler"
        if name in attributes:
            attributes[name] = inner
    return clones[0]


def is_regular(batch_sampler: Iterable[Any]) -> bool:
    """Whether this does no more than cut its `sampler` into runs of `batch_size`."""
    is_torchs = type(batch_sampler) in (data.BatchSampler, CombinedBatchSampler)
    return (is_torchs or traits_of(batch_sampler).is_regular) and is_unpatched(batch_sampler)


def is_unpatched(sampler: object) -> bool:
    """Whether its `__iter__` is still the one that its class was defined with."""
    owner = next((cls for cls in type(sampler).__mro__ if "__iter__" in vars(cls)), None)
    if owner is None or owner.__module__ == "builtins":
        return True
    return originals.is_original(vars(owner)["__iter__"], owner.__module__)


def is_fixed(sampler: Iterable[Any]) -> bool:
    """Whether its indices come from a plain sequence or a count, which no reading changes."""
    *_, innermost = layers(sampler)
    return type(innermost) in (data.SequentialSampler, range, list, tuple)


def batch_ending_in_a_repeat(batch_sampler: Any) -> int | None:
    """Return the position of the batch to which a DistributedSampler adds a row, if it adds one.

    The sampler repeats rows to give every rank the same number of them.
    """
    sampler = batch_sampler.sampler if is_regular(batch_sampler) else None
    if sampler is None:
        return None
    is_torchs = getattr(type(sampler), "__iter__", None) is data.DistributedSampler.__iter__
    if not (is_torchs or traits_of(sampler).is_distributed):
        return None
    last = sampler.num_samples - 1
    is_repeat = sampler.rank + last * sampler.num_replicas >= len(sampler.dataset)
    return int(last // batch_sampler.batch_size) if is_repeat else None


def is_combined(batch_sampler: Iterable[Any]) -> bool:
    return any(getattr(layer, "holds_combined_batches", False) for layer in layers(batch_sampler))


def is_sequential(sampler: object) -> bool:
    """Whether the order is known to be the same in every epoch."""
    for layer in layers(sampler):
        if isinstance(layer, data.SequentialSampler | range | list | tuple):
            return True
        if getattr(layer, "shuffle", None) is False:
            return True
    return False


def is_shuffled(sampler: object) -> bool:
    """Whether the order is known to be drawn at random."""
    kinds = data.RandomSampler | data.SubsetRandomSampler | data.WeightedRandomSampler
    for layer in layers(sampler):
        if isinstance(layer, kinds) or getattr(layer, "shuffle", None) is True:
            return True
        if traits_of(layer).starts_at_once and not is_regular(layer):
            return True
    return False


def draws_from_torch_alone(sampler: Iterable[Any]) -> bool:
    """Whether every layer of the sampler is known to use no random generator but torch's."""
    for layer in layers(sampler):
        is_known = is_regular(layer) or type(layer) in _DRAW_FROM_TORCH_ALONE
        if not is_known or not is_unpatched(layer):
            return False
    return True


def can_dry_run(sampler: Iterable[Any]) -> bool:
    """Whether reading a `clone` is known to move nothing but generators."""
    return all(_is_of_a_known_class(layer) and is_unpatched(layer) for layer in layers(sampler))


def _is_of_a_known_class(layer: Iterable[Any]) -> bool:
    listed = (*_DRAW_FROM_TORCH_ALONE, JoinedBatchSampler, range, list, tuple)
    return is_regular(layer) or type(layer) in listed or traits_of(layer).can_dry_run


def declared_size(batch_sampler: Iterable[Any]) -> int | None:
    size = getattr(batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None
