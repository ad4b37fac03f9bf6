"""Apple's GPUs, which have no 64-bit floats."""

import torch

from shim.backends.base import Backend
from shim.backends.placer import Placer, PlacerRequest
from shim.backends.plain import PlainPlacer

STAY_ON_HOST = (torch.float64, torch.complex128)


class MpsBackend(Backend):
    name = "mps"
    device_type = "mps"

    @classmethod
    def _placer(cls, request: PlacerRequest) -> Placer:
        return PlainPlacer(request.device, STAY_ON_HOST)
