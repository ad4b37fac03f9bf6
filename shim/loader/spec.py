"""One look at a loader: how its rows are ordered, batched and split between ranks just now."""

import dataclasses
from collections.abc import Iterable, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from shim.fetch.worker_state import has_state_to_save
from shim.loader.adapter import FrameworkAdapter
from shim.loader.checkpoint import Identity
from shim.options import LastBatch, Options
from shim.patches import hf_datasets, torch_data
from shim.sampling import epochs, generators, plan, samplers, sharding
from shim.sampling.shard_plan import ShardPlan
from shim.sampling.sharding import SINGLE_PROCESS, Shard
from shim.sampling.traits import traits_of


@dataclasses.dataclass(frozen=True)
class LoaderSpec:
    options: Options
    dataset: Any
    is_stream: bool
    sampler: Any  # It yields one item for each batch.
    skipped: int  # Batches that a framework's sampler leaves out.
    batched: bool
    batch_size: int | None
    last_batch: LastBatch
    process: Shard
    own_shard: Shard | None  # It is set if we partition the rows.
    given_shard: Shard | None  # It is set if the sampler or a framework partitions them.
    adapter: FrameworkAdapter
    synchronized_generator: torch.Generator | None
    num_workers: int
    persistent_workers: bool

    @classmethod
    def of(
        cls, loader: DataLoader[Any], options: Options, adapter: FrameworkAdapter, tags: set[str]
    ) -> "LoaderSpec":
        dataset = loader.dataset
        is_stream = isinstance(dataset, IterableDataset)
        sampler, skipped = samplers.without_skip(torch_data.index_sampler(loader))
        process = sharding.this_process(options)
        given = sharding.samplers_shard(sampler)
        if traits_of(dataset).is_stream_shard:
            given = sharding.declared_shard(dataset)
        elif adapter.shards_rows and is_stream:
            given = process
        # Such attributes are often just left at their defaults.
        if given == SINGLE_PROCESS and not _is_one_replica(sampler, options, process):
            given = None
        # torch refuses the attribute on a loader with no workers, though "auto" may add some.
        keeps_added = options.persistent_workers and options.num_workers == "auto" and not is_stream
        librarys_generator = None
        if not is_stream and generators.GIVEN_BY_CALLER not in tags:
            librarys_generator = adapter.synchronized_generator() or _made_for(loader, sampler)
        is_ours_to_split = options.partition and given is None and not adapter.shards_rows
        return cls(
            options,
            dataset,
            is_stream,
            sampler,
            skipped,
            torch_data.is_batched(loader),
            combined_size(loader),
            options.last_batch or (LastBatch.DROP if loader.drop_last else LastBatch.KEEP),
            process,
            process if is_ours_to_split else None,
            given,
            adapter,
            librarys_generator,
            loader.num_workers,
            loader.persistent_workers or bool(keeps_added),
        )

    @property
    def shard(self) -> Shard:
        return self.own_shard or self.given_shard or SINGLE_PROCESS

    @property
    def keeps_dataset(self) -> bool:
        """Whether the same copies of the dataset serve every epoch."""
        return self.persistent_workers or not self.num_workers

    @property
    def has_map_state(self) -> bool:
        """Whether the dataset is map-style, and has a state of its own to checkpoint."""
        return not self.is_stream and has_state_to_save(self.dataset)

    @property
    def draws_one_base_seed(self) -> bool:
        """torch's loader draws one for each epoch, unless it has persistent workers."""
        return self.persistent_workers and self.num_workers > 0

    @property
    def is_tuned(self) -> bool:
        """A stream's batches depend on the number of workers, so that stays the caller's."""
        return self.options.num_workers == "auto" and not self.is_stream

    @property
    def identity(self) -> Identity:
        # A stream's length may be costly, and may differ between ranks.
        length = length_of(self.dataset) if not self.is_stream or self.shard.world == 1 else None
        return Identity(self.options.seed, length, self.batch_size, self.is_stream)

    @property
    def stream_shards_itself(self) -> bool:
        """Whether the dataset says so. One that does not may still show it by its first rows."""
        declared = sharding.declared_shard(self.dataset)
        return declared == self.process or hf_datasets.node_shard(self.dataset) is not None

    @property
    def stream_is_partitioned(self) -> bool:
        return self.is_stream and self.own_shard is not None and self.own_shard.world > 1

    @property
    def stream_is_read_by_all(self) -> bool:
        """Whether each rank may be reading the same rows, so that all must draw alike."""
        is_ours_to_split = self.stream_is_partitioned and not self.stream_shards_itself
        return is_ours_to_split or traits_of(self.dataset).is_stream_shard

    @property
    def rank(self) -> int:
        """Whose position this is. A stream may shard itself without our knowing."""
        return self.process.rank if self.is_stream else self.shard.rank

    @property
    def data_parallel_rank(self) -> int:
        """Ranks that hold parts of one model are given the same rows, and need the same draws."""
        known: tuple[int, int] | None = self.given_shard
        if self.is_stream:
            known = sharding.declared_shard(self.dataset) or hf_datasets.node_shard(self.dataset)
            known = None if known == SINGLE_PROCESS else known
        known = known or self.adapter.shard()
        return known[0] if known and known[1] < self.process.world else self.process.rank

    def shard_plan(self) -> ShardPlan:
        return ShardPlan(
            self.sampler, self.batched, self.options.last_batch, self.own_shard or SINGLE_PROCESS
        )

    def targets(self) -> list[Any]:
        """All that has `set_epoch`, the most trusted first."""
        return [
            *filter(None, [self.adapter.epoch_target()]),
            *epochs.epoch_targets(self.sampler, self.dataset),
        ]

    def sampler_generators(self) -> dict[str, Any]:
        """The generators that the order may come from, other than the global ones."""
        *_, innermost = samplers.layers(self.sampler)
        return generators.reachable(innermost, "sampler", avoid=self.dataset)

    def length(self, stream_is_sharded: bool | None, rows: int | None = None) -> int:
        """Batches in an epoch. `stream_is_sharded` is None until a partitioned stream is read.

        `rows` is a stream's length, if that is known already.
        """
        if not self.is_stream:
            if self.own_shard is not None:
                return self.shard_plan().length() - self.skipped
            return plan.length(self.sampler, self.batched, self.options.last_batch) - self.skipped
        is_sharded = (
            not self.stream_shards_itself if stream_is_sharded is None else stream_is_sharded
        )
        shard = self.own_shard if self.own_shard and is_sharded else SINGLE_PROCESS
        rows = len(self.dataset) if rows is None else rows
        return sharding.batch_count(rows, self.batch_size or 1, shard, self.last_batch)


def _made_for(loader: DataLoader[Any], sampler: object) -> torch.Generator | None:
    """The generator that a sampler has made for itself, from the global one. A seed decides it."""
    *_, innermost = samplers.layers(sampler)
    generator = getattr(innermost, "generator", None)
    is_its_own = traits_of(innermost).starts_at_once and generator is not loader.generator
    return generator if is_its_own else None


def _is_one_replica(sampler: Iterable[Any], options: Options, process: Shard) -> bool:
    """Whether a sampler says that several ranks are all one data-parallel replica."""
    is_distributed = any(
        isinstance(layer, DistributedSampler) for layer in samplers.layers(sampler)
    )
    return (
        is_distributed and process.world > 1 and options.process_id is options.num_processes is None
    )


def combined_size(loader: Any) -> int | None:
    """The rows in a full batch. See Note [Rebuilt loaders]."""
    sizes = map(samplers.declared_size, samplers.layers(loader.batch_sampler))
    return next((size for size in sizes if size is not None), None)


def length_of(sized: object) -> int | None:
    try:
        return len(sized) if isinstance(sized, Sized) else None
    except (TypeError, NotImplementedError):
        return None
