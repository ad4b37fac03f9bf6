"""The option `cache` on the image path. It keeps each file's pixels up to the first random step."""

import itertools
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from shim.fastpaths.images import sources
from shim.fastpaths.images.draws import Draws
from shim.fastpaths.images.kernels import Array
from shim.fastpaths.images.runs import apply_each
from shim.fastpaths.images.sources import Declined, FilePath, Source
from shim.fastpaths.images.steps import Kind, Step, drawn_by
from shim.fastpaths.images.views import View
from shim.memory.cache import SharedCache

# An entry starts with the length of its header, in so many bytes. The header and the pixels follow.
_LENGTH_BYTES = 4


class CachedPictures:
    """Opens images and applies the first steps to them, through the cache.

    It takes on as many of the first `steps` as draw nothing and leave a Pillow image.
    """

    def __init__(
        self,
        cache: SharedCache,
        open_image: Callable[[Any, bool], Any],
        mode: str | None,
        steps: Sequence[Step],
    ) -> None:
        self._open = open_image
        self._mode = mode
        self._draws = Draws()
        self.steps = list(itertools.takewhile(_can_be_cached, steps))
        described = [step.description for step in self.steps]
        self.claim = cache.claim("pictures", os.getcwd(), mode, described)

    def has(self, path: FilePath) -> bool:
        return self.claim.get(os.fsencode(path)) is not None

    def __call__(self, path: FilePath) -> Any:
        """Return the image after the cached steps: a `Source`, or what the real transforms give."""
        cache = self.claim.cache
        entry = self.claim.get(os.fsencode(path))
        if entry is not None:
            cache.hits += 1
            pixels_start = _LENGTH_BYTES + int.from_bytes(entry[:_LENGTH_BYTES])
            shape, info, is_plain = pickle.loads(entry[_LENGTH_BYTES:pixels_start])
            pixels = np.ndarray(shape, np.uint8, entry, pixels_start)
            return self._source(path, pixels, info, is_plain)
        cache.misses += 1
        value = self._open(path, True)
        source = sources.source_of(value)
        if source is not None:
            try:
                return self._transform_and_store(path, source)
            except Declined:
                pass
        return self._apply_real_steps(value)

    def _transform_and_store(self, path: FilePath, source: Source) -> Source:
        start = View.of(source)
        view = start
        for step in self.steps:
            view = step.apply(view, self._draws)
        is_changed = view is not start
        if is_changed:
            source = sources.of_image(view.image())
        if not self.claim.has_room:
            return source
        pixels = source.pixels(source.height)
        # A plain image can be rebuilt from its pixels. What `Image.open` itself returns cannot,
        # since it has a class and attributes of its own.
        is_plain = is_changed or self._mode is not None
        header = pickle.dumps((pixels.shape, source.info, is_plain))
        self.claim.put(os.fsencode(path), [len(header).to_bytes(_LENGTH_BYTES), header, pixels])
        return self._source(path, pixels, source.info, is_plain)

    def _source(
        self, path: FilePath, pixels: Array, info: dict[Any, Any], is_plain: bool
    ) -> Source:
        _, height, width, depth = pixels.shape

        def original() -> Any:
            if not is_plain:
                return self._apply_real_steps(self._open(path, False))
            mode = "L" if depth == 1 else "RGB"
            layout = "L" if depth == 1 else "RGBX"
            image = Image.frombytes(mode, (width, height), pixels.data, "raw", layout)
            image.info = info
            return image

        return Source(height, width, min(depth, 3), info, lambda _: pixels, original)

    def _apply_real_steps(self, value: Any) -> Any:
        return apply_each([step.real for step in self.steps], sources.real(value))


def _can_be_cached(step: Step) -> bool:
    return step.kind in (Kind.PLACES, Kind.RESIZE) and not drawn_by([step])
