"""What a stream's own state carries from one pass to the next, and into a loader's state."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

from shim.engines.streams.inline import Snapshots
from shim.engines.streams.tasks import StreamTasks
from shim.fetch import stream_state
from shim.fetch.stream_state import ReaderState, StreamState
from shim.loader.spec import LoaderSpec
from shim.patches import hf_datasets
from shim.sampling.position import Position


class StreamPasses:
    """One loader's. A map-style loader's stays empty."""

    def __init__(self) -> None:
        self.tasks: StreamTasks | None = None  # Those of the latest pass.
        self.is_sharded: bool | None = None  # None until a partitioned stream has been read.
        self.saves_states = False
        self._is_later_pass = False

    def _may_ask(self, spec: LoaderSpec) -> bool:
        """torch never takes a dataset's state, so there has to be a sign that it will be wanted."""
        return self.saves_states or spec.options.seed is not None

    def _carried(self, spec: LoaderSpec) -> StreamTasks | None:
        """The latest pass, if the next one may depend on it."""
        is_alike = self.tasks is not None and len(self.tasks.readers) == (spec.num_workers or 1)
        # A Hugging Face stream keeps nothing between passes.
        carries = is_alike and spec.keeps_dataset and not hf_datasets.is_stream(spec.dataset)
        return self.tasks if carries else None

    def begin(self, start: Position, spec: LoaderSpec) -> Position:
        """Make the next pass's tasks. Return `start` with the state that they start from."""
        last, tasks = self._carried(spec), _tasks_at(start)
        if tasks is None:
            state, to_load = StreamState((ReaderState(),) * (spec.num_workers or 1)), set[int]()
            if last is not None and not start.is_mid_epoch:  # A replay takes the dataset as it is.
                state, to_load = last.next_start(self._may_ask(spec))
            tasks = StreamTasks(state, to_load)
            start = dataclasses.replace(start, stream=stream_state.stored(state))
        if self.tasks is not None:
            self.tasks.take_snapshot = None  # This lets go of the last pass before the next starts.
        self.tasks, self._is_later_pass = tasks, last is not None
        return start

    def when_to_snapshot(self, spec: LoaderSpec, start: Position) -> Snapshots:
        if spec.adapter.snapshots is not Snapshots.WHEN_ASKED:
            return spec.adapter.snapshots
        is_unknown = self._is_later_pass and start.stream is None and self._may_ask(spec)
        return Snapshots.FIRST if is_unknown else Snapshots.WHEN_ASKED

    def state_store(self) -> Callable[[StreamState | None], dict[str, Any] | None] | None:
        return functools.partial(_stored, self.tasks, self._is_later_pass) if self.tasks else None

    def next_start(self, spec: LoaderSpec) -> dict[str, Any] | None:
        """For a state that is saved between passes."""
        last = self._carried(spec)
        return stream_state.stored(last.next_start(may_ask=True)[0]) if last else None

    def load(self, position: Position) -> None:
        self.tasks = None if position.is_mid_epoch else _tasks_at(position)
        self.saves_states = True


def _tasks_at(position: Position) -> StreamTasks | None:
    if position.stream is None:
        return None
    state = stream_state.opened(position.stream)
    return StreamTasks(state, range(len(state.readers)))


def _stored(
    tasks: StreamTasks, is_later_pass: bool, state: StreamState | None
) -> dict[str, Any] | None:
    """`state` as a loader's state holds it, with the freshest snapshot that can be had."""
    found = state and stream_state.stored(tasks.refreshed(state))
    if found is None and is_later_pass and tasks.take_snapshot is not None:
        warnings.warn(
            "The stream's own state cannot be taken at this moment, so a resume will read this "
            "epoch again, on a dataset that has not been through the earlier ones. If those "
            "change its rows, pass a seed, or call state_dict() once before training.",
            stacklevel=7,
        )
    return found or None
