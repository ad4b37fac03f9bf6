"""Datasets and collators as people write them. `scale` multiplies the rows that are stored."""

import tempfile
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from benchmarks.workloads import Workload, tokenised

_VOCABULARY = 30_522  # BERT's.


class Pairs(Dataset[Any]):
    def __init__(self, rows: int) -> None:
        self.x, self.y = torch.rand(rows, 64), torch.randint(10, (rows,))

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, i: int) -> Any:
        return self.x[i], self.y[i]


class Converted(Dataset[Any]):
    def __init__(self, rows: int) -> None:
        rng = np.random.default_rng(0)
        self.x, self.y = rng.random((rows, 64)), rng.integers(10, size=rows)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, i: int) -> Any:
        return {
            "x": torch.tensor(self.x[i], dtype=torch.float32),
            "y": torch.tensor(self.y[i], dtype=torch.long),
        }


class Frame(Dataset[Any]):
    def __init__(self, rows: int) -> None:
        import pandas as pd

        rng = np.random.default_rng(0)
        self.features = [f"feature {number}" for number in range(32)]
        self.df = pd.DataFrame(rng.random((rows, 32)), columns=self.features)
        self.df["label"] = rng.integers(10, size=rows)

    def __len__(self) -> int:
        return len(self.df)

    def __getitem__(self, i: int) -> Any:
        row = self.df.iloc[i]
        return torch.tensor(row[self.features].values, dtype=torch.float32), int(row["label"])


class Windows(Dataset[Any]):
    def __init__(self, rows: int) -> None:
        self.block = 256
        with tempfile.TemporaryFile() as file:
            self.tokens = np.memmap(file, np.uint16, "w+", shape=rows * self.block + 1)
        self.tokens[:] = np.random.default_rng(0).integers(
            50_000, size=len(self.tokens), dtype="u2"
        )

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // self.block

    def __getitem__(self, i: int) -> Any:
        start = i * self.block
        window = torch.from_numpy(self.tokens[start : start + self.block + 1].astype(np.int64))
        return window[:-1], window[1:]


class Encodings(Dataset[Any]):
    def __init__(self, rows: int) -> None:
        ids = np.random.default_rng(0).integers(_VOCABULARY, size=(rows, 256))
        self.encodings = {"input_ids": ids.tolist(), "attention_mask": np.ones_like(ids).tolist()}

    def __len__(self) -> int:
        return len(self.encodings["input_ids"])

    def __getitem__(self, i: int) -> Any:
        return {key: torch.tensor(rows[i]) for key, rows in self.encodings.items()}


HANDWRITTEN: dict[str, tuple[Any, int, int]] = {  # The class, its rows, and the batch size.
    "pairs": (Pairs, 500_000, 256),
    "converted": (Converted, 300_000, 256),
    "pandas": (Frame, 300_000, 256),
    "windows": (Windows, 200_000, 64),
    "encodings": (Encodings, 10_000, 32),
}
NAMES = (*HANDWRITTEN, "causal", "mlm", "seq2seq", "ner")


def build(name: str, tiny: bool, device: torch.device, scale: int = 1) -> Workload:
    if name in HANDWRITTEN:
        cls, rows, size = HANDWRITTEN[name]
        return Workload(cls(scale * (size if tiny else rows)), size)
    import tokenizers
    import transformers

    special = {f"{kind}_token": f"[{kind}]" for kind in ("pad", "mask", "cls", "sep", "unk")}
    words = [*special.values(), *map(str, range(len(special), _VOCABULARY))]
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[unk]")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), **special
    )
    lengths = 30 + np.arange(scale * (64 if tiny else 50_000)) * 7919 % 481
    collator, labels = {
        "causal": (transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False), ()),
        "mlm": (transformers.DataCollatorForLanguageModeling(tokenizer), ()),
        "seq2seq": (transformers.DataCollatorForSeq2Seq(tokenizer), lengths[::-1]),
        "ner": (transformers.DataCollatorForTokenClassification(tokenizer), lengths),
    }[name]
    dataset = tokenised(lengths, labels, _VOCABULARY)
    return Workload(dataset, 32, collator, is_random=name == "mlm", is_arrow=True)
