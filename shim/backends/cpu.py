"""The CPU with `pin_memory=True`. Without it, the CPU needs only the base `Placer`."""

from typing import Any

from shim.backends.base import Placer, Transform
from shim.patches import torch_data


class PinningPlacer(Placer):
    """For a caller who wants to make the copy to an accelerator."""

    def send(self, batch: Any, transform: Transform | None) -> Any:
        return super().send(torch_data.pinned(batch), transform)
