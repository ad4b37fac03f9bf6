"""Giving a new loader its series: the epochs that it goes on from, and its seed's substream."""

import weakref
from collections.abc import Hashable
from typing import Any

from shim.loader import subclass
from shim.loader.runtime import Runtime
from shim.patches import accelerate, torch_data
from shim.sampling import epochs, samplers, sharding
from shim.sampling.series import Group, Ledger, Order, Series

# Lightning copies a loader by calling its class. These keys, the ids of a class and a dataset, are
# all that such a copy has in common with its source.
_sources: weakref.WeakValueDictionary[tuple[int, int], Series] = weakref.WeakValueDictionary()


def start(loader: Any, runtime: Runtime) -> None:
    """For any new loader, before its class is changed. It may be a copy."""
    clock = runtime.clock
    clock.substream = subclass.substream_of(type(loader))
    if (source := _sources.get((id(type(loader)), id(loader.dataset)))) is not None:
        clock.series.origin = source


def join(
    loader: Any, runtime: Runtime, ledger: Ledger, name: str, source: Runtime | None, is_new: bool
) -> Hashable:
    """For a loader that is built in a scope. Return its place, which its successors share.

    `is_new` is False if it has brought a seed along, and so is not numbered by the scope.
    """
    sampler, options, clock = torch_data.index_sampler(loader), runtime.options, runtime.clock
    sharders = list(filter(sharding.declared_share, epochs.listeners(sampler, None)))
    if sharders and options.seed is not None:
        clock.listen(sharders)
    group = Group(_order_of(sampler), _share_of(loader, runtime))
    # One helper often builds both the training and the evaluation loader.
    place = (runtime.site, name, samplers.is_sequential(sampler), group.share)
    # One rank's look at the dataset must not put it an epoch ahead of the others.
    is_sharded = sharders or options.partition or group.share.world > 1
    origin = clock.series.origin if source is None else source.clock.series
    series = ledger.join(place, None if is_sharded else loader.dataset, group, origin)
    if source is not None:
        clock.substream, is_new = source.clock.substream, source.clock.is_numbered
    clock.join(series, group if is_new and options.seed is not None else None)

    bases, settings, _ = subclass.arguments_of(type(loader))
    torch_data.become(loader, subclass.variant(bases, settings, clock.substream))
    _sources[id(type(loader)), id(loader.dataset)] = series
    return place


def _order_of(sampler: Any) -> Order:
    if samplers.is_shuffled(sampler):
        return Order.SHUFFLED
    return Order.SEQUENTIAL if samplers.is_sequential(sampler) else Order.UNKNOWN


def _share_of(loader: Any, runtime: Runtime) -> sharding.Share:
    given = sharding.samplers_share(torch_data.index_sampler(loader))
    if accelerate.is_stream_shard(loader.dataset):
        given = sharding.declared_share(loader.dataset)
    options = runtime.options
    if given is None and options.partition:
        # A size of 0 stands for the process group's, which may not have been started yet.
        given = sharding.Share(options.process_id or 0, options.num_processes or 0)
    return given or sharding.ALONE
