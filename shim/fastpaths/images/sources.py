"""Where a view's pixels come from: a JPEG yet to be decoded, an image or arrays."""

import contextlib
import io
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from shim import interrupts
from shim.fastpaths.images import jpeg
from shim.fastpaths.images.kernels import Array

CHANNELS = {"L": 1, "RGB": 3}  # The modes whose steps are known.


class Declined(Exception):
    """The real steps must do this image. They also raise whatever is wrong with it."""


class Source(NamedTuple):
    height: int
    width: int
    channels: int
    info: dict[Any, Any]  # Pillow's, which has the EXIF data.
    # From how many rows are needed, to bytes by image, row, column and channel. A fourth is unused.
    pixels: Callable[[int], Array]
    original: Callable[[], Any]  # What the user's code would hold.
    which: Array = np.zeros((1, 1), np.int32)  # The images among the pixels that are meant.


def source_of(value: Any) -> Source | None:
    """None for an image that only the real steps can take."""
    if type(value) is Source:
        return value
    is_known = value.mode in CHANNELS and type(value).__module__.startswith("PIL.")
    is_loaded = not getattr(value, "tile", None)
    return of_image(value) if is_known and is_loaded and all(value.size) else None


def real(value: Any) -> Any:
    return value.original() if type(value) is Source else value


def of_image(image: Image.Image) -> Source:
    mode, size = image.mode, image.size

    def pixels(rows: int) -> Array:
        data = image.tobytes("raw", "RGBX" if mode == "RGB" else mode)
        return np.frombuffer(data, np.uint8).reshape(1, image.height, image.width, -1)

    channels = CHANNELS[mode]
    return Source(*size[::-1], channels, image.info, pixels, lambda: image)


def _loads_plainly(image: Image.Image) -> bool:
    """If not, the real steps must get a fresh one: a failed load may pass the next time."""
    before = image.mode, image.size
    try:
        image.load()
    except Exception:
        interrupts.pass_on()
        image.close()
        return False
    return (image.mode, image.size) == before


def of_arrays(arrays: Array, indices: Array) -> Source:
    """A whole batch of images of one size: `arrays[indices]`."""
    pixels = arrays if arrays.ndim == 4 else arrays[..., None]
    _, height, width, channels = pixels.shape
    which = indices.astype(np.int32)[None]
    return Source(height, width, channels, {}, lambda _: pixels, lambda: None, which)


def open_file(
    path: Any, is_opened: bool, mode: str | None, may_wait: bool, data: bytes | None = None
) -> Any:
    """`Image.open`, on the path or on the file that `is_opened`, and then `convert(mode)`.

    A plain JPEG comes as a `Source`, if its decoding `may_wait`. `data` is the file's contents.
    """
    if data is not None and (mode is not None or may_wait):
        try:
            value = _opened(io.BytesIO(data), path, is_opened, mode, may_wait)
        except Exception:
            interrupts.pass_on()  # The file itself raises it again, under its own name.
        else:
            if mode is None and type(value) is not Source:
                value.filename = os.fspath(path)
            return value
    with open(path, "rb") if is_opened else contextlib.nullcontext(path) as file:
        return _opened(file, path, is_opened, mode, may_wait)


def _opened(file: Any, path: Any, is_opened: bool, mode: str | None, may_wait: bool) -> Any:
    image = Image.open(file)
    if not (may_wait and mode in (None, "RGB") and (found := jpeg.read(image))):
        if mode is not None:
            return image.convert(mode)
        return image if not may_wait or _loads_plainly(image) else Image.open(path)
    image.close()

    def original() -> Any:
        return open_file(path, is_opened, mode, may_wait=False)

    def pixels(rows: int) -> Array:
        try:
            return found.decode(rows)[None]
        except ValueError:
            raise Declined from None

    return Source(found.height, found.width, 3, image.info, pixels, original)
