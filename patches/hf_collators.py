"""The collators of transformers that have a fast path. transformers >= 4.57, < 6."""

import sys
from typing import Any, NamedTuple

from shim.patches import originals

_COLLATORS = "transformers.data.data_collator"
_TOKENIZERS = "transformers.tokenization_utils_base"


def _is(collator: object, name: str) -> bool:
    cls = getattr(sys.modules.get(_COLLATORS), name, None)
    is_released = cls is not None and originals.inherits(collator, cls, ["__call__"])
    return is_released and getattr(collator, "return_tensors", None) == "pt"


def is_padding(collator: Any) -> bool:
    """Whether this is a DataCollatorWithPadding that pads with the base tokenizer's code."""
    if not _is(collator, "DataCollatorWithPadding"):
        return False
    base = sys.modules[_TOKENIZERS].PreTrainedTokenizerBase
    return originals.inherits(collator.tokenizer, base, ["pad", "_pad"])


def is_default(collator: Any) -> bool:
    if originals.is_original(collator, _COLLATORS):
        return bool(collator.__name__ in ("default_data_collator", "torch_default_data_collator"))
    return _is(collator, "DefaultDataCollator")


class PaddingRule(NamedTuple):
    main: str
    fillers: dict[str, int]  # For each column that is padded.
    width: int | None  # None: that of the batch's longest row.
    multiple: int | None
    is_left: bool


def padding_rule(collator: Any) -> PaddingRule:
    tokenizer = collator.tokenizer
    strategy, _, width, _ = tokenizer._get_padding_truncation_strategies(
        padding=collator.padding, max_length=collator.max_length, verbose=False
    )
    if strategy.value == "do_not_pad":
        raise ValueError("the collator does not pad")
    names = tokenizer.model_input_names
    fillers = {"token_type_ids": tokenizer.pad_token_type_id, "special_tokens_mask": 1}
    fillers |= {"attention_mask": 0} if "attention_mask" in names else {}
    return PaddingRule(
        names[0],
        fillers | {names[0]: tokenizer.pad_token_id},
        width if strategy.value == "max_length" else None,
        collator.pad_to_multiple_of,
        {"left": True, "right": False}[tokenizer.padding_side],
    )
