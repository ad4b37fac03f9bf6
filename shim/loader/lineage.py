"""Giving a new loader its series: the epochs that it goes on from, and its seed's substream."""

import weakref
from collections.abc import Hashable
from typing import Any

from torch.utils.data import DataLoader

from shim.loader import subclass
from shim.loader.runtime import Runtime
from shim.patches import torch_data
from shim.sampling import epochs, samplers, sharding
from shim.sampling.series import Group, Order, ScopeEpochs, Series
from shim.sampling.traits import traits_of

# Lightning copies a loader by calling its class. These keys, the ids of a class and a dataset, are
# all that such a copy has in common with its source.
_sources: weakref.WeakValueDictionary[tuple[int, int], Series] = weakref.WeakValueDictionary()


def start(loader: DataLoader[Any], runtime: Runtime) -> None:
    """Note what a new loader may be a copy of. Its class has not been changed yet."""
    runtime.numbering.set_substream(subclass.substream_of(type(loader)))
    if (source := _sources.get((id(type(loader)), id(loader.dataset)))) is not None:
        runtime.numbering.series.origin = source


def join(
    loader: DataLoader[Any],
    runtime: Runtime,
    scope_epochs: ScopeEpochs,
    name: str,
    source: Runtime | None,
    is_new: bool,
) -> Hashable:
    """Give a loader its place in a scope. Return its key, which its successors share.

    `is_new` is False if it has brought a seed along, and so is not numbered by the scope.
    """
    sampler = torch_data.index_sampler(loader)
    options = runtime.options
    numbering = runtime.numbering
    is_seeded = options.seed is not None
    sharders = list(filter(sharding.declared_shard, epochs.epoch_targets(sampler, None)))
    group = Group(_order_of(sampler), _shard_of(loader, runtime))
    # One helper often builds both the training and the evaluation loader.
    key = (runtime.site, name, samplers.is_sequential(sampler), group.shard)
    # One rank's look at the dataset must not put it an epoch ahead of the others.
    is_sharded = sharders or options.partition or group.shard.world > 1
    origin = numbering.series.origin if source is None else source.numbering.series
    series = scope_epochs.join(key, None if is_sharded else loader.dataset, group, origin)
    if source is not None:
        numbering.set_substream(source.numbering.substream)
        is_new = source.numbering.is_numbered
    numbering.join(series, group if is_new and is_seeded else None)
    runtime.tracker.join_series(series.next_epoch, sharders if is_seeded else [])

    bases, settings, _ = subclass.arguments_of(type(loader))
    torch_data.become(loader, subclass.subclass_for(bases, settings, numbering.substream))
    _sources[id(type(loader)), id(loader.dataset)] = series
    return key


def _order_of(sampler: object) -> Order:
    if samplers.is_shuffled(sampler):
        return Order.SHUFFLED
    return Order.SEQUENTIAL if samplers.is_sequential(sampler) else Order.UNKNOWN


def _shard_of(loader: DataLoader[Any], runtime: Runtime) -> sharding.Shard:
    given = sharding.samplers_shard(torch_data.index_sampler(loader))
    if traits_of(loader.dataset).is_stream_shard:
        given = sharding.declared_shard(loader.dataset)
    options = runtime.options
    if given is None and options.partition:
        # A size of 0 stands for the process group's, which may not have been started yet.
        given = sharding.Shard(options.process_id or 0, options.num_processes or 0)
    return given or sharding.SINGLE_PROCESS
