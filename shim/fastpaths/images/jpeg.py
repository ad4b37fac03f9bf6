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
_MARKER = 0xFF
_START_OF_SCAN = 0xDA
_END = b"\xff\xd9"
_HEIGHT_OFFSET = 5  # In a frame's header, the height follows the marker, a length and a precision.
_BASELINE_FRAMES = (0xC0, 0xC1)
# These mark Huffman and quantisation tables, the restart interval, a comment and application data.
_HARMLESS = frozenset((0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)))


class Jpeg:
    """The bytes of a baseline JPEG. `height_at` is where its header has the height."""

    def __init__(self, data: bytearray, height_at: int) -> None:
        self._data = data
        self._height_at = height_at
        self.height, self.width = struct.unpack_from(">HH", data, height_at)

    def decode(self, rows: int) -> Array:
        """Return the image with four bytes for each pixel. Only the first `rows` are decoded."""
        pixels = np.empty((self.height, self.width, 4), np.uint8)
        rows = min(rows + _SMOOTHED_ROWS, self.height)
        struct.pack_into(">H", self._data, self._height_at, rows)
        image = Image.frombuffer("RGBX", (self.width, rows), pixels, "raw", "RGBX", 0, 1)
        image.frombytes(self._data, "jpeg", "RGB", "")
        return pixels


def read(image: Image.Image) -> Jpeg | None:
    """Read an image that Pillow has opened but not loaded, if it is a plain JPEG."""
    if type(image) is not JpegImagePlugin.JpegImageFile or image.mode != "RGB" or not image.fp:
        return None
    image.fp.seek(0)
    if not _is_exact():
        return None
    return _parse(bytearray(image.fp.read()))


def _parse(data: bytearray) -> Jpeg | None:
    """Walk the markers up to the first scan. Return None unless the file can be cut short."""
    at = 2  # The file starts with a marker of two bytes.
    frames: list[int] = []
    while at + 4 < len(data) and data[at] == _MARKER:
        kind, length = struct.unpack_from(">BH", data, at + 1)
        if kind == _START_OF_SCAN:
            has_all_colours = data[at + 4] == 3
            if len(frames) != 1 or not has_all_colours:
                return None
            has_end_marker = data.rfind(_END, at) > at + length
            return Jpeg(data, frames[0] + _HEIGHT_OFFSET) if has_end_marker else None
        if kind in _BASELINE_FRAMES:
            frames.append(at)
        elif kind not in _HARMLESS:
            break
        at += 2 + length
    return None


@functools.cache
def _is_exact() -> bool:
    """Return whether the installed Pillow decodes as Note [Cutting a JPEG short] says."""
    noise = np.random.default_rng(0).integers(256, size=(48, 24, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).save(file, "JPEG", subsampling="4:2:0")
    expected = np.asarray(Image.open(file))
    jpeg = _parse(bytearray(file.getvalue()))
    if jpeg is None:
        return False
    try:
        for rows in (16, 31, 48):
            decoded = jpeg.decode(rows)[:rows, :, :3]
            if not np.array_equal(decoded, expected[:rows]):
                return False
    except (ValueError, TypeError):
        return False
    return True
