"""Any other torch device, such as MPS or XPU: a blocking copy on the current stream.

An asynchronous copy could read its source after the source's block had gone back to the pool. On
MPS, an asynchronous copy of a slice also reads a temporary tensor that torch has already freed.
"""

from collections.abc import Container
from typing import Any

import torch

from shim.backends.placer import Placer, Transform
from shim.batches.moving import map_movable, move_object


class PlainPlacer(Placer):
    """Moves batches with blocking copies. Tensors with a dtype in `stay_on_host` are not moved."""

    def __init__(self, device: torch.device, stay_on_host: Container[torch.dtype] = ()) -> None:
        super().__init__(device)
        self._stay_on_host = stay_on_host

    def send(self, batch: object, transform: Transform | None) -> Any:
        moved = map_movable(self._move, batch)
        return super().send(moved, transform)

    def _move(self, leaf: object) -> Any:
        if isinstance(leaf, torch.Tensor) and (not leaf.is_cpu or leaf.dtype in self._stay_on_host):
            return leaf
        return move_object(leaf, self.device)
