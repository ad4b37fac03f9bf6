"""An image whose crops, flips, padding and resize are noted, to be done together at the end."""

import functools
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from shim.fastpaths.images import kernels
from shim.fastpaths.images.kernels import Array, Resize
from shim.fastpaths.images.sources import Declined, Source, source_of

# Which of the rows, or columns, each place of the result has. An array has one line for each image
# or one for all, with -1 for padding.
Axis = range | Array
Padding = tuple[int, int, int, int]  # Left, top, right and bottom.
ROWS, COLUMNS = "rows", "columns"
_SAME = np.tile(np.arange(kernels.FILL + 1).astype(np.uint8), (3, 1))


class Fill(NamedTuple):
    colour: tuple[float, ...]  # For each channel.
    after: int  # How many steps had changed the values before it was filled in.


class View(NamedTuple):
    source: Source
    rows: Axis
    columns: Axis
    resize: Resize | None = None  # `rows` and `columns` are those of its result.
    fill: Fill | None = None
    has_info: bool = True  # Padding makes a new image, without Pillow's `info`.
    conversions: int = 0  # How many steps have changed its type or its values.

    @classmethod
    def of(cls, source: Source) -> "View":
        return cls(source, range(source.height), range(source.width))

    @property
    def size(self) -> tuple[int, int]:
        return _length(self.rows), _length(self.columns)

    @property
    def is_tensor(self) -> bool:
        return self.conversions > 0

    def cropped(self, top: Any, left: Any, height: int, width: int) -> "View":
        """`top` and `left` are ints, or arrays with one for each image."""
        rows, columns = _cropped(self.rows, top, height), _cropped(self.columns, left, width)
        return self._replace(rows=rows, columns=columns)

    def flipped(self, name: str, which: bool | Array) -> "View":
        axis = getattr(self, name)
        if isinstance(which, np.ndarray):
            axis = _as_array(axis)
            axis = axis.repeat(len(which) // len(axis), 0)
            axis[which] = axis[which, ::-1]
        elif which:
            axis = axis[::-1] if type(axis) is range else axis[:, ::-1]
        else:
            return self
        return self._replace(**{name: axis})

    def padded(self, padding: Padding, mode: str, colour: Any) -> "View":
        left, top, right, bottom = padding
        fill, channels, is_number = self.fill, self.source.channels, not isinstance(colour, tuple)
        is_mirrored_twice = mode != "constant" and max(padding) >= min(self.size)
        if self.is_tensor and (is_mirrored_twice or not is_number):
            raise Declined
        if mode == "constant":
            fill = Fill((colour,) * channels if is_number else colour, self.conversions)
            if len(fill.colour) != channels or self.fill not in (None, fill):
                raise Declined
        rows = _padded(self.rows, top, bottom, mode)
        columns = _padded(self.columns, left, right, mode)
        return self._replace(rows=rows, columns=columns, fill=fill, has_info=False)

    def resized(self, height: int, width: int, filter: Image.Resampling) -> "View":
        if self.is_tensor or min(height, width) < 1:
            raise Declined
        if (height, width) == self.size:
            return self
        view, rows, columns = self, self.rows, self.columns
        if self.resize or not (_is_box(rows) and _is_box(columns)):
            view = _of_image(self.image())
            rows, columns = view.rows, view.columns
        assert isinstance(rows, range)
        assert isinstance(columns, range)
        resize = Resize(rows, columns, height, width, filter)
        if view.source.channels == 3 and kernels.can_resize(resize):
            return view._replace(rows=range(height), columns=range(width), resize=resize)
        return _of_image(view.image().resize((width, height), filter))

    def image(self) -> Image.Image:
        channels, (height, width) = self.source.channels, self.size
        if self.fill is None and _is_box(self.rows) and _is_box(self.columns) and channels == 3:
            pixels, rows, columns = self._pixels()
            top, left = rows[0, 0], columns[0, 0]
            data = pixels[0, top : top + height, left : left + width].tobytes()
            image = Image.frombytes("RGB", (width, height), data, "raw", "RGBX")
        else:
            table, out = _SAME[:channels].copy(), np.empty((height, width, channels), np.uint8)
            table[:, kernels.FILL] = self.fill.colour if self.fill else 0
            self.write(table, out.transpose(2, 0, 1)[None])
            image = Image.frombytes("RGB" if channels == 3 else "L", (width, height), out.tobytes())
        image.info = self.source.info.copy() if self.has_info else {}
        return image

    def write(self, table: Array, out: Array) -> None:
        """`out` is by image, channel, row and column. `table` has each channel's values."""
        pixels, rows, columns = self._pixels()
        kernels.gather(
            pixels[..., : self.source.channels], self.source.which, rows, columns, table, out
        )

    def _pixels(self) -> tuple[Array, Array, Array]:
        """Decode and resize no more than is kept. The maps point into the result."""
        rows, columns = _as_array(self.rows), _as_array(self.columns)
        if self.resize is None:
            return self.source.pixels(rows.item(rows.argmax()) + 1), rows, columns
        kept_rows = _extent(self.rows)
        pixels = self.source.pixels(kernels.rows_read(self.resize, kept_rows))[0]
        kept_columns = _extent(self.columns)
        pixels = kernels.resized(pixels, self.resize, kept_rows, kept_columns)
        rows, columns = rows - kept_rows.start, columns - kept_columns.start
        return pixels[None], np.maximum(rows, -1), np.maximum(columns, -1)


def _of_image(image: Image.Image) -> View:
    source = source_of(image)
    assert source is not None
    return View.of(source)


def _length(axis: Axis) -> int:
    return len(axis) if isinstance(axis, range) else axis.shape[1]


def _is_box(axis: Axis) -> bool:
    return isinstance(axis, range) and axis.step == 1


def _extent(axis: Axis) -> range:
    """From the least place that it has to the greatest. Never empty."""
    if isinstance(axis, range):
        return axis if axis.step == 1 else axis[::-1]
    last = max(int(axis.max()), 0)
    return range(int(axis.min(where=axis >= 0, initial=last)), last + 1)


def _as_array(axis: Axis) -> Array:
    if isinstance(axis, range):
        return np.arange(axis.start, axis.stop, axis.step, dtype=np.int32)[None]
    return np.ascontiguousarray(axis)


def _cropped(axis: Axis, start: int | Array, length: int) -> Axis:
    if not isinstance(start, np.ndarray):
        if start < 0 or length < 1 or start + length > _length(axis):
            raise Declined
        window = slice(start, start + length)
        return axis[window] if isinstance(axis, range) else axis[:, window]
    axis = _as_array(axis)
    shape, strides = (len(axis), axis.shape[1] - length + 1, length), (*axis.strides, axis.itemsize)
    windows = np.ndarray(shape, axis.dtype, axis, 0, strides)
    return windows[0][start] if len(axis) == 1 else windows[np.arange(len(axis)), start]


def _padded(axis: Axis, before: int, after: int, mode: str) -> Axis:
    if not before + after:
        return axis
    if isinstance(axis, range):
        return _padded_range(axis, before, after, mode)
    places = _padded_range(range(axis.shape[1]), before, after, mode)[0]
    return np.where(places < 0, np.int32(-1), axis[:, places])


@functools.lru_cache(256)
def _padded_range(axis: range, before: int, after: int, mode: Any) -> Array:
    # Counted from 1 here, so that the constant, 0, becomes -1.
    padded: Array = np.pad(_as_array(axis) + 1, ((0, 0), (before, after)), mode) - 1
    return padded
