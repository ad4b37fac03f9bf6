"""The rule for the collator of TRL's SFTTrainer."""

import dataclasses
import importlib
from collections.abc import Iterator
from typing import Any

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
from shim.fastpaths.collate import MakeKey, Padding, collate_records
from shim.memory.allocate import Allocate, no_memory
from shim.patches import hf_collators

_MODULE = "trl.trainer.sft_trainer"
_NAME = "DataCollatorForLanguageModeling"
# The collator's releases differ in what they do, and its fields show which release it is. A field
# that is not listed here is refused, since it may change the batch, such as by truncating rows.
_FIELDS = {"pad_token_id", "pad_to_multiple_of", "return_tensors", "completion_only_loss"}
_MUST_BE_OFF = {"padding_free", "return_position_ids", "max_length"}
_IGNORED_LABEL = -100


@collate_rule(f"{_MODULE}.{_NAME}")
def sft(collator: Any, rows: Kernel, context: Context) -> Kernel:
    is_known = hf_collators.is_released(collator, _NAME, "torch_call", module=_MODULE)
    if not (is_known and isinstance(rows.schema, Records)):
        raise unknown("collate_fn", collator)
    context.guard(vars(collator))
    contents = rows.schema.contents
    fields = {field.name for field in dataclasses.fields(collator)}
    _require_known_settings(collator, fields)
    if "seq_lengths" in contents:
        raise Unsupported("the rows are packed")
    # Before 0.19, which added this field, the rows' own labels and assistant masks are ignored.
    reads_labels = "padding_free" in fields
    multiple = collator.pad_to_multiple_of if "pad_to_multiple_of" in fields else None
    masks = []
    # The releases with this field apply the masks. In later ones, the labels are already masked.
    if "completion_only_loss" in fields:
        if reads_labels and "assistant_masks" in contents:
            masks.append("assistant_masks")
        if collator.completion_only_loss and "completion_mask" in contents:
            masks.append("completion_mask")

    def start_batch(read: dict[str, Any]) -> MakeKey:
        ids = read["input_ids"]
        padding = Padding(ids, None, multiple, is_left=False)

        def make(key: str, dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
            if key == "attention_mask":
                return padding.mask(dtype, allocate)
            if key == "input_ids":
                return padding.pad(ids, collator.pad_token_id, dtype, allocate)
            source = read.get(key, ids) if reads_labels else ids
            labels = padding.pad(source, _IGNORED_LABEL, dtype, allocate)
            for name in masks:
                mask = padding.pad(read[name], 0, torch.int64, no_memory)
                labels[mask == 0] = _IGNORED_LABEL
            return labels

        return make

    texts = [name for name, kind in contents.items() if kind == "text"]
    return collate_records(rows, context, start_batch, texts)


def _require_known_settings(collator: object, fields: set[str]) -> None:
    """Raise if the collator has a field that we do not know, or a feature that must be off."""
    others = fields - _FIELDS
    if "max_length" in fields:
        others.discard("truncation_mode")  # It has no effect while `max_length` is off.
    for name in others:
        value = getattr(collator, name)
        if name not in _MUST_BE_OFF or value:
            raise Unsupported(f"the collator has {name}={value!r}")


def examples() -> Iterator[Example]:
    tokens = [[2] * length for length in range(1, 11)]
    dataset = importlib.import_module("datasets").Dataset.from_dict({"input_ids": tokens})
    collator = getattr(importlib.import_module(_MODULE), _NAME)(0)
    collator.pad_to_multiple_of = 4
    yield dataset, collator
