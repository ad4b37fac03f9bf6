"""The state of a map-style dataset in one worker.

Note [A worker's state of the dataset]
Taking the dataset's own state can cost more than making a batch. So a worker takes one after its
first task of an epoch, and then as often as fits in a small share of its time. The training process
keeps the latest, with the tasks that the worker has done since. A new worker loads that state and
does those tasks again, after a resume as after a death. Without a seed they would make other draws,
so every state is taken.
"""

import time
from array import array
from typing import Any, NamedTuple

import torch

from shim.memory.serialization import dumps
from shim.sampling.plan import BatchTask

# States that nobody has asked for take one part in this many of a worker's time.
_PERIOD = 25


class WorkerState(NamedTuple):
    snapshot: bytes  # This is the dataset's own state, pickled.
    epoch: int = 0  # The tasks `since` then were of this seeded epoch.
    since: tuple[BatchTask, ...] = ()
    # It was taken after the `set_epoch` of the epoch under way, which must not be repeated on it.
    is_of_this_epoch: bool = False


WorkerStates = tuple[WorkerState | None, ...]


class Snapshotter:
    """Takes the states of one worker's dataset, for one epoch."""

    def __init__(self, dataset: Any, epoch: int, takes_every_state: bool) -> None:
        self._dataset = dataset
        self._epoch = epoch
        self._takes_every_state = takes_every_state
        self._due = float("-inf")

    def after(self, task: BatchTask) -> WorkerState | None:
        """Return the state, or None if it is not due."""
        started = time.perf_counter()
        if started < self._due and not self._takes_every_state and _can_be_stored(task.indices):
            return None
        try:
            return WorkerState(
                dumps(self._dataset.state_dict()), self._epoch, is_of_this_epoch=True
            )
        finally:
            self._due = started + (time.perf_counter() - started) * _PERIOD


def _can_be_stored(indices: object) -> bool:
    """A loader's state holds only plain values."""
    if type(indices) is list:
        return all(type(index) in (int, str) for index in indices)
    return type(indices) in (array, int, str)


def advanced(
    before: WorkerState | None, task: BatchTask, sent: WorkerState | None
) -> WorkerState | None:
    """Return a worker's state after one more task, with whose result it `sent` a new one or not."""
    if sent is not None or before is None:
        return sent
    return before._replace(since=(*before.since, task))


def for_next_epoch(state: WorkerState | None) -> WorkerState | None:
    return None if state is None else state._replace(is_of_this_epoch=False)


def has_state_methods(part: object) -> bool:
    return hasattr(type(part), "state_dict") and hasattr(type(part), "load_state_dict")


def has_state_to_save(dataset: object) -> bool:
    """An nn.Module is left out: its state_dict holds weights, which are the trainer's to save."""
    return has_state_methods(dataset) and not isinstance(dataset, torch.nn.Module)
