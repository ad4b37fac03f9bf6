"""The collators of transformers."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from shim.fastpaths.base import (
    Context,
    Example,
    Kernel,
    Records,
    Unsupported,
    collate_rule,
    unknown,
)
from shim.fastpaths.collate import collate_records, stacked
from shim.memory.allocate import Allocate, empty
from shim.patches import hf_collators

_MODULE = "transformers.data.data_collator"
_DEFAULTS = ("default_data_collator", "torch_default_data_collator", "DefaultDataCollator")


@collate_rule(*(f"{_MODULE}.{name}" for name in _DEFAULTS))
def default(collator: object, rows: Kernel, context: Context) -> Kernel:
    if not (hf_collators.is_default(collator) and isinstance(rows.schema, Records)):
        raise unknown("collate_fn", collator)
    contents = rows.schema.contents
    texts = [name for name, kind in contents.items() if kind == "text" and "label" not in name]
    return collate_records(rows, context, lambda read: functools.partial(_column, read), texts)


@collate_rule(f"{_MODULE}.DataCollatorWithPadding")
def padding(collator: object, rows: Kernel, context: Context) -> Kernel:
    if not (hf_collators.is_padding(collator) and isinstance(rows.schema, Records)):
        raise unknown("collate_fn", collator)
    return collate_records(rows, context, functools.partial(_Padding, collator))


def _column(read: dict[str, Any], key: str, dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
    names = ("label", "label_ids", key) if key == "labels" else (key,)
    source, *others = (name for name in names if name in read)
    if others:
        raise Unsupported("several columns hold labels")
    return stacked(read[source], key, dtype, allocate)


class _Padding:
    """One batch under DataCollatorWithPadding, whose settings may change between batches."""

    def __init__(self, collator: object, read: dict[str, Any]) -> None:
        rule = hf_collators.padding_rule(collator)
        self._fillers, self._read = rule.fillers, read
        self._lengths = list(map(len, read[rule.main]))
        longest = max(self._lengths)
        width = rule.width or longest
        self._width = width + -width % (rule.multiple or 1)
        if longest > self._width or not min(self._lengths):
            raise Unsupported(f"a row of {rule.main!r} is empty, or longer than max_length")
        places, lengths = np.arange(self._width), np.array(self._lengths)[:, None]
        self._is_real: npt.NDArray[np.bool_] = (places[::-1] if rule.is_left else places) < lengths

    def __call__(self, key: str, dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
        if key not in self._fillers:
            return _column(self._read, key, dtype, allocate)
        out = empty(dtype, self._is_real.shape, allocate)
        if key not in self._read:  # An attention mask that the tokenizer makes up.
            out.numpy()[...] = self._is_real
            return out
        rows = self._read[key]
        # Padding bools with ints would make the dtype depend on whether any row is short.
        if list(map(len, rows)) != self._lengths or rows[0].dtype.kind not in "iu":
            raise Unsupported(f"the column {key!r} does not hold an int for each token")
        out.numpy().fill(self._fillers[key])
        out.numpy()[self._is_real] = np.concatenate(rows)
        return out


def examples() -> Iterator[Example]:
    datasets, hf, words = map(importlib.import_module, ("datasets", "transformers", "tokenizers"))
    columns = {"input_ids": [[1] * length for length in range(1, 11)], "label": range(10)}
    dataset = datasets.Dataset.from_dict(columns)
    model = words.Tokenizer(words.models.WordLevel({"?": 0, "a": 1}, "?"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="?")
    yield dataset, hf.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=4)
    yield dataset.select_columns("label"), hf.default_data_collator
