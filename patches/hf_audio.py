"""The decoder that an `Audio` column of datasets gives for each clip. datasets >= 4."""

import functools
import sys
from collections.abc import Callable
from typing import Any

DECODERS = "datasets.features._torchcodec"


def is_decoder(value: object) -> bool:
    return type(value) is getattr(sys.modules.get(DECODERS), "AudioDecoder", None)


def decoder_of(samples: Callable[[], Any], encoded: dict[str, Any], open_real: Any) -> Any:
    """Return a decoder that gives `samples()` for the whole clip.

    Opening a clip takes longer than decoding a short one. So `open_real`, which returns the
    library's own decoder, is called only if anything else is asked of this one.
    """
    decoder: Any = object.__new__(_remembered_class())
    vars(decoder).update(_samples=samples, _hf_encoded=encoded, _open_real=open_real)
    return decoder


@functools.cache
def _remembered_class() -> type:
    base: Any = sys.modules[DECODERS].AudioDecoder

    class AudioDecoder(base):  # type: ignore[misc]
        def get_all_samples(self) -> Any:
            return self._samples()

        def __getitem__(self, key: str) -> Any:
            if key == "sampling_rate":
                return self._samples().sample_rate
            return super().__getitem__(key)

        def __getattr__(self, name: str) -> Any:
            if name.startswith("__") or "_decoder" in vars(self):
                raise AttributeError(f"'AudioDecoder' object has no attribute {name!r}")
            self.__dict__.update(vars(self._open_real()))
            return getattr(self, name)

        def __reduce_ex__(self, protocol: Any) -> Any:
            real = self._open_real()
            return object.__new__, (type(real),), vars(real)

    return AudioDecoder
