"""The rules for the collators of transformers."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from shim.fastpaths.base import (
    Context,
    Example,
    Indices,
    Kernel,
    Records,
    Unsupported,
    collate_rule,
    unknown,
)
from shim.fastpaths.collate import MakeKey, Padding, collate_records, stacked
from shim.memory.allocate import Allocate, no_memory
from shim.patches import hf_collators

_MODULE = "transformers.data.data_collator"
_DEFAULTS = ("default_data_collator", "torch_default_data_collator", "DefaultDataCollator")
_IGNORED_LABEL = -100


def _require_records(collator: object, rows: Kernel, is_known: bool) -> dict[str, str]:
    """Return what each column holds. Raise unless the collator is known and its rows are dicts."""
    if not (is_known and isinstance(rows.schema, Records)):
        raise unknown("collate_fn", collator)
    return rows.schema.contents


def _require_padding_collator(
    collator: Any, name: str, rows: Kernel, context: Context, *methods: str
) -> None:
    """Raise unless the collator and its tokenizer both pad with the library's own code."""
    if not hf_collators.is_released(collator, name, *methods):
        raise unknown("collate_fn", collator)
    pads_as_released = hf_collators.has_released(collator.tokenizer, "pad", "_pad")
    _require_records(collator, rows, pads_as_released)
    context.watch(lambda: collator.tokenizer)
    context.watch(lambda: collator.return_tensors)


@collate_rule(*(f"{_MODULE}.{name}" for name in _DEFAULTS))
def default(collator: object, rows: Kernel, context: Context) -> Kernel:
    contents = _require_records(collator, rows, hf_collators.is_default(collator))
    texts = [name for name, kind in contents.items() if kind == "text" and "label" not in name]

    def start_batch(read: dict[str, Any]) -> MakeKey:
        return functools.partial(_stack_column, read)

    # Labels get their dtype from the first one's type, which a matrix does not show.
    takes_matrices = all("label" not in name for name in contents if contents[name] == "matrix")
    return collate_records(rows, context, start_batch, texts, takes_matrices)


@collate_rule("transformers.trainer_utils.RemoveColumnsCollator")
def remove_columns(collator: Any, rows: Kernel, context: Context) -> Kernel:
    """The Trainer wraps its collator in this one, unless it can remove the dataset's columns."""
    is_known = hf_collators.is_released(
        collator, "RemoveColumnsCollator", "_remove_columns", module="transformers.trainer_utils"
    )
    contents = _require_records(collator, rows, is_known)
    wanted = context.watch(lambda: collator.signature_columns)
    context.guard(wanted)
    kept = {name: kind for name, kind in contents.items() if name in wanted}
    context.signature.details.append(list(kept))
    read_all = rows.run

    def read_kept(indices: Indices, allocate: Allocate) -> dict[str, Any]:
        columns = read_all(indices, allocate)
        return {name: column for name, column in columns.items() if name in kept}

    inner = context.watch(lambda: collator.data_collator)
    kept_rows = Kernel(read_kept, rows.schema._replace(contents=kept))
    return context.compile("collate_fn", inner, kept_rows)


@collate_rule(f"{_MODULE}.DataCollatorWithPadding")
def with_padding(collator: object, rows: Kernel, context: Context) -> Kernel:
    _require_padding_collator(collator, "DataCollatorWithPadding", rows, context)
    return collate_records(rows, context, functools.partial(_PaddedBatch, collator))


@collate_rule(f"{_MODULE}.DataCollatorForTokenClassification")
def token_classification(collator: Any, rows: Kernel, context: Context) -> Kernel:
    _require_padding_collator(
        collator, "DataCollatorForTokenClassification", rows, context, "torch_call"
    )
    name = _label_column(rows)

    def start_batch(read: dict[str, Any]) -> MakeKey:
        labels = read.pop(name)
        batch = _PaddedBatch(collator, read)
        padding = batch.padding
        if list(map(len, labels)) != padding.lengths:
            padding = Padding(labels, padding.width, None, batch.rule.is_left)
        batch.overrides[name] = functools.partial(padding.pad, labels, collator.label_pad_token_id)
        return batch

    return collate_records(rows, context, start_batch)


@collate_rule(f"{_MODULE}.DataCollatorForSeq2Seq")
def seq2seq(collator: Any, rows: Kernel, context: Context) -> Kernel:
    _require_padding_collator(collator, "DataCollatorForSeq2Seq", rows, context)
    name = _label_column(rows)
    model = context.watch(lambda: collator.model)
    shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    if shift is not None and not getattr(shift, "__module__", "").startswith("transformers."):
        raise Unsupported("the model has its own prepare_decoder_input_ids_from_labels")

    def start_batch(read: dict[str, Any]) -> MakeKey:
        labels = read.pop(name)
        batch = _PaddedBatch(collator, read)
        width = collator.max_length if collator.padding == "max_length" else None
        padding = Padding(labels, width, collator.pad_to_multiple_of, batch.rule.is_left)
        padded = padding.pad(labels, collator.label_pad_token_id, torch.int64, no_memory)
        batch.overrides["labels"] = lambda *_: padded
        if shift is not None:
            batch.overrides["decoder_input_ids"] = lambda *_: shift(labels=padded)
        return batch

    return collate_records(rows, context, start_batch)


