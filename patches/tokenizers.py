"""All that decides how a tokenizer of the library `tokenizers` encodes. tokenizers >= 0.19."""

import re
import sys
from typing import Any

# These settings make a model choose among a text's encodings at random.
_SAMPLING = ("dropout", "alpha", "nbest_size")
_MODEL_SETTINGS = (
    *("unk_token", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk"),
    *("byte_fallback", "ignore_merges", "max_input_chars_per_word"),
)
# The library writes the ranges of a pair's two texts in any order.
_SWAPPED_RANGES = re.compile(rb'("sequence_ranges":\{)("1":\{[^}]*\}),("0":\{[^}]*\})')


def is_encoding(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("tokenizers"), "Encoding", None)


def is_added_token(value: object) -> bool:
    """The `repr` of such a token has all that it holds."""
    return type(value) is getattr(sys.modules.get("tokenizers"), "AddedToken", None)


def is_tokenizer(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("tokenizers"), "Tokenizer", None)


def settings(tokenizer: Any) -> tuple[Any, ...]:
    """Return all of a tokenizer but its vocabulary, which is slow to read.

    Raise if it samples, or has a part that is written in Python.
    """
    model = tokenizer.model
    if any(getattr(model, name, None) for name in _SAMPLING):
        raise ValueError("the tokenizer samples")
    stages = tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.post_processor
    added = tokenizer.get_added_tokens_decoder()
    return (
        type(model).__name__,
        [getattr(model, name, None) for name in _MODEL_SETTINGS],
        [None if stage is None else stage.__getstate__() for stage in stages],
        [(number, token.__getstate__()) for number, token in sorted(added.items())],
        tokenizer.get_vocab_size(False),
        tokenizer.encode_special_tokens,
        tokenizer.truncation,
        tokenizer.padding,
    )


def vocabulary(tokenizer: Any) -> bytes:
    state: bytes = tokenizer.model.__getstate__()
    return state


def state_of(encoding: Any) -> bytes:
    """Return bytes that are the same for equal encodings."""
    state: bytes = encoding.__getstate__()
    return _SWAPPED_RANGES.sub(rb"\1\3,\2", state) if encoding.n_sequences > 1 else state


def encoding_from(state: bytes) -> Any:
    """The state is JSON, which the library parses without running any code."""
    encoding = sys.modules["tokenizers"].Encoding()
    encoding.__setstate__(state)
    return encoding
