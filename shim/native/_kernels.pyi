"""The C kernels. Each raises ValueError for arguments that do not fit, and writes into `out`.

An image is a buffer of bytes by row, column and channel. It has 1 channel, or 4 with one unused.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

Buffer: TypeAlias = Any

has_avx2: bool

class Memory:
    """A buffer of ints at an address, which keeps `owner` alive. The strides count items."""

    def __init__(
        self,
        owner: object,
        address: int,
        item_bytes: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        /,
    ) -> None: ...

def arrow_address(capsule: object, /) -> tuple[int, int]:
    """Return the address and the number of the values in an Arrow array of Pillow's."""

def gather(
    source: Buffer, which: Buffer, rows: Buffer, columns: Buffer, table: Buffer, out: Buffer, /
) -> None:
    """See `gather` in fastpaths/images/kernels.py."""

def resize(
    source: Buffer,
    height: int,
    width: int,
    filter: int,
    is_vertical_first: bool,
    top: int,
    left: int,
    out: Buffer,
    use_avx2: bool,
    /,
) -> None:
    """Write the part of the resized image from `top` and `left` on. `filter` is Pillow's number."""

def recolour(image: Buffer, step: int, factor: float, use_avx2: bool, /) -> None:
    """Change the colours of an image in place. colours.c numbers the steps."""

def sum_pages(data: Buffer, weights: Buffer, out: Buffer, /) -> None:
    """Write the two weighted sums of each whole page, for a checksum."""

def repack(source: Buffer, out: Buffer, /) -> None:
    """Copy RGB pixels from three bytes each to four, or the other way."""

def gaussian_blur(source: Buffer, radius: float, out: Buffer, use_avx2: bool, /) -> None: ...
def affine(source: Buffer, coefficients: Sequence[float], is_bicubic: bool, out: Buffer, /) -> None:
    """Write the pixels that come from inside the source, and leave the others. It needs AVX2."""

def normalize(
    source: Buffer, means: Buffer, deviations: Buffer, out: Buffer, use_avx2: bool, /
) -> None:
    """The last three axes are channel, row and column. `out` may be `source` itself."""

def copy_rows(rows: tuple[Buffer, ...], out: Buffer, /) -> None:
    """Copy each row, which may have any layout, into its place in `out`."""

def pad(joined: Buffer, lengths: list[int], is_left: bool, out: Buffer, /) -> None:
    """Cut `joined` into rows of these lengths, and copy them to one side of the rows of `out`."""

def list_layout(data: object, /) -> tuple[tuple[int, ...], int, type] | None:
    """Return the shape that the first items of nested lists imply, its size, and the first type."""

def pack_list(data: object, shape: tuple[int, ...], type: int, address: int, /) -> None:
    """Write nested lists at an address that has room for `shape`. lists.c numbers the types."""
