"""accelerate: its prepared loaders, its samplers, and what `prepare` loses without a word."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sized
from typing import Any, ClassVar

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from shim.engines.streams.inline import Snapshots
from shim.integrations import accelerate_checkpoints
from shim.loader import framework
from shim.loader.adapter import NO_CHANGE, Decision, FrameworkAdapter, Outlook
from shim.loader.dataloader import is_ours, runtime_of
from shim.loader.runtime import Runtime
from shim.loader.spec import length_of
from shim.patches import accelerate, hf_datasets, torch_data, torchdata
from shim.reporting.report import LoaderReport
from shim.sampling import sharding
from shim.sampling.sharding import Shard
from shim.sampling.traits import ShardTail, Traits
from shim.scopes.on_construct import ScopedFramework, TakeoverRequest

_MODULE = "accelerate.data_loader"


class AccelerateAdapter(FrameworkAdapter):
    """A prepared loader, as its base sees it."""

    shards_rows = True
    snapshots = Snapshots.WHEN_ASKED_IF_DUE

    def __init__(self, prepared: object, shard: Shard | None, device: Any = None) -> None:
        self._prepared = weakref.ref(prepared)
        self._shard = shard
        self._device = device
        # A copy that skips batches is at its source's epoch. Older releases start it at 0.
        self.sources_epoch = 0
        # After `load_state`, such a copy runs the restored epoch in place of this loader.
        self.source: Runtime | None = None

    def before_epoch(self, loader: DataLoader[Any], outlook: Outlook) -> Decision:
        # A save at an epoch's last batch has the next epoch. Skipping a whole one does not use it.
        if self.source is not None and length_of(loader) != 0:
            self.source.hand_epoch_to(runtime_of(loader), self.epoch)
        return NO_CHANGE

    def __bool__(self) -> bool:
        return self._prepared() is not None

    def _get(self, name: str) -> Any:
        return accelerate.attribute(self._prepared(), name)

    @property
    def epoch(self) -> Any:
        iteration = self._get("iteration") if self._is_built else 0
        return self.sources_epoch if self.sources_epoch and not iteration else iteration

    def set_epoch(self, epoch: int) -> None:
        self.sources_epoch = 0
        accelerate.set_epoch(self._prepared(), epoch)

    def epoch_target(self) -> object:
        return self

    def shard(self) -> Shard | None:
        return self._shard

    def skips_batches(self) -> bool:
        return bool(self._get("skip_batches"))

    @property
    def _is_built(self) -> bool:
        """A StatefulDataLoader starts its first epoch inside the prepared loader's constructor."""
        return self._get("gradient_state") is not None

    def device(self) -> torch.device | None:
        if not self._is_built:
            return torch.device(self._device or "cpu")
        if accelerate.is_dispatcher(self._prepared()):
            return torch.device(self._get("state").device)
        # It has no device if it was asked not to move batches.
        is_shard = accelerate.is_shard(self._prepared())
        return torch.device(self._get("device") or "cpu") if is_shard else None

    def batches_per_step(self) -> int:
        """A dispatcher reads a batch for each process, unless they split or share one."""
        has_one = self._get("split_batches") or self._get("submesh_tp")
        reads_more = accelerate.is_dispatcher(self._prepared()) and not has_one
        return int(self._get("state").num_processes) if reads_more and self._is_built else 1

    def synchronized_generator(self) -> torch.Generator | None:
        generator: torch.Generator | None = self._get("synchronized_generator")
        if generator is None:
            return None
        if generator is self._get("base_dataloader").generator and not accelerate.is_on_xla():
            return None  # On XLA it sets both.
        return generator

    def on_state_loaded(self, state_dict: Callable[[], dict[str, Any]]) -> None:
        accelerate.set_state(self._prepared(), state_dict())


