"""What a stream's own state carries from one pass to the next, and into a loader's state."""

import warnings
from typing import Any

from shim.engines.streams.tasks import StreamTasks
from shim.fetch import stream_state
from shim.fetch.stream_state import ReaderState, StreamState
from shim.patches import hf_datasets
from shim.sampling.plan import Counter, DropReporter
from shim.sampling.position import Position


def carries_on(last: StreamTasks | None, loader: Any) -> bool:
    """Whether the next pass may depend on the `last`."""
    if last is None or len(last.places) != (loader.num_workers or 1):
        return False
    # New workers copy the dataset anew, and a Hugging Face stream keeps nothing between passes.
    is_same_copy = loader.persistent_workers or not loader.num_workers
    return bool(is_same_copy) and not hf_datasets.is_stream(loader.dataset)


def next_start(
    last: StreamTasks | None, loader: Any, may_ask: bool
) -> tuple[StreamState, set[int]]:
    """Where each reader starts the next pass, and which of them have yet to be put there."""
    if last is not None and carries_on(last, loader):
        return last.next_start(may_ask)
    return StreamState((ReaderState(),) * (loader.num_workers or 1)), set()


def book_at(position: Position, reporter: DropReporter | None = None) -> StreamTasks | None:
    """The books of a saved `position`, if it has a mark."""
    if position.stream is None:
        return None
    mark = stream_state.opened(position.stream)
    return StreamTasks(mark, range(len(mark.places)), reporter or Counter())


def stored(
    book: StreamTasks, is_later_pass: bool, mark: StreamState | None
) -> dict[str, Any] | None:
    """`mark` for a loader's state, with the freshest snapshot that can be had."""
    found = mark and stream_state.stored(book.refreshed(mark))
    if found is None and is_later_pass and book.take_snapshot is not None:
        warnings.warn(
            "The stream's own state cannot be taken at this moment, so a resume will read this "
            "epoch again, on a dataset that has not been through the earlier ones. If those "
            "change its rows, pass a seed, or call state_dict() once before training.",
            stacklevel=6,
        )
    return found or None
