"""The collators of transformers."""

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


def _records(collator: object, rows: Kernel, is_known: bool) -> dict[str, str]:
    if not (is_known and isinstance(rows.schema, Records)):
        raise unknown("collate_fn", collator)
    return rows.schema.contents


def _require_padder(
    collator: Any, name: str, rows: Kernel, context: Context, *methods: str
) -> None:
    is_known = hf_collators.is_released(collator, name, *methods)
    _records(
        collator, rows, is_known and hf_collators.has_released(collator.tokenizer, "pad", "_pad")
    )
    context.watch(lambda: collator.tokenizer)
    context.watch(lambda: collator.return_tensors)


@collate_rule(*(f"{_MODULE}.{name}" for name in _DEFAULTS))
def default(collator: object, rows: Kernel, context: Context) -> Kernel:
    contents = _records(collator, rows, hf_collators.is_default(collator))
    texts = [name for name, kind in contents.items() if kind == "text" and "label" not in name]
    return collate_records(rows, context, lambda read: functools.partial(_column, read), texts)


@collate_rule("transformers.trainer_utils.RemoveColumnsCollator")
def remove_columns(collator: Any, rows: Kernel, context: Context) -> Kernel:
    """The Trainer puts this around its collator, unless it can remove columns from the dataset."""
    name, module = "RemoveColumnsCollator", "transformers.trainer_utils"
    is_known = hf_collators.is_released(collator, name, "_remove_columns", module=module)
    contents = _records(collator, rows, is_known)
    context.guard(wanted := context.watch(lambda: collator.signature_columns))
    kept = {name: kind for name, kind in contents.items() if name in wanted}
    context.signature.details.append(list(kept))

    def run(indices: Indices, allocate: Allocate) -> dict[str, Any]:
        return {name: rows for name, rows in read(indices, allocate).items() if name in kept}

    inner, read = context.watch(lambda: collator.data_collator), rows.run
    return context.compile("collate_fn", inner, Kernel(run, rows.schema._replace(contents=kept)))


@collate_rule(f"{_MODULE}.DataCollatorWithPadding")
def with_padding(collator: object, rows: Kernel, context: Context) -> Kernel:
    _require_padder(collator, "DataCollatorWithPadding", rows, context)
    return collate_records(rows, context, functools.partial(_Padded, collator))


@collate_rule(f"{_MODULE}.DataCollatorForTokenClassification")
def token_classification(collator: Any, rows: Kernel, context: Context) -> Kernel:
    _require_padder(collator, "DataCollatorForTokenClassification", rows, context, "torch_call")
    name = _label_column(rows)

    def start_batch(read: dict[str, Any]) -> MakeKey:
        labels = read.pop(name)
        batch = _Padded(collator, read)
        padding = batch.padding
        if list(map(len, labels)) != padding.lengths:
            padding = Padding(labels, padding.width, None, batch.rule.is_left)
        batch.own[name] = functools.partial(padding.pad, labels, collator.label_pad_token_id)
        return batch

    return collate_records(rows, context, start_batch)


@collate_rule(f"{_MODULE}.DataCollatorForSeq2Seq")
def seq2seq(collator: Any, rows: Kernel, context: Context) -> Kernel:
    _require_padder(collator, "DataCollatorForSeq2Seq", rows, context)
    name, model = _label_column(rows), context.watch(lambda: collator.model)
    shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    if shift is not None and not getattr(shift, "__module__", "").startswith("transformers."):
        raise Unsupported("the model has its own prepare_decoder_input_ids_from_labels")

    def start_batch(read: dict[str, Any]) -> MakeKey:
        labels = read.pop(name)
        batch = _Padded(collator, read)
        width = collator.max_length if collator.padding == "max_length" else None
        padding = Padding(labels, width, collator.pad_to_multiple_of, batch.rule.is_left)
        padded = padding.pad(labels, collator.label_pad_token_id, torch.int64, no_memory)
        batch.own["labels"] = lambda *_: padded
        if shift is not None:
            batch.own["decoder_input_ids"] = lambda *_: shift(labels=padded)
        return batch

    return collate_records(rows, context, start_batch)