def attach(
    runtime: Runtime, prepared: object, shard: tuple[int, int] | None = None, device: Any = None
) -> AccelerateAdapter:
    """Tie a loader to the prepared one that iterates over it."""
    adapter = AccelerateAdapter(
        prepared, Shard(*shard) if shard else runtime.adapter.shard(), device
    )
    runtime.adapter = adapter
    runtime.tags.add(torchdata.NEEDS_COUNTERS)
    return adapter


def _count_epochs_for_checkpoints(adapter: AccelerateAdapter, rebuild: accelerate.Rebuild) -> None:
    if (accelerator := accelerate.preparing_accelerator()) is not None:
        accelerate_checkpoints.watch(accelerator)
    elif rebuild.sources_epoch is not None:
        adapter.sources_epoch = int(rebuild.sources_epoch)
        if is_ours(rebuild.source) and runtime_of(rebuild.source).is_epoch_restored:
            adapter.source = runtime_of(rebuild.source)


def _warn_of_losses(rebuild: accelerate.Rebuild) -> None:
    source = rebuild.source
    if not isinstance(source, DataLoader) or rebuild.shard is None:
        return
    if (cls := _class_with_its_own_loop(type(source))) is not None:
        warnings.warn(
            f"accelerate's prepared loader is a plain DataLoader, so {cls.__name__}.__iter__ will "
            "not run. Move that work into the dataset or collate_fn, or leave this loader out of "
            "prepare().",
            stacklevel=2,
        )
    if rebuild.shard[1] > 1 and (shards := _shards_of(source)) > 1:
        warnings.warn(
            f"This loader already has one of {shards} shards, and accelerate is splitting it "
            f"between {rebuild.shard[1]} processes again, so most rows are never seen. Remove "
            "your own sharding, or leave this loader out of prepare().",
            stacklevel=2,
        )


def _class_with_its_own_loop(cls: type) -> type | None:
    owner = next(base for base in cls.__mro__ if "__iter__" in vars(base))
    return None if owner.__module__.partition(".")[0] in ("torch", "torchdata", "shim") else owner


def _shards_of(loader: DataLoader[Any]) -> int:
    shard = sharding.samplers_shard(torch_data.index_sampler(loader))
    if isinstance(loader.dataset, IterableDataset):
        stream = loader.dataset
        return (sharding.declared_shard(stream) or hf_datasets.node_shard(stream) or (0, 1))[1]
    return shard.world if shard else 1


def _shard_tail(sampler: Any) -> ShardTail | None:
    rows = getattr(sampler.batch_sampler, "sampler", None)
    if not (sampler.batch_size and isinstance(rows, Sized)) or not isinstance(
        sampler.batch_sampler, BatchSampler
    ):
        return None
    size = sampler.batch_size // (sampler.num_processes if sampler.split_batches else 1)
    position, tail = divmod(len(rows), size * sampler.num_processes)
    own = min(max(tail - sampler.process_index * size, 0), size)
    return ShardTail(position, tail, own, sampler.drop_last) if tail else None


class Accelerate(ScopedFramework):
    known_classes: ClassVar[Mapping[str, Traits]] = {
        f"{_MODULE}.SeedableRandomSampler": Traits(can_dry_run=True, reseeds_itself=True),
        f"{_MODULE}.BatchSamplerShard": Traits(can_dry_run=True, shard_tail=_shard_tail),
        f"{_MODULE}.SkipBatchSampler": Traits(skipped=lambda each: each.skip_batches),
        f"{_MODULE}.IterableDatasetShard": Traits(is_stream_shard=True),
    }

    def on_construct(self, request: TakeoverRequest) -> None:
        rebuild = accelerate.rebuild_of(request.loader)
        request.source = rebuild.source

        def then(runtime: Runtime, report: LoaderReport) -> None:
            if rebuild.wrapper is not None:
                adapter = attach(runtime, rebuild.wrapper, rebuild.shard, rebuild.device)
                if runtime.options.seed is not None:
                    _count_epochs_for_checkpoints(adapter, rebuild)
                _warn_of_losses(rebuild)

        request.then.append(then)


framework.register(Accelerate())
