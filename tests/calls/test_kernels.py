"""What the kernels do with arguments that do not fit. `make test-asan` checks their memory too."""

import numpy as np
import pytest

from shim.native import _kernels
from tests.fastpaths.images.support import noise

ROOM = np.zeros(6, np.int64)
RIGHT = {
    "recolour": [noise(5, 6, 4), 3, 0.1, True],
    "gaussian_blur": [noise(5, 6, 4), 2.0, noise(5, 6, 4), True],
    "affine": [noise(5, 6, 4), (1, 0, 0, 0, 1, 0), True, noise(7, 8, 4)],
    "normalize": [np.ones((3, 4, 5), "f4"), np.ones(3), np.ones(3), np.ones((3, 4, 5), "f4"), True],
    "repack": [noise(5, 9, 3), noise(5, 9, 4)],
    "copy_rows": [(noise(4, 5), noise(4, 5)), noise(2, 4, 5)],
    "pad": [noise(5, 3), [2, 3], False, noise(2, 3, 3)],
    "pack_list": [[[1, 2, 3], [4, 5, 6]], (2, 3), 0, ROOM.ctypes.data],
    "Memory": [ROOM, ROOM.ctypes.data, 8, (2, 3), (3, 1)],
}
WRONG = [
    *(("recolour", 0, each) for each in [noise(5, 6, 1), noise(5, 6, 4)[::2], noise(0, 6, 4)]),
    *(("recolour", *each) for each in [(1, -1), (1, 6), (2, float("nan")), (2, 1e9)]),
    *(("gaussian_blur", 1, each) for each in [0, 32, float("nan")]),
    *(("gaussian_blur", 2, noise(*each)) for each in [(5, 6, 1), (6, 5, 4), (5, 6)]),
    *(("affine", 1, (each,) * 6) for each in [float("nan"), 1e300]),
    *(("affine", place, noise(5, 6, 1)) for place in (0, 3)),
    *(("normalize", 0, np.ones(*each)) for each in [((12, 5), "f4"), ((3, 4, 5), "f8")]),
    *(("normalize", 1, np.ones(*each)) for each in [(2, "f8"), (6, "f4"), (0, "f8")]),
    ("normalize", 3, np.ones((3, 4, 4), "f4")),
    *(("copy_rows", 0, (noise(4, 5), each)) for each in [noise(4, 6), noise(20), np.ones((4, 5))]),
    ("copy_rows", 0, (noise(4, 5), noise(4, 5)[::-1])),
    ("copy_rows", 0, (noise(4, 5),) * 3),
    *(("repack", 0, each) for each in [noise(5, 9, 4), noise(5, 8, 3), noise(5, 18, 3)[:, ::2]]),
    *(("pad", 1, each) for each in [[2, 2], [1, 4], [3, 3], [-1, 6], [5], [2, 1 << 70]]),
    *(("pad", 3, each) for each in [noise(2, 3, 2), noise(2, 3), noise(2, 3, 6)[..., ::2]]),
    *(("pack_list", 0, each) for each in [[[1, 2, 3], [4, 5]], [[1, 2, 3], 4], [[1, 2, 3]] * 3]),
    *(("pack_list", *each) for each in [(1, (2,) * 9), (2, 6), (3, 0), (3, 9)]),
    *(("Memory", *each) for each in [(1, 0), (2, 3), (3, (2,)), (3, (1,) * 9), (4, (-3, 1))]),
]


@pytest.mark.parametrize(("name", "place", "wrong"), WRONG)
def test_arguments_that_do_not_fit_are_refused(name, place, wrong):
    if name == "affine" and not _kernels.has_avx2:
        pytest.skip("this CPU has no AVX2")
    arguments = list(RIGHT[name])
    getattr(_kernels, name)(*arguments)
    arguments[place] = wrong
    with pytest.raises(ValueError, match=r"not|wrong"):
        getattr(_kernels, name)(*arguments)


@pytest.mark.parametrize("width", range(1, 15))
def test_pixels_go_from_three_bytes_to_four_and_back(width):
    narrow = noise(3, width, 3)
    wide = np.zeros((3, width, 4), np.uint8)
    back = np.zeros_like(narrow)
    _kernels.repack(narrow, wide)
    _kernels.repack(wide, back)
    assert narrow.tolist() == wide[..., :3].tolist() == back.tolist()
