"""What accelerate's `prepare` does to a loader without a word."""

import contextlib
import warnings
import weakref
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from shim.patches import accelerate, hf_datasets, torch_data
from shim.sampling import samplers, sharding

# accelerate may give these samplers a generator, which a later loader would find in them.
_without_generator: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def has_callers_generator(loader: Any) -> bool:
    """For a loader that has just been built, and not by accelerate."""
    *_, sampler = samplers.layers(torch_data.index_sampler(loader))
    if getattr(sampler, "generator", None) is not None:
        return id(sampler) not in _without_generator
    with contextlib.suppress(TypeError):  # A plain list cannot be watched, nor be given one.
        _without_generator[id(sampler)] = sampler
    return False


def warn_of_losses(building: accelerate.Building) -> None:
    source = building.source
    if not isinstance(source, DataLoader) or building.shard is None:
        return
    if (cls := _class_with_its_own_loop(type(source))) is not None:
        warnings.warn(
            f"accelerate's prepared loader is a plain DataLoader, so {cls.__name__}.__iter__ will "
            "not run. Move that work into the dataset or collate_fn, or leave this loader out of "
            "prepare().",
            stacklevel=2,
        )
    if building.shard[1] > 1 and (shards := _shards_of(source)) > 1:
        warnings.warn(
            f"This loader already has one of {shards} shards, and accelerate is splitting it "
            f"between {building.shard[1]} processes again, so most rows are never seen. Remove "
            "your own sharding, or leave this loader out of prepare().",
            stacklevel=2,
        )


def _class_with_its_own_loop(cls: type) -> type | None:
    owner = next(base for base in cls.__mro__ if "__iter__" in vars(base))
    return None if owner.__module__.partition(".")[0] in ("torch", "torchdata", "shim") else owner


def _shards_of(loader: Any) -> int:
    shard = sharding.samplers_shard(torch_data.index_sampler(loader))
    if isinstance(loader.dataset, IterableDataset):
        stream = loader.dataset
        return (sharding.declared_shard(stream) or hf_datasets.node_shard(stream) or (0, 1))[1]
    return shard.world if shard else 1
