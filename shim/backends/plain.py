"""Any other torch device, such as MPS or XPU: a non-blocking copy on the current stream."""

from collections import deque
from collections.abc import Container
from typing import Any

import torch

from shim.backends.placer import Placer, Transform
from shim.batches.moving import map_movable, move_object

# Copies that may be unfinished before we wait for the device.
_MAX_IN_FLIGHT = 8


class PlainPlacer(Placer):
    def __init__(self, device: torch.device, stay_on_host: Container[torch.dtype] = ()) -> None:
        super().__init__(device)
        self._stay_on_host = stay_on_host
        self._module: Any = getattr(torch, device.type, None)
        # A copy may still be reading its source, so the block must not go back to the pool yet.
        self._sources: deque[Any] = deque()

    def send(self, batch: object, transform: Transform | None) -> Any:
        if len(self._sources) >= _MAX_IN_FLIGHT:
            self._drain()
        held: list[Any] = []
        self._sources.append(held)

        def copy(leaf: object) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return move_object(leaf, self.device)
            if leaf.dtype in self._stay_on_host:
                return leaf
            held.append(leaf)
            return leaf.to(self.device, non_blocking=True)

        return super().send(map_movable(copy, batch), transform)

    def _drain(self) -> None:
        if hasattr(self._module, "device"):
            with self._module.device(self.device):
                self._module.synchronize()
        elif hasattr(self._module, "synchronize"):
            self._module.synchronize()
        self._sources.clear()

    def close(self) -> None:
        if self._sources:
            self._drain()
