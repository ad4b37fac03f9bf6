"""A checksum that keeps up with memory, for damage and edits that nobody is trying to hide."""

import hashlib
import sys
import zlib
from typing import Any

import numpy as np

from shim import native

_PAGE_WORDS = 512
_PAGE_BYTES = 8 * _PAGE_WORDS
# Each word is multiplied by its own odd number, so that words which trade places change the sum.
_WEIGHTS = np.frombuffer(hashlib.shake_128().digest(_PAGE_BYTES), "<u8") | np.uint64(1)
# Changes to the highest bits of two words can cancel, as when floats are negated. So each page is
# summed a second time from its fifth byte, which puts those bits in the middle of a word.
_OFFSETS_AND_WORDS = (0, _PAGE_WORDS), (4, _PAGE_WORDS - 1)


def checksum(data: Any, start: int = 0) -> int:
    """Return the CRC of the weighted sums of a contiguous buffer's pages, and of its other bytes.

    A CRC of all the bytes would be far slower. Entries on disk hold this one, so it is fixed.
    """
    view = memoryview(data).cast("B")
    pages = len(view) // _PAGE_BYTES
    if pages:
        start = zlib.crc32(_sums(view, pages).data, start)
    return zlib.crc32(view[pages * _PAGE_BYTES :], start)


def _sums(view: memoryview, pages: int) -> Any:
    sums = np.empty((2, pages), "<u8")
    if native.IS_BUILT and sys.byteorder == "little":
        native.kernels.sum_pages(view, _WEIGHTS.data, sums.data)
        return sums
    for row, (offset, count) in enumerate(_OFFSETS_AND_WORDS):
        words: Any = np.ndarray((pages, count), "<u8", view, offset, (_PAGE_BYTES, 8))
        sums[row] = np.einsum("pw,w->p", words, _WEIGHTS[:count])
    return sums
