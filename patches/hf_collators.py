"""The collators of transformers that have a fast path. transformers >= 4.51, < 6."""

import os
import sys
from typing import Any, NamedTuple

from shim.patches import originals

_COLLATORS = "transformers.data.data_collator"
_TOKENIZERS = "transformers.tokenization_utils_base"


def is_released(collator: object, name: str, *methods: str, module: str = _COLLATORS) -> bool:
    """Whether `collator` is of the class `name`, makes tensors, and runs the library's own code.

    The code that is checked is `__call__` and `methods`.
    """
    cls = getattr(sys.modules.get(module), name, None)
    if cls is None or getattr(collator, "return_tensors", "pt") != "pt":
        return False
    owners = {}
    for method in ("__call__", *methods):
        owners[method] = next(base for base in cls.__mro__ if method in vars(base))
    if not isinstance(collator, cls):
        return False
    return all(originals.inherits(collator, owner, [method]) for method, owner in owners.items())


def is_encoding(obj: object) -> bool:
    """Whether this is what a tokenizer returns: a dict of columns, in its `data`."""
    return type(obj) is getattr(sys.modules.get(_TOKENIZERS), "BatchEncoding", None)


def has_released(tokenizer: object, *methods: str) -> bool:
    """Whether these methods of a tokenizer are the library's own."""
    return originals.inherits(tokenizer, sys.modules[_TOKENIZERS].PreTrainedTokenizerBase, methods)


def is_default(collator: Any) -> bool:
    if originals.is_original(collator, _COLLATORS):
        return bool(collator.__name__ in ("default_data_collator", "torch_default_data_collator"))
    return is_released(collator, "DefaultDataCollator")


class PaddingRule(NamedTuple):
    """How a collator pads the rows of a batch."""

    main: str  # This is the name of the column that has the tokens.
    fillers: dict[str, int]  # This has the padding value of each column that is padded.
    width: int | None  # If this is None, rows are padded to the longest in their batch.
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
    if "attention_mask" in names:
        fillers["attention_mask"] = 0
    fillers[names[0]] = tokenizer.pad_token_id
    return PaddingRule(
        main=names[0],
        fillers=fillers,
        width=width if strategy.value == "max_length" else None,
        multiple=collator.pad_to_multiple_of,
        # An unknown side raises, so that it is not taken for either of these.
        is_left={"left": True, "right": False}[tokenizer.padding_side],
    )


def has_its_generator(collator: Any) -> bool:
    """Whether a masking collator needs no generator, or has already made one in this process.

    A collator with a `seed` makes its generator at its first call in each process.
    """
    if getattr(collator, "seed", None) is None:
        return True
    pid = os.getpid()
    return collator.generator is not None and getattr(collator, "_generator_pid", pid) == pid
