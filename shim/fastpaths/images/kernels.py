"""Resizing and gathering pixels: in C where that was built, and else with Pillow and NumPy."""

import functools
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from PIL import Image

from shim import native
from shim.fastpaths.images.pixels import with_depth
from shim.patches import rebinding

Array = npt.NDArray[Any]
FILL = 256  # A table has an entry for each byte, and then this one for padding.
_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)
# Some releases of Pillow have a rule of their own for an image that is this much taller than wide.
_NARROW = 100


class Resize(NamedTuple):
    """The part of an image in `rows` and `columns` becomes `height` by `width`."""

    rows: range
    columns: range
    height: int
    width: int
    filter: Image.Resampling


def _never_vertical_first(resize: Resize) -> bool:
    return False


def _vertical_first_if_rows_shrink_more(resize: Resize) -> bool:
    rows_removed = len(resize.rows) - resize.height
    columns_removed = len(resize.columns) - resize.width
    return rows_removed > max(2 * columns_removed, 0)


# Pillow rounds to 8 bits between its two passes, so their order shows in the pixels. Its releases
# follow one of these rules, each of which says whether the vertical pass comes first.
_ORDERS: tuple[Callable[[Resize], bool], ...] = (
    _never_vertical_first,
    _vertical_first_if_rows_shrink_more,
)
# An image of 40 by 40 is resized to these sizes to tell the rules apart. They lie on both sides of
# each threshold of the second rule, and also far from those thresholds.
_PROBES = ((29, 35), (30, 35), (39, 45), (41, 45), (9, 31), (31, 9), (57, 90))


def gather(
    source: Array, which: Array, rows: Array, columns: Array, table: Array, out: Array
) -> None:
    """Set `out[n, c, y, x] = table[c, source[which[0, n], rows[n, y], columns[n, x], c]]`.

    A row or column of -1 is padding. One map of rows or of columns may serve all the images.
    """
    if native.IS_BUILT:
        native.kernels.gather(source, which, rows, columns, table, out)
        return
    rows = np.broadcast_to(rows, (len(out), rows.shape[1]))
    columns = np.broadcast_to(columns, (len(out), columns.shape[1]))
    for number, ys, xs, planes in zip(which[0], rows, columns, out, strict=True):
        by_channel = source[number][ys].transpose(2, 0, 1)
        codes = by_channel[:, :, xs].astype(np.intp, order="C")
        codes[:, ys < 0] = FILL
        codes[:, :, xs < 0] = FILL
        for values, channel, plane in zip(table, codes, planes, strict=True):
            values.take(channel, out=plane, mode="clip")


def can_resize(resize: Resize) -> bool:
    """Return whether `resized` is known to give Pillow's pixels for this resize."""
    is_narrow = len(resize.rows) > _NARROW * len(resize.columns)
    return (
        native.IS_BUILT and resize.filter in _FILTERS and not is_narrow and pass_order() is not None
    )


def resized(pixels: Array, resize: Resize, rows: range, columns: range) -> Array:
    """Return just these `rows` and `columns` of Pillow's result. Each pixel has four bytes."""
    if not is_faster_than_pillow(native.USE_AVX2):
        whole = _resized_by_pillow(pixels, resize)
        return whole[rows.start : rows.stop, columns.start : columns.stop]
    order = pass_order()
    assert order is not None
    return _resized_in_c(pixels, resize, rows, columns, order(resize))


def resize_whole(resize: Resize, pixels: Any, out: Any) -> None:
    """Resize all of a buffer of pixels into `out`, with our kernel."""
    order = pass_order()
    assert order is not None
    size = resize.height, resize.width
    native.kernels.resize(pixels, *size, resize.filter, order(resize), 0, 0, out, native.USE_AVX2)


def rows_read(resize: Resize, rows: range) -> int:
    """Return how many of the source's rows, from the top, affect these `rows` of the result."""
    scale = len(resize.rows) / resize.height
    support = 3 if resize.filter == Image.Resampling.LANCZOS else 2
    reach = int(rows.stop * scale + support * max(scale, 1)) + 1
    return min(resize.rows.start + reach, resize.rows.stop)


def _resized_in_c(
    pixels: Array, resize: Resize, rows: range, columns: range, is_vertical_first: bool
) -> Array:
    out = np.empty((len(rows), len(columns), 4), np.uint8)
    native.kernels.resize(
        _box(pixels, resize),
        resize.height,
        resize.width,
        resize.filter,
        is_vertical_first,
        rows.start,
        columns.start,
        out,
        native.USE_AVX2,
    )
    return out


def _box(pixels: Array, resize: Resize) -> Any:
    box = pixels[resize.rows.start : resize.rows.stop, resize.columns.start : resize.columns.stop]
    return with_depth(box, 4)


def _resized_by_pillow(pixels: Array, resize: Resize) -> Array:
    box = _box(pixels, resize)
    size = len(resize.columns), len(resize.rows)
    # An RGBX image would need no copy, but Pillow would then resize the fourth byte too.
    image = Image.new("RGB", size, None)
    image.frombytes(np.ascontiguousarray(box).data, "raw", "RGBX")
    data = image.resize((resize.width, resize.height), resize.filter).tobytes("raw", "RGBX")
    return np.frombuffer(data, np.uint8).reshape(resize.height, resize.width, 4)


@functools.cache
@rebinding.unhandled
def is_faster_than_pillow(use_avx2: bool) -> bool:
    """Time our resize against Pillow's, which takes a few milliseconds.

    Both give the same bytes, so only their speed decides which is used.
    """
    pixels = np.zeros((160, 160, 4), np.uint8)
    kept = range(96)
    resize = Resize(range(160), range(160), len(kept), len(kept), _FILTERS[0])
    ours = timeit.repeat(lambda: _resized_in_c(pixels, resize, kept, kept, False), number=1)
    pillows = timeit.repeat(lambda: _resized_by_pillow(pixels, resize), number=1)
    return min(ours) < min(pillows)


@functools.cache
@rebinding.unhandled
def pass_order() -> Callable[[Resize], bool] | None:
    """Return the order of passes that makes our resize equal the installed Pillow's, if any."""
    pixels = np.random.default_rng(0).integers(256, size=(40, 40, 4), dtype=np.uint8)
    image = Image.fromarray(pixels[..., :3])
    whole = range(40)
    orders = list(_ORDERS)
    for number, (height, width) in enumerate(_PROBES):
        resize = Resize(whole, whole, height, width, _FILTERS[number % 2])
        expected = np.asarray(image.resize((width, height), resize.filter))
        matches = {}
        for is_vertical_first in (False, True):
            result = _resized_in_c(pixels, resize, range(height), range(width), is_vertical_first)
            matches[is_vertical_first] = (result[..., :3] == expected).all()
        orders = [order for order in orders if matches[order(resize)]]
    return orders[0] if orders else None
