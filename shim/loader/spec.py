"""One look at a loader: how its rows are ordered, batched and split between ranks just now."""

import dataclasses
from collections.abc import Sized
from typing import Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset

from shim.loader.checkpoint import Identity
from shim.options import LastBatch, Options
from shim.patches import accelerate, hf_datasets, torch_data
from shim.sampling import epochs, generators, plan, samplers, shard_plan, sharding
from shim.sampling.sharding import ALONE, Share


@dataclasses.dataclass(frozen=True)
class Layout:
    options: Options
    dataset: Any
    is_stream: bool
    sampler: Any  # It yields one item for each batch.
    skipped: int  # Batches that accelerate's skip_first_batches leaves out.
    batched: bool
    batch_size: int | None
    last_batch: LastBatch
    process: Share
    own_share: Share | None  # Set if it is for us to partition.
    given_share: Share | None  # Set if the sampler or a framework has done so.
    host: accelerate.Host | None
    shuffler: torch.Generator | None  # accelerate's, which a seed decides.

    @classmethod
    def of(
        cls, loader: Any, options: Options, host: accelerate.Host | None, had_generator: bool
    ) -> "Layout":
        dataset = loader.dataset
        is_stream = isinstance(dataset, IterableDataset)
        sampler, skipped = accelerate.without_skip(torch_data.index_sampler(loader))
        process = sharding.this_process(options)
        given = sharding.samplers_share(sampler)
        if accelerate.is_stream_shard(dataset):
            given = sharding.declared_share(dataset)
        elif host and is_stream:
            given = process
        # Such attributes are often just left at their defaults.
        if given == ALONE and not _is_one_replica(sampler, options, process):
            given = None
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
            process if options.partition and given is None and not host else None,
            given,
            host or None,
            host.shuffler(had_generator) if host and not is_stream else None,
        )

    @property
    def share(self) -> Share:
        return self.own_share or self.given_share or ALONE

    @property
    def is_tuned(self) -> bool:
        """A stream's batches depend on the number of workers, so that stays the caller's."""
        return self.options.num_workers == "auto" and not self.is_stream

    @property
    def identity(self) -> Identity:
        length = None
        # A stream's length may be costly, and may differ between ranks.
        if isinstance(self.dataset, Sized) and (not self.is_stream or self.share.world == 1):
            try:
                length = len(self.dataset)
            except (TypeError, NotImplementedError):
                length = None
        return Identity(self.options.seed, length, self.batch_size, self.is_stream)

    @property
    def stream_shards_itself(self) -> bool:
        """Whether the dataset says so. One that does not may still show it by its first rows."""
        declared = sharding.declared_share(self.dataset)
        return declared == self.process or hf_datasets.node_share(self.dataset) is not None

    @property
    def stream_is_partitioned(self) -> bool:
        return self.is_stream and self.own_share is not None and self.own_share.world > 1

    @property
    def stream_is_read_by_all(self) -> bool:
        """Whether each rank may be reading the same rows, so that all must draw alike."""
        is_ours_to_deal = self.stream_is_partitioned and not self.stream_shards_itself
        return is_ours_to_deal or accelerate.is_stream_shard(self.dataset)

    @property
    def rank(self) -> int:
        """Whose position this is. A stream may shard itself without our knowing."""
        return self.process.rank if self.is_stream else self.share.rank

    @property
    def data_parallel_rank(self) -> int:
        """Ranks that hold parts of one model are given the same rows, and need the same draws."""
        known: tuple[int, int] | None = self.given_share
        if self.is_stream:
            known = sharding.declared_share(self.dataset) or hf_datasets.node_share(self.dataset)
            known = None if known == ALONE else known
        if known is None and self.host:
            known = self.host.share
        return known[0] if known and known[1] < self.process.world else self.process.rank

    def deal(self) -> shard_plan.Deal:
        return shard_plan.Deal(
            self.sampler, self.batched, self.options.last_batch, self.own_share or ALONE
        )

    def audience(self) -> list[Any]:
        """All that has `set_epoch`, the most trusted first."""
        return [*filter(None, [self.host]), *epochs.listeners(self.sampler, self.dataset)]

    def sampler_generators(self) -> dict[str, Any]:
        """The generators that the order may come from, other than the global ones."""
        *_, innermost = samplers.layers(self.sampler)
        return generators.held_by(innermost, "sampler", avoid=self.dataset)

    def length(self, stream_is_dealt: bool | None, rows: int | None = None) -> int:
        """Batches in an epoch. `stream_is_dealt` is None until a partitioned stream is read.

        `rows` is a stream's length, if that is known already.
        """
        if not self.is_stream:
            if self.own_share is not None:
                return self.deal().length() - self.skipped
            return plan.length(self.sampler, self.batched, self.options.last_batch) - self.skipped
        is_dealt = not self.stream_shards_itself if stream_is_dealt is None else stream_is_dealt
        share = self.own_share if self.own_share and is_dealt else ALONE
        rows = len(self.dataset) if rows is None else rows
        return sharding.batch_count(rows, self.batch_size or 1, share, self.last_batch)


def _is_one_replica(sampler: Any, options: Options, process: Share) -> bool:
    """Whether a sampler has been told that several ranks are all one data-parallel replica."""
    is_told = any(isinstance(layer, DistributedSampler) for layer in samplers.layers(sampler))
    return is_told and process.world > 1 and options.process_id is options.num_processes is None


def combined_size(loader: Any) -> int | None:
    """The rows in a full batch. See Note [Rebuilt loaders]."""
    sizes = map(samplers.declared_size, samplers.layers(loader.batch_sampler))
    return next((size for size in sizes if size is not None), None)
