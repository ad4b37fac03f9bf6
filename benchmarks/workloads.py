"""The datasets, and what the consumer does with each batch."""

import dataclasses
import io
import mmap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

from benchmarks import resnet

# An epoch reads each stored row many times, so that no timed run meets the end of one.
_EPOCH_ROWS = 1_000_000


def tensors(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, list | tuple | Mapping):
        for part in batch if isinstance(batch, list | tuple) else batch.values():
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
    # Ours runs it as its device_transform. For a peer, the loop does.
    transform: Callable[[Any], Any] | None = None
    is_arrow: bool = False  # Peers also try `with_format("torch")`.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Ours is given these.
    more_workers: tuple[int, ...] = ()  # Counts that torch also tries.
    warm_up_rows: int = 0  # So many are read before the clock starts.
    dali: Callable[[int, int], Iterator[Any]] | None = None  # From a batch size and threads.


class _Repeated(Dataset[Any]):
    def __init__(self, stored: int, tiny: bool, scale: int = 1) -> None:
        self.stored = 8 if tiny else stored
        self._length = scale * (256 if tiny else _EPOCH_ROWS)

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
    def __init__(self, tiny: bool, scale: int = 1) -> None:
        super().__init__(20_000, tiny, scale)
        self.ids = torch.randint(50_000, (self.stored, 512))
        self.mask = torch.ones_like(self.ids)
        self.labels = self.ids.roll(-1, 1)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        row = index % self.stored
        return {"input_ids": self.ids[row], "mask": self.mask[row], "labels": self.labels[row]}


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


class _JpegBytes(_Repeated):
    def __init__(self, tiny: bool) -> None:
        super().__init__(256, tiny)
        self.files = Jpegs(tiny).files

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        return self.files[index % self.stored], index % 1000


def jpeg_device(tiny: bool, device: torch.device) -> Workload:
    from docs.examples.decode_on_device import collate, decode_and_crop

    size = 2 if tiny else 256 if device.type == "cuda" else 64
    return Workload(_JpegBytes(tiny), size, collate, is_random=True, transform=decode_and_crop)


def tabular(tiny: bool, scale: int = 1) -> Workload:
    rows = scale * (4096 if tiny else 2_000_000)
    return Workload(TensorDataset(torch.rand(rows, 64), torch.randint(10, (rows,))), 1024)


def tokenised(lengths: Any, labels: Any = None, vocabulary: int = 50_000) -> Any:
    """In chunks of 1,000 rows, as `Dataset.map` leaves them. `labels` has their lengths, if any."""
    import datasets
    import pyarrow as pa

    rng = np.random.default_rng(0)

    def lists(rows: Any, dtype: str, below: int) -> Any:
        offsets = np.concatenate([[0], np.cumsum(rows)]).astype("i4")
        values = rng.integers(below, size=offsets[-1]) if below else np.ones(offsets[-1])
        return pa.ListArray.from_arrays(offsets, values.astype(dtype))

    def chunk(start: int) -> Any:
        rows = lengths[start : start + 1000]
        columns = {
            "input_ids": lists(rows, "i4", vocabulary),
            "attention_mask": lists(rows, "i1", 0),
        }
        if labels is None:
            columns["label"] = rng.integers(2, size=len(rows))
        elif len(labels):
            columns["labels"] = lists(labels[start : start + 1000], "i8", 9)
        return pa.record_batch(columns)

    table = pa.Table.from_batches(map(chunk, range(0, len(lengths), 1000)))
    return datasets.Dataset(table, fingerprint="benchmark")


def arrow(tiny: bool, scale: int = 1, in_trainer: bool = False) -> Workload:
    import transformers

    dataset = tokenised(np.full(scale * (256 if tiny else 50_000), 512))
    return Workload(
        dataset, 32, transformers.default_data_collator, in_trainer=in_trainer, is_arrow=True
    )


def arrow_ragged(tiny: bool) -> Workload:
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    dataset = tokenised(32 + np.arange(256 if tiny else 50_000) * 7919 % 481)
    return Workload(dataset, 32, transformers.DataCollatorWithPadding(tokenizer), is_arrow=True)


def resnet18(tiny: bool, device: torch.device) -> Workload:
    # A CPU would take most of a minute over a batch of 256.
    size = 2 if tiny else 256 if device.type == "cuda" else 8
    return Workload(Frames(tiny), size, consume=resnet.training_step(device), has_limit=True)
