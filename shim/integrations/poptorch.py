"""Graphcore: turning a loader into a `poptorch.DataLoader`."""

import importlib
import inspect
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from shim.backends import ipu, registry
from shim.errors import OptionsError, OptionsTypeError, TakeoverError
from shim.loader import framework, subclass
from shim.loader.dataloader import RUNTIME, DeviceDataLoader, bases_of
from shim.options import DataLoaderMode, LastBatch, Options, OptionsWithRole
from shim.options.backend_names import BackendType
from shim.patches import torch_data
from shim.sampling import sharding

# poptorch does what these ask, so our engine underneath must not do it again.
_LEFT_TO_POPTORCH = Options(
    backend="cpu",
    mode="sync",
    num_workers=None,
    partition=False,
    device_iterations=1,
    replication_factor=1,
    gradient_accumulation=1,
)


class Poptorch(framework.Framework):
    def before_takeover(
        self, loader: DataLoader[Any], settings: OptionsWithRole
    ) -> OptionsWithRole | None:
        if ipu.is_poptorch(loader, "DataLoader"):
            if not subclass.is_generated(type(loader)):
                raise TakeoverError("a poptorch.DataLoader applies its own options")
            return settings
        if registry.type_of(settings.options) is not BackendType.IPU:
            return settings
        _rebuild(loader, settings)
        return None


def _rebuild(loader: Any, settings: OptionsWithRole) -> None:
    """Run poptorch's constructor on `loader`. Its call to torch's reaches ours on the way."""
    from shim.integrations.poptorch_loader import IpuDataLoader

    cls = type(loader)
    before = dict(vars(loader))
    for name, (user_value, _) in getattr(before.get(RUNTIME), "changed", {}).items():
        torch_data.overwrite(loader, **{name: user_value})
    try:
        arguments = _arguments(loader, settings.resolved())
        policy = settings.options.last_batch
        below = _LEFT_TO_POPTORCH.replace(last_batch=policy if policy == "pad" else None)
        own = [base for base in bases_of(cls) if base is not DeviceDataLoader]
        bases = (*own, IpuDataLoader, DeviceDataLoader)
        torch_data.become(
            loader,
            subclass.subclass_for(bases, settings.merged_with(OptionsWithRole(below, False))),
        )
        torch_data.reset(loader)
        vars(loader).pop(RUNTIME, None)
        IpuDataLoader.__init__(loader, **arguments)
        loader.__shim_init__()
    except BaseException:
        torch_data.become(loader, cls)
        vars(loader).clear()
        vars(loader).update(before)
        raise


def _arguments(loader: Any, options: Options) -> dict[str, Any]:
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
        "mode": getattr(poptorch.DataLoaderMode, ipu.MODES[options.mode]),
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
    elif ipu.is_poptorch(options.vendor, "Options"):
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


framework.register(Poptorch())
