"""What a stream's own state carries from one pass to the next, and into a loader's state."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

from shim import interrupts
from shim.engines.streams.inline import Snapshots
from shim.engines.streams.tasks import StreamTasks
from shim.fetch import stream_state
from shim.fetch.iterable import has_complete_state
from shim.fetch.result import state_error
from shim.fetch.stream_state import ReaderState, Snapshot, StreamState
from shim.fetch.worker_state import has_state_methods
from shim.loader.passes import Passes
from shim.loader.progress import StoreStream
from shim.loader.spec import LoaderSpec
from shim.memory.serialization import dumps
from shim.patches import hf_datasets
from shim.sampling.position import Position


class StreamPasses(Passes):
    def __init__(self) -> None:
        super().__init__()
        self.tasks: StreamTasks | None = None  # These are the tasks of the latest pass.
        self._is_later_pass = False  # The latest pass began on a dataset that had been read.

    def reset(self, position: Position, spec: LoaderSpec, set_epochs: Callable[[], None]) -> None:
        """The readers load their states when the pass starts."""
        is_used = self._has_read and not spec.num_workers and _needs_snapshots(spec)
        if is_used and position.stream is None:
            warnings.warn(
                "This state has none of the stream's own, and the dataset has been read since. If "
                "that changes its rows, load the state into a loader over a new dataset.",
                stacklevel=5,
            )
        tasks = _tasks_at(position)
        set_epochs()
        self.tasks = tasks
        self.saves_states = True
        self._is_later_pass = False
        self._load_base_seed(position, spec)

    def next(self, start: Position, spec: LoaderSpec) -> Position:
        if self.saves_states and not start.is_mid_epoch:
            # A state may be asked for before the first batch, when the pass has been started.
            self._keep_first_state(spec, errors=[])
        last = self._pass_that_carries_over(spec)
        tasks = _tasks_at(start)
        if tasks is None:
            # A replay takes the dataset as it is.
            if last is None or start.is_mid_epoch:
                tasks = StreamTasks(StreamState((ReaderState(),) * (spec.num_workers or 1)))
            else:
                tasks = StreamTasks(*last.next_start(self.may_take_states(spec)))
            start = dataclasses.replace(start, stream=stream_state.stored(tasks.start))
        if self.tasks is not None:
            self.tasks.take_snapshot = None  # This lets go of the last pass before the next starts.
        self._is_later_pass = last is not None and self._has_read
        self.tasks = tasks
        return start

    def get_state(self, position: Position, spec: LoaderSpec, is_between_epochs: bool) -> Position:
        errors: list[str] = []
        if is_between_epochs:
            self._keep_first_state(spec, errors)
            stream = self._stored_between_passes(spec)
            position = dataclasses.replace(self.with_base_seed(position), stream=stream)
        self._warn_of(errors if self.tasks is None else self.tasks.state_errors)
        return position

    def _keep_first_state(self, spec: LoaderSpec, errors: list[str]) -> None:
        """Take the state of a dataset that has not been read, as if a pass had just ended."""
        if self.tasks is not None or spec.num_workers or not _needs_snapshots(spec):
            return
        try:
            first = Snapshot(dumps(spec.dataset.state_dict()), is_final=True)
        except Exception as error:
            interrupts.pass_on()
            errors.append(state_error(spec.dataset, error))
            return
        self.tasks = StreamTasks(StreamState((ReaderState(snapshot=first),)))

    def _pass_that_carries_over(self, spec: LoaderSpec) -> StreamTasks | None:
        """Return the latest pass, if the next one may depend on it."""
        if self.tasks is None or len(self.tasks.readers) != (spec.num_workers or 1):
            return None
        # A Hugging Face stream keeps nothing between passes.
        carries = spec.keeps_dataset and not hf_datasets.is_stream(spec.dataset)
        return self.tasks if carries else None

    @property
    def _has_read(self) -> bool:
        readers = self.tasks.readers if self.tasks else ()
        return self._is_later_pass or any(reader.taken for reader in readers)

    def when_to_snapshot(self, spec: LoaderSpec, start: Position) -> Snapshots:
        if spec.adapter.snapshots is not Snapshots.WHEN_ASKED:
            return spec.adapter.snapshots
        is_unknown = self._is_later_pass and start.stream is None and self.may_take_states(spec)
        return Snapshots.FIRST if is_unknown else Snapshots.WHEN_ASKED

    def state_store(self, spec: LoaderSpec) -> StoreStream | None:
        is_needed = self._is_later_pass and _needs_snapshots(spec)
        return functools.partial(_stored, self.tasks, is_needed) if self.tasks else None

    def _stored_between_passes(self, spec: LoaderSpec) -> dict[str, Any] | None:
        if (last := self._pass_that_carries_over(spec)) is None:
            return None
        state, _ = last.next_start(may_ask=True)
        return _stored(StreamTasks(state), self._has_read and _needs_snapshots(spec), state)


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
