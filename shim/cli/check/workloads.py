"""The workloads of the checks. The batches of each take a different route to the device.

Spawned workers import this module.
"""

import dataclasses
import gc
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

BATCH_SIZE = 4
BATCHES = 12


class Rows(Dataset[Any]):
    """A dataset whose samples are made by calling `row` with their index."""

    def __init__(self, row: Callable[[int], Any]) -> None:
        self._row = row

    def __len__(self) -> int:
        return BATCH_SIZE * BATCHES - 1  # The last batch is short.

    def __getitem__(self, index: int) -> Any:
        return self._row(index)


class Frames(Dataset[torch.Tensor]):
    """Images that are already in memory, so that only the loader takes time."""

    def __init__(self) -> None:
        self._frames = torch.rand(64, 3, 224, 224)

    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._frames[index % len(self._frames)]


def ramp(index: int, length: int = 1 << 16) -> torch.Tensor:
    return torch.arange(index, index + length, dtype=torch.float32)


def image(index: int) -> tuple[torch.Tensor, int]:
    return ramp(index, 3 * 224 * 224).view(3, 224, 224), index


def _augmented(index: int) -> dict[str, Any]:
    return {"noise": torch.rand(5000).half(), "name": f"row {index}", "weight": index / 7}


def _ragged(index: int) -> torch.Tensor:
    return ramp(index, 1000 + 9000 * index)


def _token_lists(index: int) -> dict[str, list[int]]:
    return {"ids": list(range(index, index + 512)), "mask": [1] * 512}


def _collects_garbage(index: int) -> int:
    if index % 24 == 0:
        gc.collect()
    return index


def _views(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    whole = torch.stack(rows)
    return {
        "positions": torch.arange(16).expand(len(rows), -1),
        "columns": whole[:, 35:70],
        "channels last": whole.view(-1, 64, 64, 16).permute(0, 3, 1, 2),
    }


def _array(rows: list[torch.Tensor]) -> np.ndarray[Any, Any]:
    return torch.stack(rows).numpy()


class Holder:
    """A batch that has no `to` method, so that the training loop must move its tensor."""

    def __init__(self, rows: list[torch.Tensor]) -> None:
        self.tensor = torch.stack(rows)

    def pin_memory(self) -> Self:
        self.tensor = self.tensor.pin_memory()
        return self


class Mover(Holder):
    """A batch that moves its own tensor, in place."""

    def to(self, device: torch.device) -> Self:
        self.tensor = self.tensor.to(device, non_blocking=True)
        return self


@dataclasses.dataclass(frozen=True)
class Workload:
    """How to make a sample and a batch, and whether making a sample draws random numbers."""

    row: Callable[[int], Any]
    collate_fn: Callable[[Any], Any] = default_collate
    draws: bool = False


WORKLOADS = {
    "images": Workload(image),
    "random draws, text and float64": Workload(_augmented, draws=True),
    "sizes that vary": Workload(_ragged, torch.cat),
    "expanded and sliced tensors": Workload(ramp, _views),
    "1,024 small tensors": Workload(_token_lists),
    "NumPy arrays that the loop moves": Workload(ramp, _array),
    "objects that the loop moves": Workload(ramp, Holder),
    "objects that move themselves": Workload(ramp, Mover),
    "workers that collect garbage": Workload(_collects_garbage),
}
