"""What the ranks of a partitioned loader tell each other."""

import collections
import datetime
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from shim.batches.padding import blanked
from shim.batches.walk import map_leaves
from shim.engine.outcome import Kind, Outcome, Source, Stage
from shim.errors import LoadingError, OptionsError
from shim.options import LastBatch
from shim.patches import torch_distributed
from shim.sampling import partition, plan

_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_times_checked: collections.Counter[str] = collections.Counter()
# A rank that never joins must end in an error. torch's default for NCCL is the same.
_PATIENCE = datetime.timedelta(minutes=10)


def check_same_order(key: str, first_units: Any) -> None:
    """Raise if another rank has begun this epoch with another order. This waits for nobody."""
    _times_checked[key] += 1  # One line may build many loaders, each with a seed of its own.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    name, ours = f"dataloader-shim/{attempt}/{key}/{_times_checked[key]}", plan.digest(first_units)
    if torch_distributed.first_value(name, ours) != ours:
        raise OptionsError(
            "partition=True, but the processes have shuffled this epoch differently, so their "
            "shares would overlap. Give them all the same seed: draws differ by rank anyway. "
            "They must also build their partitioned loaders in the same order."
        )


def _group() -> Any:
    # Our own, on the host: it neither waits for the GPU nor mixes with DDP's collectives.
    world = dist.group.WORLD
    if world not in _groups:
        _groups[world] = dist.new_group(backend="gloo", timeout=_PATIENCE)
    return _groups[world]


def _together(collective: Callable[..., Any], *args: Any) -> None:
    try:
        collective(*args, group=_group())
    except RuntimeError as error:
        raise LoadingError(
            "Another rank has stopped reading this partitioned stream. All ranks must iterate "
            "over it together."
        ) from error


def all_equal(value: object) -> bool:
    values: list[object] = [None] * dist.get_world_size()
    _together(dist.all_gather_object, values, value)
    return all(each == value for each in values)


class PartitionedStream(Stage):
    """Settles, at the first batch, whether the ranks read one stream or one each.

    `decide` returns True for one each. Only then can their lengths differ, and they agree on the
    end batch by batch.
    """

    def __init__(
        self,
        source: Source,
        decide: Callable[[], bool],
        policy: LastBatch,
        mask_key: str | None,
        listener: plan.Listener,
    ) -> None:
        super().__init__(source)
        self._decide, self._policy, self._mask_key = decide, policy, mask_key
        self._listener = listener
        self._agreeing: bool | None = None
        self._last: Outcome | None = None
        self._is_first = True

    def take(self) -> Outcome:
        if self._agreeing is None:
            self._agreeing = self._decide()
        outcome = self._source.take()
        is_step = self._agreeing and outcome.kind is not Kind.EMPTY
        return self._agree(outcome) if is_step else outcome

    def take_if_ready(self) -> Outcome | None:
        return self._source.take_if_ready() if self._agreeing is False else None

    def _agree(self, outcome: Outcome) -> Outcome:
        has_more = torch.zeros(dist.get_world_size(), dtype=torch.uint8, device="cpu")
        has_more[dist.get_rank()] = outcome.kind is not Kind.END
        _together(dist.all_reduce, has_more)
        flags, is_first, self._is_first = has_more.tolist(), self._is_first, False
        if self._policy is LastBatch.PAD and outcome.kind is Kind.BATCH:
            self._last = Outcome(Kind.BATCH, _copy(outcome.value), 0, outcome.rows + outcome.padded)
        if all(flags) or not any(flags):
            return outcome
        if self._policy is LastBatch.PAD:
            if is_first:  # A rank with no rows at all has to borrow its filler.
                lent = [self._last]
                _together(dist.broadcast_object_list, lent, flags.index(1))
                self._last = self._last or lent[0]
            return self._filler() if outcome.kind is Kind.END else outcome
        self._agreeing = False
        if self._policy is LastBatch.KEEP:
            self._listener.notify(partition.uneven_notice(len(flags)))
            return outcome
        self._listener.drop(outcome.rows, of_any_rank=1)
        if outcome.kind is not Kind.END:
            self._listener.notify(
                "Another rank's stream has ended, so under last_batch='drop' the rest of this one "
                "is left unread, and uncounted. Use last_batch='pad' to keep every row."
            )
        self.close()
        return Outcome(Kind.END)

    def _filler(self) -> Outcome:
        if self._last is None:
            raise LoadingError("This rank's stream has no batch to pad with: the first one failed.")
        batch = _copy(self._last.value)
        if self._mask_key is not None:
            batch = blanked(batch, self._mask_key)
        return Outcome(Kind.BATCH, batch, 0, self._last.padded)


def _copy(batch: Any) -> Any:
    """New containers, since the caller may pop from the ones that it was given."""
    return map_leaves(lambda leaf: leaf, batch)
