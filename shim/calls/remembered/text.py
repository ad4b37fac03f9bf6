"""The tokenizers of the library `tokenizers`, which those of transformers call.

Each text has an entry of its own, since the texts of a batch differ from epoch to epoch.
"""

import functools
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

from shim.caching import store
from shim.calls.remembered.memo import UNREADABLE, Key, Memo, Reader, digest, plain
from shim.patches import tokenizers

KIND = "tokens"
# For each tokenizer, this has the size of its vocabulary, and that vocabulary's digest.
_vocabularies: weakref.WeakKeyDictionary[Any, tuple[int, str]] = weakref.WeakKeyDictionary()


def _identity_of(tokenizer: Any) -> bytes:
    """The settings are read for each call, since transformers changes them from call to call."""
    if not tokenizers.is_tokenizer(tokenizer):
        raise TypeError("a subclass may encode in any way")
    settings = tokenizers.settings(tokenizer)
    size = tokenizer.get_vocab_size(False)
    known = _vocabularies.get(tokenizer)
    if known is None or known[0] != size:
        known = size, digest(tokenizers.vocabulary(tokenizer))
        _vocabularies[tokenizer] = known
    return store.key_of(known, settings)


def _key_of_text(
    tokenizer: Any,
    sequence: Any,
    pair: Any = None,
    is_pretokenized: Any = False,
    add_special_tokens: Any = True,
) -> Key:
    return Key(
        (_identity_of(tokenizer), plain((sequence, pair, is_pretokenized, add_special_tokens)))
    )


def _key_of_texts(
    tokenizer: Any, input: Any, is_pretokenized: Any = False, add_special_tokens: Any = True
) -> Key | None:
    """This is what all the texts' keys share. `_BatchMemo` adds each text."""
    if type(input) not in (list, tuple) or not input:
        return None
    shared = _identity_of(tokenizer), plain((is_pretokenized, add_special_tokens))
    return Key((shared, list(map(plain, input))))


def _state(encoding: Any, /, *args: Any, **kwargs: Any) -> bytes:
    return tokenizers.state_of(encoding)


def _encoding(state: bytes, /, *args: Any, **kwargs: Any) -> Any:
    return tokenizers.encoding_from(state)


class _BatchMemo(Memo):
    """Looks up each text of a batch, and has the library encode those that are missing."""

    def handle(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        started = perf_counter()
        key: Any = self._key_for(args, kwargs) if len(args) > 1 else None
        if key is None:
            return original(*args, **kwargs)
        tokenizer, texts, *rest = args
        shared, keyed_texts = key.arguments
        names = [self._name_of(Key((shared, text))) for text in keyed_texts]
        self._key_seconds = min(self._key_seconds, (perf_counter() - started) / len(names))
        entries = list(map(self._store.get, names))
        encodings = self._hits(entries, started)
        missing = [place for place, encoding in enumerate(encodings) if encoding is None]
        padding = tokenizer.padding
        # An entry must not be padded to the length of the other texts that it was encoded with.
        pads_to_longest = padding is not None and padding["length"] is None
        groups = [[place] for place in missing] if pads_to_longest else [missing]
        for group in filter(None, groups):
            some = [texts[place] for place in group]
            made = self._make(functools.partial(original, tokenizer, some, *rest, **kwargs))
            tokens = sum(map(len, made.result)) or 1
            for place, encoding in zip(group, made.result, strict=True):
                encodings[place] = encoding
                seconds = made.seconds * len(encoding) / tokens
                to_value = functools.partial(_state, encoding)
                self._keep_or_audit(names[place], entries[place], seconds, to_value)
        if self._store.is_off:
            return original(*args, **kwargs)
        if pads_to_longest:
            _pad(encodings, padding)
        return encodings

    def _hits(self, entries: list[store.Entry | None], started: float) -> list[Any]:
        """Return each entry's encoding, or None where it is missing or is to be audited."""
        encodings: list[Any] = [None] * len(entries)
        found = [(place, entry) for place, entry in enumerate(entries) if entry is not None]
        if self._is_audit_due:
            found = found[1:]
        for place, entry in found:
            state = self._decoded(entry)
            if state is not UNREADABLE:
                encodings[place] = tokenizers.encoding_from(state)
        seconds = (perf_counter() - started) / len(entries)
        for _, entry in found:
            self._count_hit(entry, seconds)
        return encodings


def _pad(encodings: list[Any], padding: dict[str, Any]) -> None:
    """Each length is already a multiple of `pad_to_multiple_of`, so the longest is too."""
    longest = max(map(len, encodings))
    names = ("direction", "pad_id", "pad_type_id", "pad_token")
    for encoding in encodings:
        encoding.pad(longest, **{name: padding[name] for name in names})


_reader = functools.partial(Reader, KIND, "tokenizers", reads_files=False)
READERS = [
    _reader("Tokenizer.encode", _key_of_text, _state, _encoding),
    _reader("Tokenizer.encode_batch", _key_of_texts, handler_class=_BatchMemo),
    _reader("Tokenizer.encode_batch_fast", _key_of_texts, handler_class=_BatchMemo),
]
