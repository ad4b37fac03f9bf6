"""What a stream's own state carries from one pass to the next, and into a loader's state."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

from shim.engines.streams.inline import Snapshots
from shim.engines.streams.tasks import StreamTasks
from shim.fetch import stream_state
from shim.fetch.iterable import has_complete_state, has_state_methods
from shim.fetch.stream_state import ReaderState, Snapshot, StreamState
from shim.loader.spec import LoaderSpec
from shim.memory.serialization import dumps
from shim.patches import hf_datasets
from shim.sampling.position import Position

StoreStream = Callable[[StreamState | None], dict[str, Any] | None]


class StreamPasses:
    """One loader's. A map-style loader's stays empty."""

    def __init__(self) -> None:
        self.tasks: StreamTasks | None = None  # Those of the latest pass.
        self.is_sharded: bool | None = None  # None until a partitioned stream has been read.
        self.saves_states = False
        self._is_later_pass = False  # The latest began on a dataset that had been read.

    def may_ask(self, spec: LoaderSpec) -> bool:
        """torch never takes a dataset's state, so there has to be a sign that it will be wanted."""
        return self.saves_states or spec.options.seed is not None

    def _carried(self, spec: LoaderSpec) -> StreamTasks | None:
        """The latest pass, if the next one may depend on it."""
        is_alike = self.tasks is not None and len(self.tasks.readers) == (spec.num_workers or 1)
        # A Hugging Face stream keeps nothing between passes.
        carries = is_alike and spec.keeps_dataset and not hf_datasets.is_stream(spec.dataset)
        return self.tasks if carries else None

    @property
    def _has_read(self) -> bool:
        readers = self.tasks.readers if self.tasks else ()
        return self._is_later_pass or sum(reader.taken for reader in readers) > 0

    def begin(self, start: Position, spec: LoaderSpec) -> Position:
        """Make the next pass's tasks. Return `start` with the state that they start from."""
        last, tasks = self._carried(spec), _tasks_at(start)
        if tasks is None:
            state, to_load = StreamState((ReaderState(),) * (spec.num_workers or 1)), set[int]()
            if last is not None and not start.is_mid_epoch:  # A replay takes the dataset as it is.
                state, to_load = last.next_start(self.may_ask(spec))
            tasks = StreamTasks(state, to_load)
            start = dataclasses.replace(start, stream=stream_state.stored(state))
        if self.tasks is not None:
            self.tasks.take_snapshot = None  # This lets go of the last pass before the next starts.
        self.tasks, self._is_later_pass = tasks, last is not None and self._has_read
        return start

    def when_to_snapshot(self, spec: LoaderSpec, start: Position) -> Snapshots:
        if spec.adapter.snapshots is not Snapshots.WHEN_ASKED:
            return spec.adapter.snapshots
        is_unknown = self._is_later_pass and start.stream is None and self.may_ask(spec)
        return Snapshots.FIRST if is_unknown else Snapshots.WHEN_ASKED

    def state_store(self, spec: LoaderSpec) -> StoreStream | None:
        is_needed = self._is_later_pass and _needs_snapshots(spec)
        return functools.partial(_stored, self.tasks, is_needed) if self.tasks else None

    def next_start(self, spec: LoaderSpec) -> dict[str, Any] | None:
        """For a state that is saved between passes."""
        if self.tasks is None and not spec.num_workers and _needs_snapshots(spec):
            with contextlib.suppress(Exception):  # It may have no state until it is iterated.
                first = Snapshot(dumps(spec.dataset.state_dict()), is_final=True)
                self.tasks = StreamTasks(StreamState((ReaderState(snapshot=first),)))
        if (last := self._carried(spec)) is None:
            return None
        state, _ = last.next_start(may_ask=True)
        return _stored(StreamTasks(state), self._has_read and _needs_snapshots(spec), state)

    def load(self, position: Position, spec: LoaderSpec) -> None:
        is_used = self._has_read and not spec.num_workers and _needs_snapshots(spec)
        if is_used and position.stream is None:
            warnings.warn(
                "This state has none of the stream's own, and the dataset has been read since. If "
                "that changes its rows, load the state into a loader over a new dataset.",
                stacklevel=5,
            )
        self.tasks, self._is_later_pass, self.saves_states = _tasks_at(position), False, True


def _needs_snapshots(spec: LoaderSpec) -> bool:
    """Whether the dataset may carry a state of its own from pass to pass."""
    is_stateful = spec.is_stream and has_state_methods(spec.dataset)
    return (
        is_stateful and not hf_datasets.is_stream(spec.dataset) and has_complete_state(spec.dataset)
    )


def _tasks_at(position: Position) -> StreamTasks | None:
    if position.stream is None:
        return None
    state = stream_state.opened(position.stream)
    return StreamTasks(state, range(len(state.readers)))


def _stored(
    tasks: StreamTasks, is_needed: bool, state: StreamState | None
) -> dict[str, Any] | None:
    """`state` as a loader's state holds it, with the freshest snapshot that can be had."""
    state = tasks.refreshed(state) if state else tasks.start
    if is_needed and not all(reader.snapshot or not reader.active for reader in state.readers):
        warnings.warn(
            "The stream's own state cannot be taken at this moment, so a resume will read this "
            "epoch again, on a dataset that has not been through the earlier ones. If those "
            "change its rows, pass a seed, or call state_dict() once before training.",
            stacklevel=7,
        )
    return stream_state.stored(state)
