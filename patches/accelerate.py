"""accelerate's prepared loaders, which wrap a `base_dataloader`. accelerate >= 1.0, < 2."""

import sys
import weakref
from collections.abc import Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler

from shim.patches import call_stack, versions

_MODULE = "accelerate.data_loader"


def _is(obj: object, name: str) -> bool:
    # A prepared loader claims the class of its base, so isinstance would mislead.
    return issubclass(type(obj), getattr(sys.modules.get(_MODULE), name, ()))


def check_version() -> None:
    versions.require("accelerate", (1, 0), 2)


def is_prepared(loader: object) -> bool:
    return _is(loader, "DataLoaderAdapter") or _is(loader, "DataLoaderStateMixin")


def base_of(loader: Any) -> Any:
    return loader.base_dataloader if _is(loader, "DataLoaderAdapter") else loader


class Building(NamedTuple):
    """What accelerate is doing now. Any of these may be None."""

    wrapper: Any = None  # The prepared loader that it is building.
    source: Any = None  # The loader that it is copying.
    shard: tuple[int, int] | None = None  # The data-parallel rank and size that it has worked out.


def building() -> Building:
    if _MODULE not in sys.modules:
        return Building()
    wrapper = source = shard = None
    for frame in call_stack.calls_to(
        ("__init__", "prepare_data_loader", "skip_first_batches"), _MODULE
    ):
        check_version()
        if frame.f_code.co_name != "__init__":
            names = frame.f_locals
            source = base_of(names.get("dataloader"))
            if "process_index" in names:
                shard = names["process_index"], names["num_processes"]
            break
        wrapper = call_stack.first_argument(frame)
    return Building(wrapper if is_prepared(wrapper) else None, source, shard)


def without_skip(sampler: Any) -> tuple[Any, int]:
    """Take off the layers that `skip_first_batches` added, and say how many batches they skip."""
    skipped = 0
    while _is(sampler, "SkipBatchSampler"):
        sampler, skipped = sampler.batch_sampler, skipped + sampler.skip_batches
    return sampler, skipped


class ShardTail(NamedTuple):
    """The last rows of an epoch, too few to give each rank a full batch."""

    position: int
    rows: int
    own_rows: int
    is_dropped: bool


def shard_tail(sampler: Any) -> ShardTail | None:
    if not _is(sampler, "BatchSamplerShard") or not sampler.batch_size:
        return None
    rows = getattr(sampler.batch_sampler, "sampler", None)
    if not isinstance(rows, Sized) or not isinstance(sampler.batch_sampler, BatchSampler):
        return None
    size = sampler.batch_size // (sampler.num_processes if sampler.split_batches else 1)
    position, tail = divmod(len(rows), size * sampler.num_processes)
    own = min(max(tail - sampler.process_index * size, 0), size)
    return ShardTail(position, tail, own, sampler.drop_last) if tail else None


def is_seedable_sampler(sampler: object) -> bool:
    """Whether this is the RandomSampler that reseeds itself for each epoch, and no subclass."""
    return type(sampler) is getattr(sys.modules.get(_MODULE), "SeedableRandomSampler", None)


def is_batch_shard(sampler: object) -> bool:
    return type(sampler) is getattr(sys.modules.get(_MODULE), "BatchSamplerShard", None)


def is_stream_shard(dataset: object) -> bool:
    """Whether every rank reads this whole stream, and keeps its own part."""
    return _is(dataset, "IterableDatasetShard")


def forget(accelerator: Any, loader: object) -> None:
    """An Accelerator holds every loader that it has prepared, for as long as it lives."""
    accelerator._dataloaders[:] = [each for each in accelerator._dataloaders if each is not loader]


class PreparedLoader:
    """A prepared loader, as its base sees it. To the epoch clock it is one more listener."""

    def __init__(self, wrapper: Any, shard: tuple[int, int] | None = None) -> None:
        self._wrapper = weakref.ref(wrapper)
        self.shard = shard

    def __bool__(self) -> bool:
        return self._wrapper() is not None

    def _get(self, name: str, default: Any = None) -> Any:
        # Its __getattr__ would pass a missing name on to the base loader.
        return getattr(self._wrapper(), "__dict__", {}).get(name, default)

    @property
    def epoch(self) -> Any:
        return self._get("iteration")

    def set_epoch(self, epoch: int) -> None:
        if self.epoch is not None:
            vars(self._wrapper())["iteration"] = epoch

    @property
    def skips(self) -> bool:
        return bool(self._get("skip_batches"))

    @property
    def dispatches(self) -> bool:
        return _is(self._wrapper(), "DataLoaderDispatcher")

    @property
    def device(self) -> torch.device | None:
        if self.dispatches:
            return torch.device(self._get("state").device)
        # It has no device if it was asked not to move batches.
        is_shard = _is(self._wrapper(), "DataLoaderShard")
        return torch.device(self._get("device") or "cpu") if is_shard else None

    @property
    def batches_per_step(self) -> int:
        """A dispatcher reads a batch for each process, unless they split or share one."""
        if self.dispatches and not self._get("split_batches") and not self._get("submesh_tp"):
            return int(self._get("state").num_processes)
        return 1

    def shuffler(self, sampler_had_one: bool) -> torch.Generator | None:
        """The generator that accelerate gave the sampler so that ranks shuffle alike, if it did."""
        generator: torch.Generator | None = self._get("synchronized_generator")
        if generator is None or sampler_had_one:
            return None
        is_xla = hasattr(sys.modules[_MODULE], "MpDeviceLoaderWrapper")  # It sets both there.
        if generator is self._get("base_dataloader").generator and not is_xla:
            return None
        # It leaves no other mark on its own than a seed of 63 random bits.
        return generator if generator.initial_seed() >> 47 else None

    def remember(self, state: dict[str, Any]) -> None:
        """Set what the wrapper's own `state_dict` returns until its next batch."""
        vars(self._wrapper())["dl_state_dict"] = state
