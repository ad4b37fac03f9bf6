"""Where a view's pixels come from: a JPEG yet to be decoded, an image or arrays."""

import contextlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from shim import interrupts
from shim.fastpaths.images import jpeg, pixels
from shim.fastpaths.images.kernels import Array

FilePath = str | Path
CHANNELS = {"L": 1, "RGB": 3}  # The steps are known only for images of these modes.
# An image of these formats has its pixels once it has no tiles left to decode.
_LOADED_ONCE = ("JPEG", "MPO", "PNG", "BMP", "PPM", "TIFF")


class Declined(Exception):
    """The real transforms must process this image. They also raise any error that it causes."""


class Source(NamedTuple):
    """An image, or a batch of images of one size, whose pixels may be yet to be decoded."""

    height: int
    width: int
    channels: int
    info: dict[Any, Any]  # This is Pillow's `info`, which has the EXIF data.
    # This is told how many rows are needed, from the top. It returns bytes by image, row, column
    # and channel. If there is a fourth channel, it is unused.
    pixels: Callable[[int], Array]
    original: Callable[[], Any]  # This returns the image that the user's code would hold.
    which: Array = np.zeros((1, 1), np.int32)  # These index the images in `pixels` that are meant.


def source_of(value: Any) -> Source | None:
    """Return the source for an image, or None if only the real transforms can take it."""
    if type(value) is Source:
        return value
    if type(value) is np.ndarray:  # The caller knows that it is RGB, and goes to `ToTensor`.
        height, width, channels = value.shape
        return Source(height, width, channels, {}, lambda _: value[None], lambda: value)
    if is_pillows(value) and value.mode in CHANNELS and is_loaded(value) and all(value.size):
        return of_image(value)
    return None


def is_pillows(value: object) -> bool:
    """Whether this is an image of one of Pillow's own classes."""
    cls = type(value)
    return issubclass(cls, Image.Image) and cls.__module__.startswith("PIL.")


def is_loaded(image: Image.Image) -> bool:
    """Whether an image's pixels are in memory. Some formats' files need a `load` after any seek."""
    if type(image) is Image.Image:
        return True
    return not getattr(image, "tile", None) and image.format in _LOADED_ONCE


def real(value: Any) -> Any:
    """Return the Pillow image that the user's code would hold in place of `value`."""
    return value.original() if type(value) is Source else value


def of_image(image: Image.Image) -> Source:
    mode = image.mode
    width, height = image.size

    def read(rows: int) -> Array:
        return np.asarray(pixels.read(image))[None]

    return Source(height, width, CHANNELS[mode], image.info, read, lambda: image)


def _loads_plainly(image: Image.Image) -> bool:
    """Load the image, and return whether that worked and left its mode and size as they were.

    If not, the real transforms must get a freshly opened image, since a load that has failed may
    pass when it is tried again.
    """
    before = image.mode, image.size
    try:
        image.load()
    except Exception:
        interrupts.pass_on()
        image.close()
        return False
    return (image.mode, image.size) == before


def of_arrays(arrays: Array, indices: Array) -> Source:
    """Return the source for `arrays[indices]`, a whole batch of images of one size."""
    images = arrays if arrays.ndim == 4 else arrays[..., None]
    _, height, width, channels = images.shape
    which = indices.astype(np.int32)[None]
    return Source(height, width, channels, {}, lambda _: images, lambda: None, which)


def open_file(
    path: FilePath, is_opened: bool, mode: str | None, may_wait: bool, data: bytes | None = None
) -> Any:
    """Do what `Image.open` and then `convert(mode)` do.

    Args:
        path: The image's file.
        is_opened: Whether the user's code opens the file itself, and gives that to `Image.open`.
        mode: The mode to convert the image to, if any.
        may_wait: Whether decoding may be put off. A plain JPEG is then returned as a `Source`.
        data: The file's contents, if they have been read already.
    """
    if data is not None and (mode is not None or may_wait):
        try:
            value: Any = _open_image(io.BytesIO(data), path, is_opened, mode, may_wait)
        except Exception:
            interrupts.pass_on()  # Opening the file below raises the error again, with its name.
        else:
            if mode is None and type(value) is not Source:
                value.filename = os.fspath(path)
            return value
    with open(path, "rb") if is_opened else contextlib.nullcontext(path) as file:
        return _open_image(file, path, is_opened, mode, may_wait)


def _open_image(
    file: FilePath | IO[bytes], path: FilePath, is_opened: bool, mode: str | None, may_wait: bool
) -> Image.Image | Source:
    image = Image.open(file)
    undecoded = None
    if may_wait and mode in (None, "RGB"):
        undecoded = jpeg.read(image)
    if undecoded is None:
        if mode is not None:
            return image.convert(mode)
        if may_wait and not _loads_plainly(image):
            return Image.open(path)
        return image
    image.close()

    def original() -> Any:
        return open_file(path, is_opened, mode, may_wait=False)

    def decode(rows: int) -> Array:
        try:
            return undecoded.decode(rows)[None]
        except ValueError:
            raise Declined from None

    return Source(undecoded.height, undecoded.width, 3, image.info, decode, original)
