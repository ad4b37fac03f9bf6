"""Lightning's loops. lightning or pytorch_lightning >= 2.2, < 3."""

import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from shim.patches import callers, versions


class Reader(NamedTuple):
    """A Lightning Trainer that is starting an epoch of a training loader."""

    trainer: Any
    # A checkpoint from the end of an epoch is resumed without the loader's state.
    epoch: int
    # How many batches it has in hand: it reads one ahead from a loader that has no length.
    lag: Callable[[], int]


def reader() -> Reader | None:
    for package in ("lightning", "pytorch_lightning"):
        if package not in sys.modules:
            continue
        fetcher = None
        for frame in callers.calls_to(("__iter__", "__next__", "setup_data", "run"), package):
            owner: Any = callers.first_argument(frame)
            if hasattr(owner, "fetched"):
                fetcher = owner
            elif fetcher is not None and hasattr(owner, "trainer"):
                versions.require(package, (2, 2), 3)
                loop = owner.trainer.fit_loop
                epoch = loop.epoch_progress.current.processed
                return (
                    Reader(owner.trainer, epoch, _lag(fetcher))
                    if loop._data_fetcher is fetcher
                    else None
                )
    return None


def _lag(fetcher: Any) -> Callable[[], int]:
    watched = weakref.ref(fetcher)
    return lambda: len(getattr(watched(), "batches", ()))


def is_sampler_wrapper(sampler: object) -> bool:
    """Whether this deals a sampler's indices out just as DistributedSampler does a dataset's."""
    cls = type(sampler)
    return cls.__name__ == "DistributedSamplerWrapper" and cls.__module__.startswith("lightning")
