"""Reading and writing the pixels of grey and RGB images, in place where Pillow allows that.

Pixels are bytes by row, column and channel. An RGB pixel has a fourth byte, which means nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from shim import native
from shim.patches import pillow

# For each mode, this has the bytes in a pixel and Pillow's name for that layout.
_LAYOUTS = {"L": (1, "L"), "RGB": (4, "RGBX"), "HSV": (4, None)}


def read(image: Image.Image) -> Any:
    """Return a buffer with the pixels of a loaded image. It must not be written to."""
    shared = _shared(image)
    if shared is not None:
        return shared
    depth, layout = _LAYOUTS[image.mode]
    if layout is None:
        image = Image.merge("RGB", image.split())
    data = image.tobytes("raw", layout or "RGBX")
    return np.frombuffer(data, np.uint8).reshape(image.height, image.width, depth)


def written(image: Image.Image, write: Callable[[Any], object], is_blank: bool = True) -> Any:
    """Have `write` change a buffer with the pixels of an image that nobody else holds yet.

    Return the image. If it `is_blank`, then `write` must set every pixel.
    """
    shared = _shared(image)
    if shared is not None:
        write(shared)
        return image
    depth, layout = _LAYOUTS[image.mode]
    shape = (image.height, image.width, depth)
    pixels = np.empty(shape, np.uint8) if is_blank else read(image).copy()
    write(pixels)
    data = pixels.data if layout else pixels[..., :3].tobytes()
    image.frombytes(data, "raw", layout or image.mode)
    return image


def copy(source: Any, out: Any) -> None:
    """Copy pixels. Either side may have RGB in three bytes, as the cache does."""
    source = np.asarray(source)
    out = np.asarray(out)
    if source.shape == out.shape:
        out[...] = source
    elif native.IS_BUILT:
        native.kernels.repack(source, out)
    else:
        out[..., :3] = source[..., :3]


def with_depth(source: Any, depth: int) -> Any:
    """Return an array of these pixels with `depth` bytes for each. It may be the same memory."""
    source = np.asarray(source)
    if source.shape[2] == depth:
        return source
    out = np.empty((*source.shape[:2], depth), np.uint8)
    copy(source, out)
    return out


def _shared(image: Image.Image) -> Any:
    array = pillow.arrow_array(image) if native.IS_BUILT else None
    if array is None:
        return None
    address, length = native.kernels.arrow_address(array)
    width, height = image.size
    depth, _ = _LAYOUTS[image.mode]
    if length != height * width * depth:
        return None
    shape = (height, width, depth)
    return native.kernels.Memory(array, address, 1, shape, (width * depth, depth, 1))
