"""Resizing and gathering pixels: in C where that was built, and else with Pillow and NumPy."""

import functools
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from PIL import Image

try:
    from shim.fastpaths.images import _kernels
except ImportError:
    IS_BUILT = USE_AVX2 = False
else:
    IS_BUILT, USE_AVX2 = True, _kernels.has_avx2

Array = npt.NDArray[Any]
FILL = 256  # A table has an entry for each byte, and then this one for padding.
_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)
# Some releases of Pillow have a rule of their own for an image that is this much taller than wide.
_NARROW = 100


class Resize(NamedTuple):
    """The part of an image in `rows` and `columns` becomes `height` by `width`."""

    rows: range
    columns: range
    height: int
    width: int
    filter: Image.Resampling


# Pillow rounds to 8 bits between its two passes, so their order shows in the pixels.
# Each rule says whether the vertical one comes first.
_ORDERS: tuple[Callable[[Resize], bool], ...] = (
    lambda _: False,
    lambda it: len(it.rows) - it.height > max(2 * (len(it.columns) - it.width), 0),
)
# From 40 by 40, these are on both sides of each edge of the second rule, and far from them.
_PROBES = ((29, 35), (30, 35), (39, 45), (41, 45), (9, 31), (31, 9), (57, 90))


def gather(
    source: Array, which: Array, rows: Array, columns: Array, table: Array, out: Array
) -> None:
    """`out[n, c, y, x] = table[c, source[which[0, n], rows[n, y], columns[n, x], c]]`.

    A row or column of -1 is padding. One map of rows or of columns may serve all the images.
    """
    if IS_BUILT:
        _kernels.gather(source, which, rows, columns, table, out)
        return
    rows, columns = (np.broadcast_to(each, (len(out), each.shape[1])) for each in (rows, columns))
    for number, ys, xs, planes in zip(which[0], rows, columns, out, strict=True):
        codes = source[number][ys].transpose(2, 0, 1)[:, :, xs].astype(np.intp, order="C")
        codes[:, ys < 0] = codes[:, :, xs < 0] = FILL
        for values, channel, plane in zip(table, codes, planes, strict=True):
            values.take(channel, out=plane, mode="clip")


def can_resize(resize: Resize) -> bool:
    is_narrow = len(resize.rows) > _NARROW * len(resize.columns)
    return IS_BUILT and resize.filter in _FILTERS and not is_narrow and pass_order() is not None


def resized(pixels: Array, resize: Resize, rows: range, columns: range) -> Array:
    """Just these `rows` and `columns` of Pillow's result. Pixels have four bytes."""
    if not is_faster_than_pillow(USE_AVX2):
        return _resized_by_pillow(pixels, resize)[
            rows.start : rows.stop, columns.start : columns.stop
        ]
    order = pass_order()
    assert order is not None
    return _resized(pixels, resize, rows, columns, order(resize))


def rows_read(resize: Resize, rows: range) -> int:
    """How many of the source's rows, from the top, have a part in these `rows` of the result."""
    scale = len(resize.rows) / resize.height
    reach = int(rows.stop * scale + 2 * max(scale, 1)) + 1
    return min(resize.rows.start + reach, resize.rows.stop)


def _resized(
    pixels: Array, resize: Resize, rows: range, columns: range, is_vertical_first: bool
) -> Array:
    out = np.empty((len(rows), len(columns), 4), np.uint8)
    _kernels.resize(
        pixels[resize.rows.start : resize.rows.stop, resize.columns.start : resize.columns.stop],
        resize.height,
        resize.width,
        resize.filter == Image.Resampling.BICUBIC,
        is_vertical_first,
        rows.start,
        columns.start,
        out,
        USE_AVX2,
    )
    return out


def _resized_by_pillow(pixels: Array, resize: Resize) -> Array:
    box = pixels[resize.rows.start : resize.rows.stop, resize.columns.start : resize.columns.stop]
    size = len(resize.columns), len(resize.rows)
    # As RGBX it would need no copy, but Pillow would then resize the fourth byte too.
    image = Image.new("RGB", size, None)
    image.frombytes(np.ascontiguousarray(box).data, "raw", "RGBX")
    data = image.resize((resize.width, resize.height), resize.filter).tobytes("raw", "RGBX")
    return np.frombuffer(data, np.uint8).reshape(resize.height, resize.width, 4)


@functools.cache
def is_faster_than_pillow(use_avx2: bool) -> bool:
    """Both give the same bytes, so the clock chooses. It takes a few milliseconds."""
    pixels = np.zeros((160, 160, 4), np.uint8)
    kept = range(96)
    resize = Resize(range(160), range(160), len(kept), len(kept), _FILTERS[0])
    ours = timeit.repeat(lambda: _resized(pixels, resize, kept, kept, False), number=1)
    pillows = timeit.repeat(lambda: _resized_by_pillow(pixels, resize), number=1)
    return min(ours) < min(pillows)


@functools.cache
def pass_order() -> Callable[[Resize], bool] | None:
    """The rule by which our resize equals the installed Pillow's, if there is one."""
    pixels = np.random.default_rng(0).integers(256, size=(40, 40, 4), dtype=np.uint8)
    image, whole, orders = Image.fromarray(pixels[..., :3]), range(40), list(_ORDERS)
    for number, (height, width) in enumerate(_PROBES):
        resize = Resize(whole, whole, height, width, _FILTERS[number % 2])
        expected = np.asarray(image.resize((width, height), resize.filter))
        results = [_resized(pixels, resize, range(height), range(width), bool(i)) for i in (0, 1)]
        orders = [each for each in orders if (results[each(resize)][..., :3] == expected).all()]
    return orders[0] if orders else None
