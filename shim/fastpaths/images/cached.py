"""The cache on the image path. It keeps each file's pixels up to the first random step."""

import itertools
import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import PIL

from shim.caching import files, store, values
from shim.caching.store import Store
from shim.fastpaths.images import pixels, sources
from shim.fastpaths.images.draws import Draws
from shim.fastpaths.images.kernels import Array
from shim.fastpaths.images.runs import apply_each
from shim.fastpaths.images.sources import Declined, FilePath, Source
from shim.fastpaths.images.steps import Kind, Step, drawn_by
from shim.fastpaths.images.views import View
from shim.patches import pillow, stdlib_warnings

KIND = "images"


class CachedPictures:
    """Opens images and applies the first steps to them, through the cache.

    It takes on as many of the first `steps` as draw nothing and leave a Pillow image. An entry has
    only pixels, so the rest of the steps must make a tensor of them.
    """

    def __init__(
        self,
        entries: Store,
        open_image: Callable[[Any, bool], Any],
        mode: str | None,
        steps: Sequence[Step],
    ) -> None:
        self.store = entries
        self._open = open_image
        self._draws = Draws()
        self.steps = list(itertools.takewhile(_can_be_cached, steps))
        described = [step.description for step in self.steps]
        releases = PIL.__version__, pillow.codec_versions(), _release_of_torchvision()
        self._signature = store.key_of("pictures", releases, mode, described)
        if entries.folder is None:
            entries.memory.make_room_for(self._signature)

    def key_of(self, path: FilePath) -> bytes | None:
        """Return the key of a file as it is now, or None if a change to it might not show."""
        identity = files.identify(path)
        if not identity.is_settled or self.store.is_off:
            return None
        forgives = sys.modules["PIL.ImageFile"].LOAD_TRUNCATED_IMAGES
        return store.key_of(self._signature, identity[:4], forgives)

    def __call__(self, path: FilePath, key: bytes | None) -> Any:
        """Return the image after the cached steps: a `Source`, or what the real transforms give."""
        started = perf_counter()
        entry = None if key is None else self.store.view(key)
        if entry is not None:
            held = values.decode(entry.value, is_copied=False)
            self.store.count_hit(KIND, entry, perf_counter() - started)
            return self._source(path, held)
        self.store.use[KIND].misses += 1
        value, has_warned = stdlib_warnings.call_and_see(lambda: self._open(path, True))
        source = sources.source_of(value)
        if source is None:
            return self._apply_real_steps(value)
        try:
            source = self._transformed(source)
            if key is None or has_warned or self.store.is_full:
                return source
            stored = pixels.with_depth(source.pixels(source.height)[0], source.channels)
        except Declined:
            return self._apply_real_steps(value)
        if key == self.key_of(path):  # The file may have been written to while it was being read.
            self.store.put(KIND, key, perf_counter() - started, values.encode(stored))
        return self._source(path, stored)

    def _transformed(self, source: Source) -> Source:
        start = View.of(source)
        view = start
        for step in self.steps:
            view = step.apply(view, self._draws)
        return source if view is start else sources.of_image(view.image())

    def _source(self, path: FilePath, stored: Array) -> Source:
        height, width, channels = stored.shape

        def original() -> Any:
            return self._apply_real_steps(self._open(path, False))

        return Source(height, width, channels, {}, lambda _: stored[None], original)

    def _apply_real_steps(self, value: Any) -> Any:
        return apply_each([step.real for step in self.steps], sources.real(value))


def _release_of_torchvision() -> object:
    return getattr(sys.modules.get("torchvision"), "__version__", None)


def _can_be_cached(step: Step) -> bool:
    return step.kind in (Kind.PLACES, Kind.RESIZE) and not drawn_by([step])
