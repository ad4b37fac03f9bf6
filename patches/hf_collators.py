"""The collators of transformers that have a fast path. transformers >= 4.51, < 6."""

import os
import sys
from typing import Any, NamedTuple

from shim.patches import originals

_COLLATORS = "transformers.data.data_collator"
_TOKENIZERS = "transformers.tokenization_utils_base"


def is_released(collator: object, name: str, *methods: str, module: str = _COLLATORS) -> bool:
    """Whether it is of this class, makes tensors, and has the library's own `methods` for that."""
    cls = getattr(sys.modules.get(module), name, None)
    if cls is None or getattr(collator, "return_tensors", "pt") != "pt":
        return False
    owners = [
        (next(base for base in cls.__mro__ if m in vars(base)), m) for m in ("__call__", *methods)
    ]
    return isinstance(collator, cls) and all(
        originals.inherits(collator, o, [m]) for o, m in owners
    )


def is_encoding(obj: object) -> bool:
    """Whether this is what a tokenizer returns: a dict of columns, in its `data`."""
    return type(obj) is getattr(sys.modules.get(_TOKENIZERS), "BatchEncoding", None)


def has_released(tokenizer: object, *methods: str) -> bool:
    return originals.inherits(tokenizer, sys.modules[_TOKENIZERS].PreTrainedTokenizerBase, methods)


def is_default(collator: Any) -> bool:
    if originals.is_original(collator, _COLLATORS):
        return bool(collator.__name__ in ("default_data_collator", "torch_default_data_collator"))
    return is_released(collator, "DefaultDataCollator")


class PaddingRule(NamedTuple):
    main: str
    fillers: dict[str, int]  # For each column that is padded.
    width: int | None  # None: that of the batch's longest row.
    multiple: int | None
    is_left: bool


def padding_rule(collator: Any, has_settings: bool) -> PaddingRule:
    tokenizer = collator.tokenizer
    strategy, _, width, _ = tokenizer._get_padding_truncation_strategies(
        padding=collator.padding if has_settings else True,
        max_length=collator.max_length if has_settings else None,
        verbose=False,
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


def has_its_generator(collator: Any) -> bool:
    """A masking collator with a `seed` makes its generator at its first call in each process."""
    pid = getattr(collator, "_generator_pid", os.getpid())
    return getattr(collator, "seed", None) is None or (
        collator.generator is not None and pid == os.getpid()
    )
