"""What a fetcher is doing, and how a message says so."""

from collections.abc import Iterable
from typing import Any, Protocol

# A fetcher's phase is one of these, or else the place in its task of the sample that it is loading.
NOT_STARTED, STARTING, IDLE, READING, COLLATING, SENDING = range(-6, 0)
_DOING = {
    NOT_STARTED: "starting",
    STARTING: "starting its epoch, in worker_init_fn or the dataset",
    READING: "loading {}",
    COLLATING: "collating {}",
    SENDING: "sending {}",
}
_MAX_INDICES_SHOWN = 32


class Cell(Protocol):
    """Holds a fetcher's phase as item 0. A worker's cell is in shared memory."""

    def __getitem__(self, index: int, /) -> int: ...

    def __setitem__(self, index: int, phase: int, /) -> None: ...


def sample_name(index: object) -> str:
    return f"the sample at index {index!r}"


def samples_name(indices: Iterable[Any]) -> str:
    indices = indices.tolist() if hasattr(indices, "tolist") else list(indices)
    shown = ", ".join(map(repr, indices[:_MAX_INDICES_SHOWN]))
    if len(indices) > _MAX_INDICES_SHOWN:
        shown += f", and {len(indices) - _MAX_INDICES_SHOWN} more"
    return f"the samples at indices [{shown}]"


def activity(phase: int, indices: Any, what: str) -> str:
    """Put a phase into words, for a task that has these `indices` and is called `what`."""
    if phase >= 0 and indices is not None and phase < len(indices):
        return f"loading {sample_name(list(indices)[phase])}"
    return _DOING.get(phase, "waiting for a task").format(what)
