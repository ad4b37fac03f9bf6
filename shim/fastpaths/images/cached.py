"""The option `cache` on the image path: each file's pixels, up to its first random step."""

import itertools
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from shim.fastpaths.images import sources
from shim.fastpaths.images.draws import Draws
from shim.fastpaths.images.runs import apply_each
from shim.fastpaths.images.sources import Declined, Source
from shim.fastpaths.images.steps import Kind, Step, drawn_by
from shim.fastpaths.images.views import View
from shim.memory.cache import SharedCache

_LENGTH = 4  # An entry has its header's length in so many bytes, that header, and the pixels.


class CachedPictures:
    """It does the first `steps`, as many as are known, draw nothing and leave a Pillow image."""

    def __init__(
        self,
        cache: SharedCache,
        open_image: Callable[[Any, bool], Any],
        mode: str | None,
        steps: Sequence[Step],
    ) -> None:
        self._open, self._mode, self._draws = open_image, mode, Draws()
        self.steps = list(itertools.takewhile(_is_fixed, steps))
        described = [step.description for step in self.steps]
        self.claim = cache.claim("pictures", os.getcwd(), mode, described)

    def has(self, path: Any) -> bool:
        return self.claim.get(os.fsencode(path)) is not None

    def __call__(self, path: Any) -> Any:
        """A `Source`, or else what the real steps give."""
        key, cache = os.fsencode(path), self.claim.cache
        if (entry := self.claim.get(key)) is not None:
            cache.hits += 1
            start = _LENGTH + int.from_bytes(entry[:_LENGTH])
            shape, *rest = pickle.loads(entry[_LENGTH:start])
            return self._source(path, np.ndarray(shape, np.uint8, entry, start), *rest)
        cache.misses += 1
        source = sources.source_of(value := self._open(path, True))
        if source is not None:
            try:
                return self._loaded(path, source)
            except Declined:
                pass
        return self._real(value)

    def _loaded(self, path: Any, source: Source) -> Source:
        view = start_view = View.of(source)
        for step in self.steps:
            view = step.apply(view, self._draws)
        if view is not start_view:
            source = sources.of_image(view.image())
        if not self.claim.has_room:
            return source
        pixels = source.pixels(source.height)
        # What `Image.open` itself returns has a class and attributes that its pixels do not give.
        rest = source.info, view is not start_view or self._mode is not None
        header = pickle.dumps((pixels.shape, *rest))
        self.claim.put(os.fsencode(path), [len(header).to_bytes(_LENGTH), header, pixels])
        return self._source(path, pixels, *rest)

    def _source(self, path: Any, pixels: Any, info: dict[Any, Any], is_plain: bool) -> Source:
        _, height, width, depth = pixels.shape

        def original() -> Any:
            if not is_plain:
                return self._real(self._open(path, False))
            mode, layout = ("L", "L") if depth == 1 else ("RGB", "RGBX")
            image = Image.frombytes(mode, (width, height), pixels.data, "raw", layout)
            image.info = info
            return image

        return Source(height, width, min(depth, 3), info, lambda _: pixels, original)

    def _real(self, value: Any) -> Any:
        return apply_each([step.real for step in self.steps], sources.real(value))


def _is_fixed(step: Step) -> bool:
    return step.kind in (Kind.PLACES, Kind.RESIZE) and not drawn_by([step])
