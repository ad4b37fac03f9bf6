"""The draws that torchvision's steps make from torch's generator, for one image or for a batch.

Note [Drawing in bulk]
On the CPU, a small `randint` and a float32 `rand` each take one 32-bit word from the generator: the
word modulo n, and its low 24 bits. Images of one size all make the same draws in the same order. So
one call can take a whole batch's words, which leaves the generator where the real steps would.
"""

from typing import Any

import numpy as np
import torch

from shim.fastpaths.images.kernels import Array

_FRACTION = 1 << 24  # A float32 `rand` is a word's low 24 bits, divided by this.
_LEAST_INT64 = -(1 << 63)  # From this bound up, `random_` fills an int64 with two whole words.


def scratch(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """Return a tensor to draw into.

    It is made outside inference mode, or else it could not be written to once that mode has ended.
    """
    with torch.inference_mode(False):
        return torch.zeros(shape, dtype=dtype)


class Draws:
    """Makes the draws for one image, as torchvision does."""

    def __init__(self) -> None:
        # Filling a tensor costs half as much as making one.
        self._int = scratch(torch.int64)
        self._float = scratch(torch.float32)

    def below(self, bound: int) -> Any:
        return self._int.random_(0, bound).item()

    def chance(self, probability: float) -> Any:
        return self._float.uniform_().item() < np.float32(probability).item()


class CountedDraws(Draws):
    """Counts the draws that one image takes, without making any."""

    count = 0

    def below(self, bound: int) -> int:
        self.count += 1
        return 0

    def chance(self, probability: float) -> bool:
        self.count += 1
        return False


class BulkDraws(Draws):
    """Makes the draws for a whole batch. Each draw is an array, with a value for each image."""

    def __init__(self, images: int, words_each: int) -> None:
        by_image = _draw_words(images * words_each).reshape(images, words_each)
        self._words = iter(by_image.T)

    def below(self, bound: int) -> Array:
        drawn: Array = next(self._words) % bound
        return drawn

    def chance(self, probability: float) -> Array:
        fractions: Array = next(self._words) % _FRACTION / _FRACTION
        return fractions < np.float32(probability).item()


def _draw_words(count: int) -> Array:
    """Take exactly `count` 32-bit words from torch's generator."""
    pairs = torch.empty((count + 1) // 2, dtype=torch.int64)
    if count % 2 == 0:
        pairs.random_(_LEAST_INT64, None)
    else:
        # No call returns one whole word. So draw a last pair, undo that draw, and skip one word.
        pairs[:-1].random_(_LEAST_INT64, None)
        state = torch.get_rng_state()
        pairs[-1:].random_(_LEAST_INT64, None)
        torch.set_rng_state(state)
        torch.rand(())
    words = pairs.numpy().astype(">i8").view(">u4")  # The high half of a pair was drawn first.
    return words[:count].astype(np.int64)
