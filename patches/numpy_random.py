"""NumPy's global generator. numpy >= 1.24.

`np.random.get_state` converts 624 words one by one, which takes longer than many a batch.
"""

import ctypes
from collections.abc import Callable

import numpy as np

_STATE_BYTES = 624 * 4 + 4  # The Mersenne Twister's words, and its position.


def snapshot() -> Callable[[], object] | None:
    """Return what puts the state back, or None if the generator is of another kind.

    This draws from it for a moment, so no other thread may be using it.
    """
    bits = getattr(np.random, "get_bit_generator", type(None))()
    if type(bits) is not np.random.MT19937:
        return None
    address = bits.ctypes.state_address
    words = ctypes.string_at(address, _STATE_BYTES)
    # Normal draws come in pairs. The second waits outside those words, and only a draw shows it.
    gauss = np.random.standard_normal()
    has_gauss = ctypes.string_at(address, _STATE_BYTES) == words

    def put_back() -> None:
        # An interrupt may come between any two of these steps, so each leaves a valid state.
        ctypes.memmove(address, words, _STATE_BYTES)
        # This also clears the waiting draw.
        np.random.set_bit_generator(bits)  # type: ignore[attr-defined, unused-ignore]
        if has_gauss:
            *key, position = np.frombuffer(words, np.uint32).tolist()
            np.random.set_state(("MT19937", key, position, 1, gauss))

    put_back()
    return put_back
