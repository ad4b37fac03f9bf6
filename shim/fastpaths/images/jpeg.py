"""Decoding just the top of a JPEG, with Pillow's decoder, into an array.

Note [Cutting a JPEG short]
A baseline JPEG is stored from the top down. If its header claims fewer rows, the decoder stops
there, and gives the same pixels but for the last two rows, whose colours are smoothed with those
below. It still reads the markers in the rest of the file, and raises for a bad one. But it does not
notice that data is missing, so a file with no end marker is left to the real code.
"""

import functools
import io
import struct

import numpy as np
from PIL import Image, JpegImagePlugin

from shim.fastpaths.images.kernels import Array

_SMOOTHED_ROWS = 2
_MARKER, _START_OF_SCAN, _END = 0xFF, 0xDA, b"\xff\xd9"
_BASELINE_FRAMES = (0xC0, 0xC1)
# Huffman and quantisation tables, the restart interval, a comment, and application data.
_HARMLESS = frozenset((0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)))


class Jpeg:
    def __init__(self, data: bytearray, height_at: int) -> None:
        self._data, self._height_at = data, height_at
        self.height, self.width = struct.unpack_from(">HH", data, height_at)

    def decode(self, rows: int) -> Array:
        """Four bytes a pixel. Only the first `rows` hold anything."""
        pixels = np.empty((self.height, self.width, 4), np.uint8)
        rows = min(rows + _SMOOTHED_ROWS, self.height)
        struct.pack_into(">H", self._data, self._height_at, rows)
        image = Image.frombuffer("RGBX", (self.width, rows), pixels, "raw", "RGBX", 0, 1)
        image.frombytes(self._data, "jpeg", "RGB", "")
        return pixels


def read(image: Image.Image) -> Jpeg | None:
    """For an image that Pillow has opened and not yet loaded. None if it is not a plain JPEG."""
    if type(image) is not JpegImagePlugin.JpegImageFile or image.mode != "RGB" or not image.fp:
        return None
    image.fp.seek(0)
    return _parse(bytearray(image.fp.read())) if _is_exact() else None


def _parse(data: bytearray) -> Jpeg | None:
    at, frames = 2, list[int]()
    while at + 4 < len(data) and data[at] == _MARKER:
        kind, length = struct.unpack_from(">BH", data, at + 1)
        if kind == _START_OF_SCAN:
            has_all_colours = data[at + 4] == 3
            is_plain = len(frames) == 1 and has_all_colours and data.rfind(_END, at) > at + length
            return Jpeg(data, frames[0] + 5) if is_plain else None
        if kind in _BASELINE_FRAMES:
            frames.append(at)
        elif kind not in _HARMLESS:
            break
        at += 2 + length
    return None


@functools.cache
def _is_exact() -> bool:
    """Whether the installed Pillow decodes like this."""
    noise = np.random.default_rng(0).integers(256, size=(48, 24, 3), dtype=np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG", subsampling="4:2:0")
    expected, jpeg = np.asarray(Image.open(file)), _parse(bytearray(file.getvalue()))
    try:
        return jpeg is not None and all(
            np.array_equal(jpeg.decode(rows)[:rows, :, :3], expected[:rows])
            for rows in (16, 31, 48)
        )
    except (ValueError, TypeError):
        return False
