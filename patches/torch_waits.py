"""Timing the loops over loaders that are not taken over. torch >= 2.4."""

import time
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader

from shim.patches.hooks import Hook

# It is given the seconds that `next` took, those since the last call ended, and if a batch came.
Listener = Callable[[float, float, bool], None]
_RETURNED_AT = "_shim_returned_at"
# An iterator does not know its loader, but has the same sampler. The keys are those samplers' ids.
_listeners: dict[int, Listener] = {}


def _next(wrapped: Callable[..., Any], iterator: Any, args: Any, kwargs: Any) -> Any:
    listener = _listeners.get(id(getattr(iterator, "_index_sampler", None)))
    if listener is None:
        return wrapped(*args, **kwargs)
    started, has_batch = time.perf_counter(), False
    try:
        batch, has_batch = wrapped(*args, **kwargs), True
    finally:
        now = time.perf_counter()
        listener(now - started, now - (vars(iterator).get(_RETURNED_AT) or started), has_batch)
        vars(iterator)[_RETURNED_AT] = now if has_batch else None
    return batch


hook = Hook(dataloader._BaseDataLoaderIter, "__next__", _next)


def listen(loader: Any, listener: Listener) -> None:
    """It is called while the `hook` is installed."""
    sampler = getattr(loader, "_index_sampler", None)
    if sampler is not None:
        _listeners[id(sampler)] = listener
        weakref.finalize(loader, _listeners.pop, id(sampler), None)
