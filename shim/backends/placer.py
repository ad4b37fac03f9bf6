"""What the loader needs from a device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shim.memory.pool import PageLock

Transform = Callable[[Any], Any]


class PlacerRequest(NamedTuple):
    """What a backend needs to know in order to make a loader's placer."""

    device: torch.device
    pin_for: str | None  # With `pin_memory=True`, this is the type of the accelerator.
    has_workers: bool
    vendor: object


class Placer:
    """Puts batches on one device. This base class is the CPU's, and makes no copy."""

    # Whether `send` starts work that goes on in the background, so that it pays to call it early.
    overlaps = False
    page_lock: PageLock | None = None

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def for_epoch(self) -> "Placer":
        """Return the placer for an epoch that starts now."""
        return self

    def generators(self) -> dict[str, torch.Generator]:
        """Return the device's generators, from which a `device_transform` may draw."""
        return {}

    def send(self, batch: object, transform: Transform | None) -> Any:
        """Start moving and transforming `batch`. Return something to pass to `receive`."""
        return batch if transform is None else transform(batch)

    def receive(self, sent: Any) -> Any:
        """Return the batch that `send` started on, ready for the caller to use."""
        return sent

    def finish(self) -> None:
        """End the epoch. This is called when the caller is done with the last batch."""

    def close(self) -> None:
        """Wait for the copies that are under way, and let go of their sources."""

    def describe(self) -> str:
        """Return the device as the report shows it."""
        return str(self.device)
