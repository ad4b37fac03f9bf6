"""What a fetcher is doing, and how a message says so."""

from typing import Any

# A worker's step is one of these, or else the place in its task of the sample that it is loading.
NOT_STARTED, STARTING, IDLE, READING, COLLATING, SENDING = range(-6, 0)
_DOING = {
    NOT_STARTED: "starting",
    STARTING: "starting its epoch, in worker_init_fn or the dataset",
    READING: "loading {}",
    COLLATING: "collating {}",
    SENDING: "sending {}",
}


def sample_name(index: Any) -> str:
    return f"the sample at index {index!r}"


def samples_name(indices: Any) -> str:
    indices = indices.tolist() if hasattr(indices, "tolist") else list(indices)
    shown = ", ".join(map(repr, indices[:32]))
    return (
        f"the samples at indices [{shown}{f', and {len(indices) - 32} more' * (len(indices) > 32)}]"
    )


def activity(step: int, indices: Any, what: str) -> str:
    """Put a step into words, for a task that has these `indices` and is called `what`."""
    if step >= 0 and indices is not None and step < len(indices):
        return f"loading {sample_name(list(indices)[step])}"
    return _DOING.get(step, "waiting for a job").format(what)
