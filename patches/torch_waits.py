"""Timing the loops over loaders that are not taken over. torch >= 2.4."""

import time
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader

from shim.patches.hooks import Args, Hook, Kwargs

# A listener is given the seconds that `next` took, the seconds since the previous call ended, and
# whether a batch came.
Listener = Callable[[float, float, bool], None]
_RETURNED_AT = "_shim_returned_at"
# An iterator does not know its loader, but has the same sampler. The keys are those samplers' ids.
_listeners: dict[int, Listener] = {}


def _next(wrapped: Callable[..., Any], iterator: Any, args: Args, kwargs: Kwargs) -> Any:
    listener = _listeners.get(id(getattr(iterator, "_index_sampler", None)))
    if listener is None:
        return wrapped(*args, **kwargs)
    started = time.perf_counter()
    has_batch = False
    try:
        batch = wrapped(*args, **kwargs)
        has_batch = True
    finally:
        now = time.perf_counter()
        previous_end = vars(iterator).get(_RETURNED_AT) or started
        listener(now - started, now - previous_end, has_batch)
        vars(iterator)[_RETURNED_AT] = now if has_batch else None
    return batch


hook = Hook(dataloader._BaseDataLoaderIter, "__next__", _next)


def listen(loader: object, listener: Listener) -> None:
    """Have `listener` called for each of the loader's batches, while `hook` is installed."""
    sampler = getattr(loader, "_index_sampler", None)
    if sampler is not None:
        _listeners[id(sampler)] = listener
        weakref.finalize(loader, _listeners.pop, id(sampler), None)
