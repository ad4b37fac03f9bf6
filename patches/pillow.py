"""The insides of Pillow's images, and of its tracebacks. Pillow >= 9."""

import io
import os
import sys
import traceback
from typing import Any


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


def file_of(error: BaseException) -> str | None:
    """Return the file that Pillow was reading when it raised. Most of its messages do not say."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not any(frame.f_globals.get("__name__", "").startswith("PIL.") for frame in frames):
        return None
    image_file = getattr(sys.modules.get("PIL.ImageFile"), "ImageFile", ())
    for frame in reversed(frames):
        for value in frame.f_locals.values():
            if type(value) is io.BufferedReader and not isinstance(value.name, int):
                return os.fsdecode(value.name)
            if issubclass(type(value), image_file) and getattr(value, "filename", None):
                return os.fsdecode(value.filename)
    return None
