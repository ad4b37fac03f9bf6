"""Graphcore: what a loader's arguments become in `poptorch.DataLoader`."""

import importlib
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from shim.backends.base import Backend, Folder, require_sdk
from shim.errors import OptionsError, OptionsTypeError
from shim.options import DataLoaderMode, LastBatch, Options
from shim.options.backend_names import BackendType
from shim.sampling import sharding

_MODES = {"sync": "Sync", "async": "Async", "async_rebatched": "AsyncRebatched"}
# poptorch does what these ask, so our engine underneath must not do it again.
LEFT_TO_POPTORCH = Options(
    backend="cpu",
    mode="sync",
    num_workers=None,
    partition=False,
    device_iterations=1,
    replication_factor=1,
    gradient_accumulation=1,
)


def require() -> None:
    require_sdk("poptorch", "backend='ipu'", "Install it from Graphcore's Poplar SDK.")


class IpuBackend(Backend):
    """Batches stay on the host, where poptorch's executor takes them from."""

    name = backend_type = BackendType.IPU

    def __init__(self, artifact_dir: Folder = None) -> None:
        require()
        super().__init__(artifact_dir)

    @property
    def retrace_every_iteration(self) -> bool:
        return False


def is_poptorch(obj: object, class_name: str) -> bool:
    return isinstance(obj, getattr(sys.modules.get("poptorch"), class_name, ()))


def mode_of(value: Any) -> str | None:
    """Our name for a `poptorch.DataLoaderMode`."""
    ours = {theirs: name for name, theirs in _MODES.items()}
    return ours[value.name] if is_poptorch(value, "DataLoaderMode") else None


def arguments(loader: Any, options: Options) -> dict[str, Any]:
    """Keywords for poptorch. After `shuffle`, its positional order departs from torch's."""
    poptorch = importlib.import_module("poptorch")
    if options.last_batch is LastBatch.PAD and options.mode is DataLoaderMode.ASYNC_REBATCHED:
        raise OptionsError("On the IPU, last_batch='pad' needs mode='sync' or 'async'.")
    names = set(inspect.signature(DataLoader).parameters) - {"shuffle", "sampler", "batch_sampler"}
    keywords = {name: getattr(loader, name) for name in names}
    if isinstance(options.num_workers, int):
        keywords["num_workers"] = options.num_workers
    if not keywords["num_workers"]:
        keywords |= {"prefetch_factor": None, "persistent_workers": False, "timeout": 0}
        keywords["multiprocessing_context"] = None
    if options.last_batch is not None and loader.batch_sampler is not None:
        keywords["drop_last"] = options.last_batch is LastBatch.DROP
    keywords |= _order(loader)
    return keywords | {
        "options": _vendor_options(poptorch, options),
        "mode": getattr(poptorch.DataLoaderMode, _MODES[options.mode]),
        "rebatched_worker_size": options.rebatched_worker_size,
        "auto_distributed_partitioning": not sharding.samplers_shard(loader.batch_sampler)
        and not isinstance(loader.dataset, IterableDataset),
    }


def _order(loader: Any) -> dict[str, Any]:
    sampler = loader.sampler
    if loader.batch_size is None and loader.batch_sampler is not None:
        return {"batch_size": 1, "batch_sampler": loader.batch_sampler}
    if isinstance(loader.dataset, IterableDataset):
        return {}
    # poptorch partitions the dataset, so it has to make these two samplers itself.
    is_whole = getattr(sampler, "data_source", None) is loader.dataset
    if is_whole and type(sampler) is SequentialSampler:
        return {}
    is_shuffle = is_whole and type(sampler) is RandomSampler and not sampler.replacement
    if is_shuffle and sampler.generator is loader.generator and len(sampler) == len(loader.dataset):
        return {"shuffle": True}
    return {"sampler": sampler}


def _vendor_options(poptorch: Any, options: Options) -> Any:
    if options.vendor is None or isinstance(options.vendor, Mapping):  # A mapping is for XLA.
        theirs = poptorch.Options()
    elif is_poptorch(options.vendor, "Options"):
        theirs = options.vendor.clone()  # Building a loader freezes its options.
    else:
        raise OptionsTypeError(f"vendor={options.vendor!r} is not a poptorch.Options.")
    setters = {
        "device_iterations": theirs.deviceIterations,
        "replication_factor": theirs.replicationFactor,
        "gradient_accumulation": theirs.Training.gradientAccumulation,
    }
    for name in setters.keys() & vars(options).keys():
        setters[name](getattr(options, name))
    if options.seed is not None:
        theirs.randomSeed(options.seed % 2**31)
    if options.partition:
        theirs.Distributed.configureProcessId(*sharding.this_process(options))
    return theirs
