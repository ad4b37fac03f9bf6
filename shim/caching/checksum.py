"""A checksum that keeps up with memory, for damage and edits that nobody is trying to hide."""

import hashlib
import zlib
from typing import Any

import numpy as np

_PAGE_WORDS = 512
_PAGE_BYTES = 8 * _PAGE_WORDS
# Each word is multiplied by its own odd number, so that words which trade places change the sum.
_WEIGHTS = np.frombuffer(hashlib.shake_128().digest(_PAGE_BYTES), "<u8") | np.uint64(1)
# Changes to the highest bits of two words can cancel, as when floats are negated. So each page is
# summed a second time from its fifth byte, which puts those bits in the middle of a word.
_OFFSETS_AND_WORDS = (0, _PAGE_WORDS), (4, _PAGE_WORDS - 1)


def checksum(data: Any, start: int = 0) -> int:
    """Return the CRC of the weighted sums of a contiguous buffer's pages, and of its other bytes.

    A CRC of all the bytes takes twice as long. Entries on disk hold this one, so it is fixed.
    """
    view = memoryview(data).cast("B")
    pages = len(view) // _PAGE_BYTES
    for offset, count in _OFFSETS_AND_WORDS if pages else ():
        words: Any = np.ndarray((pages, count), "<u8", view, offset, (_PAGE_BYTES, 8))
        sums = np.einsum("pw,w->p", words, _WEIGHTS[:count])
        start = zlib.crc32(sums.astype("<u8").data, start)
    return zlib.crc32(view[pages * _PAGE_BYTES :], start)
