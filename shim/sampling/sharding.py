"""Splitting one epoch between processes."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shim.batches.padding import filler
from shim.errors import OptionsError
from shim.options import LastBatch, Options
from shim.sampling import samplers

# Samplers and datasets are known to say that they are sharded with these pairs of attributes.
_RANK_AND_SIZE = (
    ("rank", "num_replicas"),
    ("process_index", "num_processes"),
    ("rank", "world_size"),
    ("rank", "dp_size"),
)


class Shard(NamedTuple):
    rank: int
    world: int

    def of(self, count: int) -> range:
        """Return this rank's run of `count` things. Runs differ in length by one at most."""
        base, extra = divmod(count, self.world)
        start = self.rank * base + min(self.rank, extra)
        length = base + 1 if self.rank < extra else base
        return range(start, start + length)


SINGLE_PROCESS = Shard(0, 1)


def process_group() -> Shard | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Shard(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return None


def _shard_from_environment() -> Shard:
    rank = os.environ.get("RANK", "")
    world = os.environ.get("WORLD_SIZE", "")
    return Shard(
        rank=int(rank) if rank.isdecimal() else 0,
        world=int(world) if world.isdecimal() else 1,
    )


def this_process(options: Options | None = None) -> Shard:
    """Return this process's shard from the options, torch.distributed or torchrun's variables.

    The first of those that gives a value is used.
    """
    found = process_group() or _shard_from_environment()
    if options is None:
        return found
    if options.process_id is None and options.num_processes is None:
        return found
    if options.process_id is None and options.num_processes not in (1, found.world):
        raise OptionsError(
            f"num_processes={options.num_processes} does not say which one this is, and "
            f"torch.distributed has {found.world}. Pass process_id too."
        )
    if options.process_id is None:
        return found if options.num_processes == found.world else SINGLE_PROCESS
    shard = Shard(options.process_id, options.num_processes or found.world)
    if options.partition and shard.rank >= shard.world:
        raise OptionsError(
            f"process_id={shard.rank} is not one of {shard.world} processes. Pass num_processes "
            "too, or start torch.distributed first."
        )
    return shard


def declared_shard(obj: object) -> Shard | None:
    """Return the shard that a sampler or dataset says it has already taken."""
    for rank_name, world_name in _RANK_AND_SIZE:
        rank = getattr(obj, rank_name, None)
        world = getattr(obj, world_name, None)
        if isinstance(rank, int) and isinstance(world, int) and 0 <= rank < world:
            return Shard(rank, world)
    return None


def samplers_shard(sampler: Iterable[Any]) -> Shard | None:
    """Return the shard with the largest world that any layer of the sampler declares."""
    shards = filter(None, map(declared_shard, samplers.layers(sampler)))
    return max(shards, key=lambda shard: shard.world, default=None)


def run_of(count: int, size: int, shard: Shard, policy: LastBatch) -> range:
    """Return which of `count` rows, in batches of `size`, this rank gets."""
    if policy is LastBatch.DROP:
        count -= count % (size * shard.world)
    return shard.of(count)


def batch_count(count: int, size: int, shard: Shard, policy: LastBatch) -> int:
    """Return how many batches of `size` this rank gets from `count` rows."""
    if policy is LastBatch.PAD:
        # Every rank is padded to the longest run, which is rank 0's.
        shard = shard._replace(rank=0)
    rows = len(run_of(count, size, shard, policy))
    return (rows + size - 1) // size


def remaining(rows: Any, size: int, world: int, done: int, policy: LastBatch) -> Any:
    """Return what is left of `rows` once each of `world` ranks has had `done` batches."""
    runs = [run_of(len(rows), size, Shard(rank, world), policy) for rank in range(world)]
    left = rows[:0]
    for run in runs:
        left += rows[run.start + done * size : run.stop]
    return left + rows[runs[-1].stop :]


def batches(
    rows: Sequence[Any], size: int, shard: Shard, policy: LastBatch
) -> Iterator[tuple[Sequence[Any], int]]:
    """Yield this rank's batches, each with the number of filler rows at its end."""
    run = run_of(len(rows), size, shard, policy)
    for index in range(batch_count(len(rows), size, shard, policy)):
        part = run[index * size : (index + 1) * size]
        real = rows[part.start : part.stop]
        missing = size - len(real) if policy is LastBatch.PAD else 0
        if missing:
            filler_source = real or rows[-size:]
            yield [*real, *filler(filler_source, missing)], missing
        else:
            yield real, 0


def uneven_notice(world: int) -> str:
    return (
        f"The {world} processes get unequal shares of this epoch under last_batch='keep'. If one "
        "runs out of batches first, the others hang in DDP. Use last_batch='drop' or 'pad'."
    )
