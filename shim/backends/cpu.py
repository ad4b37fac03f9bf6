"""The CPU: the caller gets the memory that the batch was collated into."""

from typing import Any

from shim.backend_types import BackendType
from shim.backends.base import Backend
from shim.backends.placer import Placer, Transform
from shim.patches import torch_data


class CpuBackend(Backend):
    name = backend_type = BackendType.CPU


class PinningPlacer(Placer):
    """For `pin_memory=True`: the caller wants to make the copy to an accelerator."""

    def send(self, batch: Any, transform: Transform | None) -> Any:
        return super().send(torch_data.pinned(batch), transform)
