"""What the training process and a worker send each other.

Note [Worker protocol]
The training process sends `StartEpoch`, then a `RunTask` for each batch. The worker answers every
task, in order, with a `FetchResult`. Its value is the batch's parts, or an `ExceptionWrapper`. If
the batch does not fit its block, the worker first sends `NeedBlock` and waits for `UseBlock`, which
names a larger block, or none: then the bytes go through the socket. A worker exits when its socket
closes.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from shim.engines.streams.replay import ReplayLog
from shim.fetch.config import FetchConfig
from shim.fetch.stream_state import ReaderState
from shim.fetch.worker_state import WorkerStates
from shim.sampling.plan import BatchTask
from shim.sampling.seeds import EpochSeed
from shim.sampling.sharding import Shard

Extent = tuple[int, int]  # A block's offset and size.


class ProcessContext(Protocol):
    """multiprocessing itself, or one of its contexts."""

    Process: Callable[..., Any]

    def get_start_method(self, allow_none: bool = False) -> str: ...


@dataclasses.dataclass(frozen=True)
class WorkerConfig:
    """What all the workers of a loader are given when they start."""

    fetch: FetchConfig
    init_fn: Callable[[int], None] | None
    is_tuned: bool  # The dataset may have been written for no workers.
    count: int = 0
    base_seed: int = 0


class StartEpoch(NamedTuple):
    seed: EpochSeed | None
    worker_epoch: int | None  # The epoch to pass to the dataset's set_epoch, if any.
    # These are for a stream.
    starts: list[ReaderState] | None = None  # There is one for each worker.
    shard: Shard | None = None  # The tasks that led to those starts had this shard.
    log: ReplayLog | None = None  # It is the log of the dead worker that this one replaces.
    seeds_stages: bool = True  # Persistent workers keep their config, so this comes each epoch.
    # And these for a map-style dataset.
    cache_version: int | None = None  # See `LoaderCache`.
    dataset_states: WorkerStates = ()  # Each worker is to load its own.


class RunTask(NamedTuple):
    task: BatchTask
    block: Extent | None
    has_audit_failed: bool  # Another worker's, perhaps. See Note [Audits].


class NeedBlock(NamedTuple):
    size: int


class UseBlock(NamedTuple):
    block: Extent | None
