"""The calls that decode a sound, and the `Audio` columns of datasets."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from shim import interrupts
from shim.caching import files
from shim.calls.remembered.memo import Key, Memo, Reader, digest, key_of_path, plain
from shim.patches import hf_audio

KIND = "audio"
# A program may well read only a part of a longer clip, which would be quicker than all of it.
_LONGEST_SECONDS = 60


def _key_of_clip(feature: Any, value: Any, token_per_repo_id: Any = None) -> Key | None:
    settings = plain((vars(feature), value["path"]))
    if value["bytes"] is not None:
        return Key((settings, digest(value["bytes"])))
    identity = files.identify(value["path"])
    return Key(settings, [identity]) if identity.size > 0 else None


class _ClipMemo(Memo):
    """Before datasets 4, a clip is a dict that holds its samples. Since then it is a decoder."""

    _gives_dicts = False

    def handle(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if hf_audio.DECODERS not in sys.modules:
            if self._gives_dicts:
                return super().handle(original, *args, **kwargs)
            clip = original(*args, **kwargs)
            self._gives_dicts = type(clip) is dict
            return clip
        open_real = functools.partial(original, *args, **kwargs)
        if self._key_for(args, kwargs) is None:
            return open_real()
        opened: list[Any] = []

        def decode(*args: Any, **kwargs: Any) -> Any:
            opened.append(open_real())
            return _fields_of_samples(opened[0])

        fields = super().handle(decode, *args, **kwargs)
        if type(fields) is not dict:
            return opened[0] if fields is _UNTOUCHED else open_real()
        encoded = {name: args[1][name] for name in ("path", "bytes")}
        return hf_audio.decoder_of(functools.partial(_samples, fields), encoded, open_real)


# Neither of these can be stored. The decoder has not been read from, or has failed.
_UNTOUCHED = object()
_FAILED = object()


def _fields_of_samples(decoder: Any) -> object:
    if not hf_audio.is_decoder(decoder):
        return _UNTOUCHED
    if not 0 < (decoder.metadata.duration_seconds_from_header or 0) <= _LONGEST_SECONDS:
        return _UNTOUCHED
    try:
        return dict(vars(decoder.get_all_samples()))
    except Exception:
        interrupts.pass_on()
        return _FAILED  # The program gets that error if it reads the clip.


def _samples(fields: dict[str, Any]) -> Any:
    """Return new `AudioSamples`, as each call of the real decoder does."""
    return sys.modules["torchcodec"].AudioSamples(**fields | {"data": fields["data"].clone()})


READERS = [
    Reader(KIND, "soundfile", "read", key_of_path),
    Reader(KIND, "torchaudio", "load", key_of_path, packages=("torchcodec",)),
    Reader(KIND, "scipy.io.wavfile", "read", key_of_path),
    Reader(
        KIND,
        "librosa",
        "load",
        key_of_path,
        requires="librosa.core.audio",
        packages=("soundfile", "soxr"),
    ),
    Reader(
        KIND,
        "datasets.features.audio",
        "Audio.decode_example",
        _key_of_clip,
        packages=("torchcodec", "soundfile"),
        handler_class=_ClipMemo,
    ),
]
