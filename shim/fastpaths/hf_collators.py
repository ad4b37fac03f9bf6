"""Batches of a Hugging Face dataset, as three known collators make them.

Note [Learning from the collator]
The keys, dtypes and container of a batch depend on the dataset's format, the collator and the
releases of both. So they are not worked out here. The first few rows go through the real dataset
and collator once, that result is the pattern for all batches, and we must reproduce it exactly.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from shim.batches.walk import leaves
from shim.fastpaths.arrow import Lists, Places, Scalars, Table
from shim.fastpaths.tensors import Indices, Unsupported, empty
from shim.memory.allocate import Allocate, no_memory
from shim.patches import hf_collators, hf_datasets

_PATTERN_ROWS = 4


class _Output(NamedTuple):
    key: str
    source: str | None  # None: an attention mask that the tokenizer makes up.
    dtype: torch.dtype
    is_transposed: bool  # torch collates lists into one tensor for each place in them.


class ArrowGather:
    kind = None

    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self._dataset, self._collate_fn = dataset, collate_fn
        self._is_torchs = collate_fn is torch.utils.data.default_collate
        self._pads = hf_collators.is_padding(collate_fn)
        if dataset.format["type"] not in (None, "torch") or dataset.format["format_kwargs"]:
            is_transform = dataset.format["type"] == "custom"
            raise Unsupported(
                "the dataset has " + ("a transform" if is_transform else "its own format")
            )
        self._table = Table(*hf_datasets.record_batches(dataset.data))
        self._mapping: tuple[Table, Scalars] | None = None
        if (mapping := hf_datasets.row_mapping(dataset)) is not None:
            table = Table(*hf_datasets.record_batches(mapping))
            self._mapping = table, Scalars(table, mapping.column_names[0])
        self._columns: dict[str, Scalars | Lists] = {}
        form = dataset.format
        for name in dataset.column_names if form["output_all_columns"] else form["columns"]:
            self._add(name)
        self._outputs: list[_Output] | None = None
        self._container: Callable[[dict[str, Any]], Any] = dict

    def _add(self, name: str) -> None:
        content = hf_datasets.content_of(self._dataset, name)
        if content == "text" and not (self._is_torchs or self._pads) and "label" not in name:
            return  # default_data_collator leaves text out.
        if content not in ("number", "numbers"):
            raise Unsupported(f"the column {name!r} is not numeric")
        if self._dataset.data.column(name).null_count:
            raise Unsupported(f"the column {name!r} has nulls")
        self._columns[name] = (Lists if content == "numbers" else Scalars)(self._table, name)

    def __call__(self, indices: Indices, allocate: Allocate) -> Any:
        if torch.get_default_dtype() is not torch.float32:
            raise Unsupported("torch's default dtype is not float32")
        if self._outputs is None:
            self._learn(indices[:_PATTERN_ROWS])
        with np.errstate(over="ignore"):  # torch narrows a huge float to inf without a word.
            return self._gather(indices, allocate)

    def _learn(self, indices: Indices) -> None:
        """See Note [Learning from the collator]."""
        self._locate(indices)
        pattern = self._collate_fn(self._dataset.__getitems__(indices.tolist()))
        self._container = type(pattern)
        self._outputs = [
            _Output(key, self._source_of(key), next(leaves(value)).dtype, isinstance(value, list))
            for key, value in pattern.items()
        ]
        with np.errstate(over="ignore"):
            ours = self._gather(indices, no_memory)
        pairs = zip(leaves(ours), leaves(pattern), strict=True)
        if not all(a.shape == b.shape and (a.eq(b) | a.ne(a) & b.ne(b)).all() for a, b in pairs):
            raise Unsupported("the collator gives another result than expected")

    def _source_of(self, key: str) -> str | None:
        aliases = [name for name in ("label", "label_ids") if name in self._columns]
        if key == "labels" and aliases and not self._is_torchs:
            if len(aliases) > 1 or key in self._columns:
                raise Unsupported("several columns hold labels")
            return aliases[0]
        return None if self._pads and key == "attention_mask" and key not in self._columns else key

    def _locate(self, indices: Indices) -> Places:
        if self._mapping is not None:
            table, rows = self._mapping
            indices = rows.read(table.locate(indices)).astype(np.int64)
        return self._table.locate(indices)

    def _gather(self, indices: Indices, allocate: Allocate) -> Any:
        assert self._outputs is not None
        places = self._locate(indices)
        read = {name: column.read(places) for name, column in self._columns.items()}
        padding = _Padding(self._collate_fn, read) if self._pads else None
        batch: dict[str, Any] = {}
        for key, source, dtype, is_transposed in self._outputs:
            if padding is not None and source in (None, *padding.fillers):
                batch[key] = padding.padded(source, dtype, allocate)
            elif is_transposed:
                columns = _stacked(read[key], key, dtype, no_memory).unbind(1)
                batch[key] = [each.clone(memory_format=torch.contiguous_format) for each in columns]
            else:
                batch[key] = _stacked(read[source or key], key, dtype, allocate)
        return self._container(batch)


def _stacked(rows: Any, key: str, dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
    if isinstance(rows, np.ndarray):
        out = empty(dtype, rows.shape, allocate)
        out.numpy()[...] = rows
        return out
    widths = set(map(len, rows))
    if len(widths) > 1 or 0 in widths:
        raise Unsupported(f"the rows of {key!r} differ in length, or are empty")
    out = empty(dtype, (len(rows), *widths), allocate)
    np.concatenate(rows, out=out.numpy().reshape(-1), casting="unsafe")
    return out


class _Padding:
    """One batch under DataCollatorWithPadding, whose settings may change between batches."""

    def __init__(self, collator: Any, read: dict[str, Any]) -> None:
        rule = hf_collators.padding_rule(collator)
        self.fillers, self._read = rule.fillers, read
        self._lengths = list(map(len, read[rule.main]))
        longest = max(self._lengths)
        width = rule.width or longest
        self._width = width + -width % (rule.multiple or 1)
        if longest > self._width or not min(self._lengths):
            raise Unsupported(f"a row of {rule.main!r} is empty, or longer than max_length")
        places, lengths = np.arange(self._width), np.array(self._lengths)[:, None]
        self._is_real: npt.NDArray[np.bool_] = (places[::-1] if rule.is_left else places) < lengths

    def padded(self, source: str | None, dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
        out = empty(dtype, self._is_real.shape, allocate)
        if source is None:
            out.numpy()[...] = self._is_real
            return out
        rows = self._read[source]
        # Padding bools with ints would make the dtype depend on whether any row is short.
        if list(map(len, rows)) != self._lengths or rows[0].dtype.kind not in "iu":
            raise Unsupported(f"the column {source!r} does not hold an int for each token")
        out.numpy().fill(self.fillers[source])
        out.numpy()[self._is_real] = np.concatenate(rows)
        return out
