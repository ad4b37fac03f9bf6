"""A stand-in for poptorch, which cannot be installed from an index.

It has the signatures of PopTorch 3.4. Like that, it calls torch's constructor with the combined
size, freezes its options, and in the async modes delivers views of one reused buffer.
"""

import copy
import enum
from types import SimpleNamespace

import torch


class DataLoaderMode(enum.IntEnum):
    Sync, Async, AsyncRebatched = range(3)


class Options:
    def __init__(self):
        self.frozen = False
        self.device_iterations = self.replication_factor = self.accumulation = 1
        self.random_seed, self.process = None, (0, 1)

    def _set(self, **values):
        if self.frozen:
            raise AttributeError("Can't modify frozen Options")
        vars(self).update(values)
        return self

    def clone(self):
        twin = copy.copy(self)
        twin.frozen = False
        return twin

    def deviceIterations(self, count):
        return self._set(device_iterations=count)

    def replicationFactor(self, count):
        return self._set(replication_factor=count)

    def randomSeed(self, seed):
        return self._set(random_seed=seed)

    @property
    def Training(self):
        return SimpleNamespace(gradientAccumulation=lambda count: self._set(accumulation=count))

    @property
    def Distributed(self):
        return SimpleNamespace(configureProcessId=lambda *process: self._set(process=process))


class DataLoader(torch.utils.data.DataLoader):
    def __init__(
        self,
        options,
        dataset,
        batch_size=1,
        shuffle=None,
        num_workers=0,
        drop_last=True,
        persistent_workers=None,
        auto_distributed_partitioning=True,
        mode=DataLoaderMode.Sync,
        async_options=None,
        rebatched_worker_size=None,
        batch_sampler=None,
        **kwargs,
    ):
        options.frozen = True
        self._options, self.mode = options, mode
        factor = options.device_iterations * options.replication_factor * options.accumulation
        self.combinedBatchSize = batch_size and batch_size * factor
        rank, world = options.process
        if auto_distributed_partitioning and world > 1:
            share = len(dataset) // world
            dataset = torch.utils.data.Subset(dataset, range(rank * share, (rank + 1) * share))
        if persistent_workers is None:
            persistent_workers = num_workers > 0
        if batch_sampler is None:
            kwargs |= {"batch_size": self.combinedBatchSize, "drop_last": drop_last}
        super().__init__(
            dataset,
            shuffle=shuffle,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            persistent_workers=persistent_workers,
            **kwargs,
        )

    @property
    def options(self):
        return self._options

    def __iter__(self):
        batches = super().__iter__()
        if self.mode == DataLoaderMode.Sync:
            return batches
        ring = torch.zeros(self.combinedBatchSize, dtype=torch.int64)
        return (ring[: len(batch)].copy_(batch) for batch in batches)
