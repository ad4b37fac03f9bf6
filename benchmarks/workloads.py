"""The datasets, and what the consumer does with each batch."""

import dataclasses
import io
import mmap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from benchmarks import resnet

# An epoch reads each stored row many times, so that no timed run meets the end of one.
_EPOCH_ROWS = 1_000_000


def tensors(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, dict | list | tuple):
        for part in batch.values() if isinstance(batch, dict) else batch:
            yield from tensors(part)


def touch(batch: list[torch.Tensor]) -> None:
    """Read from every page, so that a loader cannot win by leaving its page faults for later."""
    for tensor in batch:
        if tensor.is_cpu:
            tensor.numpy().reshape(-1)[:: mmap.PAGESIZE // tensor.itemsize].sum()


@dataclasses.dataclass(frozen=True)
class Workload:
    dataset: Dataset[Any]
    batch_size: int
    collate_fn: Callable[[Any], Any] | None = None
    consume: Callable[[list[torch.Tensor]], None] = touch
    is_random: bool = False
    has_limit: bool = False  # Also time `consume` alone, on a batch that is already in place.
    in_trainer: bool = False


class _Repeated(Dataset[Any]):
    def __init__(self, stored: int, tiny: bool) -> None:
        self.stored = 8 if tiny else stored
        self._length = 256 if tiny else _EPOCH_ROWS

    def __len__(self) -> int:
        return self._length


class Frames(_Repeated):
    def __init__(self, tiny: bool) -> None:
        super().__init__(2048, tiny)  # 1.2 GB: far larger than any cache.
        side = 32 if tiny else 224
        self.frames = torch.rand(self.stored, 3, side, side)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.frames[index % self.stored], index % 1000


class Tokens(_Repeated):
    def __init__(self, tiny: bool) -> None:
        super().__init__(20_000, tiny)
        self.ids = torch.randint(50_000, (self.stored, 512))
        self.mask = torch.ones_like(self.ids)
        self.labels = self.ids.roll(-1, 1)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        row = index % self.stored
        return {"input_ids": self.ids[row], "mask": self.mask[row], "labels": self.labels[row]}


class RaggedTokens(Tokens):
    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        length = 32 + index * 7919 % 481
        return {name: row[:length] for name, row in super().__getitem__(index).items()}


def pad_tokens(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    return {name: pad_sequence([row[name] for row in rows], batch_first=True) for name in rows[0]}


class Jpegs(_Repeated):
    """Made-up pictures with detail at several scales, which compress about as photographs do."""

    def __init__(self, tiny: bool) -> None:
        from PIL import Image

        super().__init__(256, tiny)
        rng = np.random.default_rng(0)
        self.files = []
        for _ in range(self.stored):
            picture = np.zeros((375, 500, 3))
            for side, weight in ((4, 0.55), (32, 0.3), (200, 0.15)):
                noise = Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8))
                picture += weight * np.asarray(noise.resize((500, 375)))
            file = io.BytesIO()
            Image.fromarray(picture.astype(np.uint8)).save(file, "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        from PIL import Image

        image = Image.open(io.BytesIO(self.files[index % self.stored]))
        left, top = (int(torch.randint(side - 223, ())) for side in image.size)
        crop = np.array(image.crop((left, top, left + 224, top + 224)))
        return torch.from_numpy(crop).permute(2, 0, 1).contiguous().float().div_(255), index % 1000


def _arrow(tiny: bool, in_trainer: bool) -> Workload:
    import datasets
    import transformers

    ids = np.random.default_rng(0).integers(50_000, size=(256 if tiny else 50_000, 512), dtype="i4")
    columns = {"input_ids": ids, "attention_mask": np.ones_like(ids, "i1"), "label": ids[:, 0] % 2}
    dataset = datasets.Dataset.from_dict(columns)
    return Workload(dataset, 32, transformers.default_data_collator, in_trainer=in_trainer)


def _resnet18(tiny: bool, device: torch.device) -> Workload:
    # A CPU would take most of a minute over a batch of 256.
    size = 2 if tiny else 256 if device.type == "cuda" else 8
    return Workload(Frames(tiny), size, consume=resnet.training_step(device), has_limit=True)


WORKLOADS: dict[str, Callable[[bool, torch.device], Workload]] = {
    "frames": lambda tiny, device: Workload(Frames(tiny), 64),
    "tokens": lambda tiny, device: Workload(Tokens(tiny), 32),
    "tokens-ragged": lambda tiny, device: Workload(RaggedTokens(tiny), 32, pad_tokens),
    "jpeg": lambda tiny, device: Workload(Jpegs(tiny), 2 if tiny else 64, is_random=True),
    "resnet18": _resnet18,
    "hf-trainer": lambda tiny, device: _arrow(tiny, in_trainer=True),
}
