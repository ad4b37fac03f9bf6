"""Any other torch device, such as MPS or XPU: a blocking copy on the current stream.

An asynchronous copy could read its source after the block had gone back to the pool. On MPS, that
of a slice also reads a temporary which torch has freed.
"""

from collections.abc import Container
from typing import Any

import torch

from shim.backends.placer import Placer, Transform
from shim.batches.moving import map_movable, move_object


class PlainPlacer(Placer):
    def __init__(self, device: torch.device, stay_on_host: Container[torch.dtype] = ()) -> None:
        super().__init__(device)
        self._stay_on_host = stay_on_host

    def send(self, batch: object, transform: Transform | None) -> Any:
        return super().send(map_movable(self._move, batch), transform)

    def _move(self, leaf: object) -> Any:
        if isinstance(leaf, torch.Tensor) and (not leaf.is_cpu or leaf.dtype in self._stay_on_host):
            return leaf
        return move_object(leaf, self.device)
