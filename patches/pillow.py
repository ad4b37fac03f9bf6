"""The insides of Pillow's images, and of its tracebacks. Pillow >= 9."""

import sys
from collections.abc import Callable
from typing import Any

_PLAIN_FILES = ("PIL.JpegImagePlugin.JpegImageFile", "PIL.PngImagePlugin.PngImageFile")


def blank_like(image: Any, mode: str, size: tuple[int, int]) -> Any:
    """Return an image with no pixels set, and with the `info` that a result of `image` has."""
    return image._new(sys.modules["PIL.Image"].core.new(mode, size))


def with_info_of(image: Any, result: Any) -> Any:
    """Return an image with the very pixels of `result`, and the `info` of a result of `image`."""
    return image._new(result.im)


def arrow_array(image: Any) -> object | None:
    """Return a loaded image's own memory as an Arrow array, if that is one run without gaps.

    That needs Pillow 11.2. A read-only image is a view of other memory, with any strides.
    """
    core = image.im
    has_padded_rows = sys.modules["PIL.Image"].core.get_alignment() != 1
    if image.readonly or has_padded_rows or not hasattr(core, "__arrow_c_array__"):
        return None
    try:
        array: object = core.__arrow_c_array__()
    except ValueError:  # A large image is kept in several blocks.
        return None
    return array


def decoding_settings(image: Any) -> tuple[Any, ...] | None:
    """Return all but the file that decides the pixels of an image that has yet to be loaded.

    Return None unless it is a JPEG or a still PNG, whose loading `load_with` can stand in for.
    """
    cls = type(image)
    is_known = f"{cls.__module__}.{cls.__name__}" in _PLAIN_FILES
    if not is_known or getattr(image, "is_animated", False) or len(image.tile) != 1:
        return None
    tiles = [tuple(tile) for tile in image.tile]
    forgives = sys.modules["PIL.ImageFile"].LOAD_TRUNCATED_IMAGES
    return cls.__name__, image.mode, image.size, tiles, image.decoderconfig, forgives


def codec_versions() -> tuple[object, ...]:
    core = sys.modules["PIL.Image"].core
    return getattr(core, "jpeglib_version", None), getattr(core, "libjpeg_turbo_version", None)


def load_with(image: Any, write_pixels: Callable[[], object]) -> Any:
    """Do all that `ImageFile.load` does, but have `write_pixels` take the decoder's place."""
    image.map = None
    image.load_prepare()
    image.readonly = 0
    write_pixels()
    # A PNG passes over its pixels from here, to read any text and EXIF data that come after them.
    image.fp.seek(image.tile[0][2])
    image.tile = []
    image.load_end()
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    image.fp = None
    return sys.modules["PIL.Image"].Image.load(image)
