"""NumPy's global generator. numpy >= 1.24.

`np.random.get_state` converts 624 words one by one, which takes longer than many a batch.
"""

import ctypes
from collections.abc import Callable

import numpy as np

_STATE_BYTES = 624 * 4 + 4  # The Mersenne Twister's words, and its position.
_ANY_WORDS = {"key": [0] * 624, "pos": 0}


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
    state = {
        "bit_generator": "MT19937",
        "state": _ANY_WORDS,
        "has_gauss": has_gauss,
        "gauss": gauss * has_gauss or 0.0,
    }

    def put_back() -> None:
        np.random.set_bit_generator(bits)  # type: ignore[attr-defined, unused-ignore]
        np.random.set_state(state)
        ctypes.memmove(address, words, _STATE_BYTES)

    put_back()
    return put_back
