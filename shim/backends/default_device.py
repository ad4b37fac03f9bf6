"""The note on an error that batches on the default device may have caused.

Code that was written for torch's loader may expect its batches on the host.
"""

import time

import torch

from shim.errors import ShimError, annotate

_HEADING = "dataloader-shim delivers batches on the"
_UNRELATED = (ShimError, torch.cuda.OutOfMemoryError)
# For each type of accelerator that was chosen by default, this has the time at which an epoch last
# began on it.
_last_used: dict[str, float] = {}


def note_use(device: torch.device) -> None:
    """Record that an epoch begins now on `device`, which the user did not ask for."""
    if device.type != "cpu":
        _last_used[device.type] = time.monotonic()


def explain(error: object, since: float, way_out: str = 'pass backend="cpu"') -> None:
    """Add the note to `error`, if its message names a device that was chosen by default.

    Args:
        error: The exception. Anything else, such as None, is ignored.
        since: Only epochs that began at or after this `time.monotonic()` count.
        way_out: The words that tell the user how to keep batches on the host.
    """
    if not isinstance(error, Exception) or isinstance(error, _UNRELATED):
        return
    if any(_HEADING in str(note) for note in getattr(error, "__notes__", ())):
        return
    message = " ".join(each for each in error.args if isinstance(each, str)).lower()
    for kind, last_used in list(_last_used.items()):
        if last_used >= since and kind in message:
            annotate(
                error,
                f"{_HEADING} {kind} device by default. "
                f"If this code expects them on the host, {way_out}.",
            )
