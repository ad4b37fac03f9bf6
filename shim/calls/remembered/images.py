"""The calls of Pillow, OpenCV and torchvision that decode an image."""

import functools
import io
from typing import Any

import numpy as np
import torch

from shim.caching import files
from shim.calls.remembered.memo import Key, Reader, digest, key_of_path, plain
from shim.memory.buffers import is_readable
from shim.patches import pillow

KIND = "images"


def _key_of_image(image: Any, /) -> Key | None:
    """Pillow calls `load` before each use of an image, which has tiles only the first time."""
    settings = pillow.decoding_settings(image) if image.tile else None
    if settings is None:
        return None
    file = image.fp
    arguments = settings, pillow.codec_versions()
    if type(file) is io.BytesIO:
        return Key((arguments, digest(file.getvalue())))
    if type(file) is io.BufferedReader and files.is_path(file.name):
        return Key(arguments, [files.identify(file.name, file.fileno())])
    return None


def _pixels_of(access: object, image: Any) -> Any:
    from shim.fastpaths.images import pixels

    if image.mode == "RGB":
        return pixels.with_depth(pixels.read(image), 3)
    return np.frombuffer(image.tobytes(), np.uint8)


def _load_from(stored: Any, image: Any) -> Any:
    from shim.fastpaths.images import pixels

    def write() -> None:
        if image.mode == "RGB":
            pixels.written(image, functools.partial(pixels.copy, stored))
        else:
            image.frombytes(stored.data)

    return pillow.load_with(image, write)


def _key_of_array(data: Any, /, *args: Any, **kwargs: Any) -> Key | None:
    if type(data) is not np.ndarray or data.dtype != np.uint8 or not data.flags.c_contiguous:
        return None
    return Key((plain((args, kwargs)), data.shape, digest(data)))


def _key_of_tensor(data: Any, /, *args: Any) -> Key | None:
    if not is_readable(data) or data.dtype is not torch.uint8:
        return None
    return _key_of_array(np.from_dlpack(data), *args)


def _operator(name: str, key: Any) -> Reader:
    """torchvision's functions call its operators, however they were imported themselves."""
    path = f"ops.image.{name}"
    return Reader(KIND, "torch", path, key, requires="torchvision.io", packages=("torchvision",))


READERS = [
    Reader(
        KIND,
        "PIL.ImageFile",
        "ImageFile.load",
        _key_of_image,
        to_value=_pixels_of,
        from_value=_load_from,
        is_copied=False,
    ),
    Reader(KIND, "cv2", "imread", key_of_path),
    Reader(KIND, "cv2", "imdecode", _key_of_array),
    _operator("read_file", key_of_path),
    _operator("decode_image", _key_of_tensor),
    _operator("decode_jpeg", _key_of_tensor),
    _operator("decode_png", _key_of_tensor),
]