@collate_rule(f"{_MODULE}.DataCollatorForLanguageModeling")
def language_modeling(collator: Any, rows: Kernel, context: Context) -> Kernel:
    methods = "torch_call", "torch_mask_tokens"
    _require_padding_collator(collator, "DataCollatorForLanguageModeling", rows, context, *methods)
    tokenizer = collator.tokenizer
    masks_tokens = context.watch(lambda: collator.mlm)
    if context.watch(lambda: getattr(collator, "whole_word_mask", False)):
        raise Unsupported("the collator masks whole words")
    knows_special = hf_collators.has_released(tokenizer, "get_special_tokens_mask")
    if masks_tokens:
        context.uses_rng = True
    context.signature.details.append(masks_tokens)

    def start_batch(read: dict[str, Any]) -> MakeKey:
        if not hf_collators.has_its_generator(collator):
            raise Unsupported("the collator has yet to make its generator")
        batch = _PaddedBatch(collator, read, has_settings=False)
        inputs = batch("input_ids", torch.int64, no_memory)
        if not masks_tokens:
            ids = inputs.numpy()
            labels = torch.from_numpy(np.where(ids == tokenizer.pad_token_id, _IGNORED_LABEL, ids))
        else:
            special = None
            if "special_tokens_mask" in read:
                special = batch("special_tokens_mask", torch.int64, no_memory)
            elif knows_special:
                ids = inputs.numpy()
                special = torch.from_numpy(np.isin(ids, tokenizer.all_special_ids, kind="sort"))
            # The collator's own code makes the draws. It is quick, as it works on the whole batch.
            inputs, labels = collator.torch_mask_tokens(inputs, special_tokens_mask=special)
        batch.overrides["input_ids"] = lambda *_: inputs
        batch.overrides["labels"] = lambda *_: labels
        return batch

    return collate_records(rows, context, start_batch)


def _label_column(rows: Kernel) -> str:
    contents = rows.schema.contents
    name = "label" if "label" in contents else "labels"
    if contents.get(name) != "numbers":
        raise Unsupported("the rows have no list of labels")
    return name


def _stack_column(
    read: dict[str, Any], key: str, dtype: torch.dtype, allocate: Allocate
) -> torch.Tensor:
    """Stack the column for `key`. The collators rename "label" or "label_ids" to "labels"."""
    names = ("label", "label_ids", key) if key == "labels" else (key,)
    source, *others = (name for name in names if name in read)
    if others:
        raise Unsupported("several columns hold labels")
    return stacked(read[source], key, dtype, allocate)


class _PaddedBatch:
    """Makes the keys of one batch as the tokenizer's `pad` does.

    The settings are read anew for each batch, since they may change between batches.
    """

    def __init__(self, collator: object, read: dict[str, Any], has_settings: bool = True) -> None:
        rule = hf_collators.padding_rule(collator, has_settings)
        self.rule = rule
        self.padding = Padding(read[rule.main], rule.width, rule.multiple, rule.is_left)
        # These functions make the keys that the collator sets itself, in place of the tokenizer.
        self.overrides: dict[str, Callable[[torch.dtype, Allocate], torch.Tensor]] = {}
        self._read = read
        # The tokenizer raises for rows of unequal length, even in a column that the collator drops.
        for name, rows in read.items():
            if type(rows) is not list or name == rule.main:
                continue
            lengths = list(map(len, rows))
            is_padded = name in rule.fillers
            expected = self.padding.lengths if is_padded else lengths[:1] * len(rows)
            if lengths != expected:
                raise Unsupported(f"the rows of {name!r} differ in length")

    def __call__(self, key: str, dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
        if key in self.overrides:
            return self.overrides[key](dtype, allocate)
        if key not in self.rule.fillers:
            return _stack_column(self._read, key, dtype, allocate)
        if key not in self._read:  # The tokenizer makes up an attention mask if the rows have none.
            return self.padding.mask(dtype, allocate)
        return self.padding.pad(self._read[key], self.rule.fillers[key], dtype, allocate)


def examples() -> Iterator[Example]:
    datasets = importlib.import_module("datasets")
    hf = importlib.import_module("transformers")
    tokenizers = importlib.import_module("tokenizers")
    tokens = [[2] * length for length in range(1, 11)]
    dataset = datasets.Dataset.from_dict(
        {"input_ids": tokens, "labels": tokens, "label": range(10)}
    )
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "_": 1, "a": 2}, "?"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="?", mask_token="_")
    padding = hf.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=4)
    yield dataset, hf.trainer_utils.RemoveColumnsCollator(padding, ["input_ids", "label"])
    yield dataset.select_columns("label"), hf.default_data_collator
    yield dataset.select_columns("input_ids"), hf.DataCollatorForLanguageModeling(tokenizer)
    for collator in (hf.DataCollatorForSeq2Seq, hf.DataCollatorForTokenClassification):
        yield dataset.remove_columns("label"), collator(tokenizer)
