"""An image whose crops, flips, padding and resize are noted, to be done together at the end."""

import functools
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from shim.fastpaths.images import kernels, pixels
from shim.fastpaths.images.kernels import Array, Resize
from shim.fastpaths.images.sources import Declined, Source, source_of

# An axis says which row, or column, of the source each place of the result shows. As an array, it
# has one line for each image or one line for them all, and -1 stands for padding.
Axis = range | Array
Padding = tuple[int, int, int, int]  # The sides are in the order left, top, right and bottom.
ROWS = "rows"
COLUMNS = "columns"
# This lookup table leaves every byte of three channels as it is.
_IDENTITY_TABLE = np.tile(np.arange(kernels.FILL + 1).astype(np.uint8), (3, 1))


class Fill(NamedTuple):
    """The colour that an image has been padded with."""

    colour: tuple[float, ...]  # There is one value for each channel.
    after: int  # So many steps had changed the image's values before it was padded.


class View(NamedTuple):
    """A source, and the steps that have been applied to it. Its pixels are made at the end."""

    source: Source
    rows: Axis
    columns: Axis
    resize: Resize | None = None  # If there is a resize, `rows` and `columns` index its result.
    fill: Fill | None = None
    has_info: bool = True  # Padding makes a new image, without Pillow's `info`.
    conversions: int = 0  # So many steps have changed the image's type or its values.

    @classmethod
    def of(cls, source: Source) -> "View":
        return cls(source, range(source.height), range(source.width))

    @property
    def size(self) -> tuple[int, int]:
        return _length(self.rows), _length(self.columns)

    @property
    def is_tensor(self) -> bool:
        return self.conversions > 0

    def cropped(self, top: int | Array, left: int | Array, height: int, width: int) -> "View":
        """Crop the view. `top` and `left` are ints, or arrays with one int for each image."""
        rows = _cropped(self.rows, top, height)
        columns = _cropped(self.columns, left, width)
        return self._replace(rows=rows, columns=columns)

    def flipped(self, name: str, which: bool | Array) -> "View":
        """Reverse the axis called `name`. `which` says whether to, for all images or for each."""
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
        fill = self.fill
        channels = self.source.channels
        is_number = not isinstance(colour, tuple)
        is_mirrored_twice = mode != "constant" and max(padding) >= min(self.size)
        if self.is_tensor and (is_mirrored_twice or not is_number):
            raise Declined
        if mode == "constant":
            by_channel = (colour,) * channels if is_number else colour
            fill = Fill(by_channel, self.conversions)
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
        view = self
        # A view can note only one resize, of a plain box. Any other view is made an image first.
        if self.resize is not None or not (_is_box(self.rows) and _is_box(self.columns)):
            view = _of_image(self.image())
        rows = view.rows
        columns = view.columns
        assert isinstance(rows, range)
        assert isinstance(columns, range)
        resize = Resize(rows, columns, height, width, filter)
        if view.source.channels == 3 and kernels.can_resize(resize):
            return view._replace(rows=range(height), columns=range(width), resize=resize)
        return _of_image(view.image().resize((width, height), filter))

    def image(self) -> Any:
        """Return the view's pixels as a Pillow image."""
        channels = self.source.channels
        height, width = self.size
        if self.fill is None and _is_box(self.rows) and _is_box(self.columns) and channels == 3:
            source, rows, columns = self._pixels()
            top = rows[0, 0]
            left = columns[0, 0]
            box = source[0, top : top + height, left : left + width]
            blank = Image.new("RGB", (width, height), None)
            image = pixels.written(blank, functools.partial(pixels.copy, box))
        else:
            table = _IDENTITY_TABLE[:channels].copy()
            table[:, kernels.FILL] = 0 if self.fill is None else self.fill.colour

            def write(out: Any) -> None:
                planes = np.asarray(out)[..., :channels].transpose(2, 0, 1)
                self.write(table, planes[None])

            mode = "RGB" if channels == 3 else "L"
            image = pixels.written(Image.new(mode, (width, height), None), write)
        image.info = self.source.info.copy() if self.has_info else {}
        return image

    def write(self, table: Array, out: Array) -> None:
        """Write the pixels into `out`, whose axes are image, channel, row and column.

        `table` has the value to write for each channel and byte.
        """
        source, rows, columns = self._pixels()
        used_channels = source[..., : self.source.channels]
        kernels.gather(used_channels, self.source.which, rows, columns, table, out)

    def _pixels(self) -> tuple[Array, Array, Array]:
        """Return pixels, and the rows and columns of them that the view shows.

        No more of the image is decoded and resized than the view keeps.
        """
        rows = _as_array(self.rows)
        columns = _as_array(self.columns)
        if self.resize is None:
            last_row = rows.item(rows.argmax())
            return self.source.pixels(last_row + 1), rows, columns
        kept_rows = _extent(self.rows)
        kept_columns = _extent(self.columns)
        source = self.source.pixels(kernels.rows_read(self.resize, kept_rows))[0]
        resized = kernels.resized(source, self.resize, kept_rows, kept_columns)
        # The axes now count from the first place that was kept, and padding stays at -1.
        rows = np.maximum(rows - kept_rows.start, -1)
        columns = np.maximum(columns - kept_columns.start, -1)
        return resized[None], rows, columns


def _of_image(image: Image.Image) -> View:
    source = source_of(image)
    assert source is not None
    return View.of(source)


def _length(axis: Axis) -> int:
    return len(axis) if isinstance(axis, range) else axis.shape[1]


def _is_box(axis: Axis) -> bool:
    """Return whether the axis has only been cropped, and neither flipped nor padded."""
    return isinstance(axis, range) and axis.step == 1


def _extent(axis: Axis) -> range:
    """Return the range from the least place on the axis to the greatest. It is never empty."""
    if isinstance(axis, range):
        return axis if axis.step == 1 else axis[::-1]
    last = max(int(axis.max()), 0)
    first = int(axis.min(where=axis >= 0, initial=last))
    return range(first, last + 1)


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
    # Each image has its own start. So view every possible window, and pick one for each image.
    axis = _as_array(axis)
    shape = (len(axis), axis.shape[1] - length + 1, length)
    strides = (*axis.strides, axis.itemsize)
    windows: Array = np.ndarray(shape, axis.dtype, axis, 0, strides)
    if len(axis) == 1:
        shared: Array = windows[0]  # One line of the axis serves all the images.
        return shared[start]
    return windows[np.arange(len(axis)), start]


def _padded(axis: Axis, before: int, after: int, mode: str) -> Axis:
    if before + after == 0:
        return axis
    if isinstance(axis, range):
        return _padded_range(axis, before, after, mode)
    places = _padded_range(range(axis.shape[1]), before, after, mode)[0]
    return np.where(places < 0, np.int32(-1), axis[:, places])


@functools.lru_cache(256)
def _padded_range(axis: range, before: int, after: int, mode: Any) -> Array:
    # The places are counted from 1 while they are padded, so that NumPy's constant, 0, becomes -1.
    padded: Array = np.pad(_as_array(axis) + 1, ((0, 0), (before, after)), mode) - 1
    return padded
