"""What the ranks of a partitioned loader tell each other."""

import collections
import contextlib
import datetime
import os
import pickle
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from shim.batches.padding import blanked
from shim.batches.walk import map_leaves
from shim.engines.base import NOT_READY, Source, Stage
from shim.errors import LoadingError, OptionsError
from shim.fetch.result import FetchResult, ResultKind
from shim.memory.serialization import dumps
from shim.options import LastBatch
from shim.patches import torch_distributed
from shim.sampling import plan, sharding

_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_times_used: collections.Counter[str] = collections.Counter()
# A rank that never joins must end in an error. torch's default for NCCL is the same.
_PATIENCE = datetime.timedelta(minutes=10)
# A rank may fall this many batches behind another that has the same shard.
_KEPT_STEPS = 4096


def _name_in_the_store(key: str) -> str:
    _times_used[key] += 1  # One line may build many loaders, each with a seed of its own.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return f"dataloader-shim/{attempt}/{key}/{_times_used[key]}"


def check_same_order(key: str, first_units: object) -> None:
    """Raise if another rank has begun this epoch with another order. This waits for nobody."""
    name = _name_in_the_store(key)
    ours = plan.digest(first_units)
    if torch_distributed.first_value(name, ours) != ours:
        raise OptionsError(
            "partition=True, but the processes have shuffled this epoch differently, so their "
            "shards would overlap. Give them all the same seed: draws differ by rank anyway. "
            "They must also build their partitioned loaders in the same order."
        )


def check_same_options(key: str, ours: str) -> None:
    """Raise if another rank's loader of this name has other options. This waits for nobody."""
    theirs = torch_distributed.first_value(_name_in_the_store(f"options/{key}"), ours)
    if theirs != ours:
        raise OptionsError(
            f"This rank's loader has {ours}, but another rank's has {theirs}. They would take "
            "different numbers of steps, and hang. Give every rank the same options."
        )


class Peers(Protocol):
    """The ranks that have the shards of one stream. Each method gives a value for each shard."""

    def gather(self, value: object) -> list[Any]: ...

    def gather_flags(self, flag: bool) -> list[Any]: ...


def peers_of(shard: sharding.Shard, key: str) -> Peers | None:
    """Return None if the other shards are not in this process group. `key` names the epoch."""
    group = sharding.process_group()
    if shard.world == 1 or group is None or group.world % shard.world:
        return None
    return _World() if shard == group else _Subgroup(shard, _name_in_the_store(f"stream/{key}"))


@contextlib.contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LoadingError(
            "Another rank has stopped reading this partitioned stream. All ranks must iterate "
            "over it together."
        ) from error


class _World:
    @property
    def _group(self) -> Any:
        # Our own, on the host: it neither waits for the GPU nor mixes with DDP's collectives.
        world = dist.group.WORLD
        if world not in _groups:
            _groups[world] = dist.new_group(backend="gloo", timeout=_PATIENCE)
        return _groups[world]

    def gather(self, value: object) -> list[Any]:
        values: list[object] = [None] * dist.get_world_size()
        with _together():
            dist.all_gather_object(values, value, self._group)
        return values

    def gather_flags(self, flag: bool) -> list[Any]:
        flags = torch.zeros(dist.get_world_size(), dtype=torch.uint8, device="cpu")
        flags[dist.get_rank()] = flag
        with _together():
            dist.all_reduce(flags, group=self._group)
        return flags.tolist()


class _Subgroup:
    """Several ranks have each shard, and any of them speaks for it, through the store.

    A collective would need them all, and a pipeline's middle stages read no data.
    """

    def __init__(self, shard: sharding.Shard, name: str) -> None:
        self._shard = shard
        self._name = name
        self._step = 0

    def gather(self, value: object) -> list[Any]:
        store = torch_distributed.store()
        (rank, world) = self._shard
        keys = [f"{self._name}/{self._step}/{each}" for each in range(world)]
        with _together():
            store.set(keys[rank], dumps(value))
            store.wait(keys, _PATIENCE)
            values = list(map(pickle.loads, store.multi_get(keys)))
            if self._step >= _KEPT_STEPS:
                store.delete_key(f"{self._name}/{self._step - _KEPT_STEPS}/{rank}")
        self._step += 1
        return values

    def gather_flags(self, flag: bool) -> list[Any]:
        return self.gather(flag)


class Agreement(NamedTuple):
    """How the ranks that read one stream each agree on its end."""

    peers: Peers
    # This rank makes so many batches again for a resume, while another goes on from a snapshot.
    steps_alone: int = 0


class PartitionedStream(Stage):
    """Settles, at the first batch, whether the ranks read one stream or one each.

    `decide` returns an agreement if it is one each. Only then can their lengths differ, and they
    agree on the end batch by batch.
    """

    def __init__(
        self,
        source: Source,
        decide: Callable[[], Agreement | None],
        policy: LastBatch,
        mask_key: str | None,
        reporter: plan.DropReporter,
    ) -> None:
        super().__init__(source)
        self._decide = decide
        self._policy = policy
        self._mask_key = mask_key
        self._reporter = reporter
        self._is_decided = False
        self._peers: Peers | None = None
        self._last: FetchResult | None = None
        self._is_first = True
        self._steps_alone = 0

    def take(self, wait: bool = True) -> FetchResult:
        if not wait and (self._peers or not self._is_decided):
            return NOT_READY
        if not self._is_decided:
            if (agreement := self._decide()) is not None:
                self._peers, self._steps_alone = agreement
            self._is_decided = True
        result = self._source.take(wait)
        if self._peers is None or result.kind is ResultKind.EMPTY:
            return result
        if self._policy is LastBatch.PAD and result.kind is ResultKind.BATCH:
            rows = result.rows + result.padded
            self._last = FetchResult(ResultKind.BATCH, _copy(result.value), 0, rows)
        if self._steps_alone > 0:
            self._steps_alone -= 1
            # The batch is thrown away. If this stream has ended, the step was one of filler.
            return FetchResult(ResultKind.BATCH) if result.kind is ResultKind.END else result
        return self._agree(self._peers, result)

    def _agree(self, peers: Peers, result: FetchResult) -> FetchResult:
        flags = peers.gather_flags(result.kind is not ResultKind.END)
        is_first = self._is_first
        self._is_first = False
        if all(flags) or not any(flags):
            return result
        if self._policy is LastBatch.PAD:
            if is_first:  # A rank with no rows at all has to borrow its filler.
                lent = peers.gather(self._last)
                self._last = self._last or lent[flags.index(1)]
            return self._filler() if result.kind is ResultKind.END else result
        self._peers = None
        if self._policy is LastBatch.KEEP:
            self._reporter.notify(sharding.uneven_notice(len(flags)))
            return result
        self._reporter.drop(result.rows, of_any_rank=1)
        if result.kind is not ResultKind.END:
            self._reporter.notify(
                "Another rank's stream has ended, so under last_batch='drop' the rest of this one "
                "is left unread, and uncounted. Use last_batch='pad' to keep every row."
            )
        self.close()
        return FetchResult(ResultKind.END)

    def _filler(self) -> FetchResult:
        if self._last is None:
            raise LoadingError("This rank's stream has no batch to pad with: the first one failed.")
        batch = _copy(self._last.value)
        if self._mask_key is not None:
            batch = blanked(batch, self._mask_key)
        return FetchResult(ResultKind.BATCH, batch, 0, self._last.padded)


def _copy(batch: object) -> Any:
    """New containers, since the caller may pop from the ones that it was given."""
    return map_leaves(lambda leaf: leaf, batch)