@collate_rule(f"{_MODULE}.DataCollatorForLanguageModeling")
def language_modeling(collator: Any, rows: Kernel, context: Context) -> Kernel:
    methods = "torch_call", "torch_mask_tokens"
    _require_padder(collator, "DataCollatorForLanguageModeling", rows, context, *methods)
    tokenizer, masks = collator.tokenizer, context.watch(lambda: collator.mlm)
    if context.watch(lambda: getattr(collator, "whole_word_mask", False)):
        raise Unsupported("the collator masks whole words")
    knows_special = hf_collators.has_released(tokenizer, "get_special_tokens_mask")
    context.uses_rng |= bool(masks)
    context.signature.details.append(masks)

    def start_batch(read: dict[str, Any]) -> MakeKey:
        if not hf_collators.has_its_generator(collator):
            raise Unsupported("the collator has yet to make its generator")
        batch = _Padded(collator, read, has_settings=False)
        inputs, special = batch("input_ids", torch.int64, no_memory), None
        if not masks:
            ids = inputs.numpy()
            labels = torch.from_numpy(np.where(ids == tokenizer.pad_token_id, _IGNORED_LABEL, ids))
        else:
            if "special_tokens_mask" in read:
                special = batch("special_tokens_mask", torch.int64, no_memory)
            elif knows_special:
                ids = inputs.numpy()
                special = torch.from_numpy(np.isin(ids, tokenizer.all_special_ids, kind="sort"))
            # Its own code makes the draws. That is quick, since it works on the whole batch.
            inputs, labels = collator.torch_mask_tokens(inputs, special_tokens_mask=special)
        batch.own |= {"input_ids": lambda *_: inputs, "labels": lambda *_: labels}
        return batch

    return collate_records(rows, context, start_batch)


def _label_column(rows: Kernel) -> str:
    contents = rows.schema.contents
    if contents.get(name := "label" if "label" in contents else "labels") != "numbers":
        raise Unsupported("the rows have no list of labels")
    return name


def _column(read: dict[str, Any], key: str, dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
    names = ("label", "label_ids", key) if key == "labels" else (key,)
    source, *others = (name for name in names if name in read)
    if others:
        raise Unsupported("several columns hold labels")
    return stacked(read[source], key, dtype, allocate)


class _Padded:
    """One batch through the tokenizer's `pad`, whose settings may change between batches."""

    def __init__(self, collator: object, read: dict[str, Any], has_settings: bool = True) -> None:
        self.rule = rule = hf_collators.padding_rule(collator, has_settings)
        self.padding = Padding(read[rule.main], rule.width, rule.multiple, rule.is_left)
        self.own: dict[
            str, Callable[[torch.dtype, Allocate], torch.Tensor]
        ] = {}  # The collator's keys.
        self._read = read
        # The tokenizer raises for these, even if the collator would then leave the column out.
        for name, rows in read.items():
            if type(rows) is list and name != rule.main:
                lengths = list(map(len, rows))
                if lengths != (
                    self.padding.lengths if name in rule.fillers else lengths[:1] * len(rows)
                ):
                    raise Unsupported(f"the rows of {name!r} differ in length")

    def __call__(self, key: str, dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
        if key in self.own:
            return self.own[key](dtype, allocate)
        if key not in self.rule.fillers:
            return _column(self._read, key, dtype, allocate)
        if key not in self._read:  # An attention mask that the tokenizer makes up.
            return self.padding.mask(dtype, allocate)
        return self.padding.pad(self._read[key], self.rule.fillers[key], dtype, allocate)


def examples() -> Iterator[Example]:
    datasets, hf, words = map(importlib.import_module, ("datasets", "transformers", "tokenizers"))
    tokens = [[2] * length for length in range(1, 11)]
    dataset = datasets.Dataset.from_dict(
        {"input_ids": tokens, "labels": tokens, "label": range(10)}
    )
    model = words.Tokenizer(words.models.WordLevel({"?": 0, "_": 1, "a": 2}, "?"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="?", mask_token="_")
    padding = hf.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=4)
    yield dataset, hf.trainer_utils.RemoveColumnsCollator(padding, ["input_ids", "label"])
    yield dataset.select_columns("label"), hf.default_data_collator
    yield dataset.select_columns("input_ids"), hf.DataCollatorForLanguageModeling(tokenizer)
    for collator in (hf.DataCollatorForSeq2Seq, hf.DataCollatorForTokenClassification):
        yield dataset.remove_columns("label"), collator(tokenizer)
