"""The kernels, the JPEG reader and the bulk draws, each against the library's own."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from shim.fastpaths.images import draws, jpeg, kernels
from shim.native import _kernels
from tests.fastpaths.images.support import noise, picture

SIDES = st.integers(1, 12) | st.integers(1, 150)


@st.composite
def part_of(draw, length):
    start = draw(st.integers(0, length - 1))
    return draw(
        st.sampled_from([range(length), range(start, draw(st.integers(start + 1, length)))])
    )


@settings(max_examples=300)
@given(st.data(), SIDES, SIDES, SIDES, SIDES, st.sampled_from([1, 2, 3]), st.booleans())
def test_any_part_of_any_resize_is_pillows(each_build, data, h, w, height, width, filter, is_stark):
    pixels = noise(h, w, 4) // 128 * 255 if is_stark else noise(h, w, 4)
    box, kept = ([data.draw(part_of(n)) for n in sides] for sides in ((h, w), (height, width)))
    resize = kernels.Resize(*box, height, width, Image.Resampling(filter))
    if not kernels.can_resize(resize):
        assert each_build == "no compiler" or len(box[0]) > 100 * len(box[1])
        return
    image = Image.fromarray(pixels[np.ix_(*box)][..., :3]).resize((width, height), filter)
    pixels[kernels.rows_read(resize, kept[0]) :] ^= 255
    got = kernels.resized(pixels, resize, *kept)[..., :3]
    assert np.array_equal(got, np.asarray(image)[np.ix_(*kept)])


@settings(max_examples=150)
@given(
    SIDES, SIDES, st.sampled_from([1, 3]), st.sampled_from(["u1", "i2", "i4", "i8"]), st.integers(0)
)
def test_a_gather_takes_any_places_through_any_strides(each_build, h, w, channels, dtype, seed):
    rng = np.random.default_rng(seed)
    layout = rng.permutation(4) if rng.random() < 0.5 else np.arange(4)
    shape = np.array([2, h, w, channels + rng.integers(2)])
    source = noise(*shape[layout]).transpose(layout.argsort())[..., :channels]
    source = source[:, :: rng.choice([1, -1]), :: rng.choice([1, 1, -1])]
    rows, columns = (
        rng.integers(-1, side, (rng.integers(1, 3), rng.integers(1, 40)), np.int32)
        for side in (h, w)
    )
    table = rng.integers(1 << 40, size=(channels, 257)).astype(dtype)
    out = np.zeros(
        (2, channels, rows.shape[1], columns.shape[1]), dtype, rng.choice(["C", "C", "F"])
    )
    kernels.gather(source, np.array([[1, 0]], np.int32), rows, columns, table, out)
    for n, c in np.ndindex(2, channels):
        codes = np.pad(source[1 - n, ..., c].astype(int), (0, 1), constant_values=256)
        assert (
            out[n, c] == table[c][codes[np.ix_(rows[n % len(rows)], columns[n % len(columns)])]]
        ).all()


GATHER = [
    noise(2, 5, 6, 3),
    np.ones((1, 2), "i4"),
    *np.zeros((2, 1, 4), "i4"),
    np.zeros((3, 257), "i4"),
    np.zeros((2, 3, 4, 4), "i4"),
]
RESIZE = [noise(5, 6, 4), 8, 9, 2, False, 0, 0, noise(8, 9, 4), True]


@pytest.mark.parametrize(
    ("name", "place", "wrong"),
    [
        *(
            ("gather", 0, noise(*shape))
            for shape in [(1, 5, 6, 3), (2, 5, 6, 1), (5, 6, 3), (2, 0, 6, 3)]
        ),
        *(("gather", 1, np.array([each], "i4")) for each in ([0, 2], [-1, 0], [0])),
        *(("gather", 2, np.full((1, 4), row, "i4")) for row in (5, -2)),
        *(
            ("gather", 3, np.zeros(*each))
            for each in [((1, 3), "i4"), ((3, 4), "i4"), ((1, 4), "i8")]
        ),
        ("gather", 3, np.zeros((1, 8), "i4")[:, ::2]),
        *(
            ("gather", 4, np.zeros(*each))
            for each in [((3, 256), "i4"), ((1, 257), "i4"), ((3, 257), "u1")]
        ),
        ("gather", 5, np.broadcast_to(np.int32(0), (2, 3, 4, 4))),
        *(("resize", 0, each) for each in [noise(5, 6, 3), noise(0, 6, 4), noise(5, 6, 4)[:, ::2]]),
        *(
            ("resize", *each)
            for each in [(1, 7), (1, -1), (2, 1 << 40), (5, 1), (6, -1), (6, 1 << 62)]
        ),
        ("resize", 7, noise(8, 18, 4)[:, :9]),
    ],
)
def test_arguments_that_do_not_fit_are_refused(name, place, wrong):
    arguments = list(GATHER if name == "gather" else RESIZE)
    getattr(_kernels, name)(*arguments)
    arguments[place] = wrong
    with pytest.raises(ValueError, match=r"not|wrong|read-only"):
        getattr(_kernels, name)(*arguments)


@pytest.mark.parametrize(
    "more", [{}, {"restart_marker_rows": 1}, {"optimize": True}, {"keep_rgb": True}]
)
@pytest.mark.parametrize("size", [(67, 45), (33, 1), (1, 30), (18, 3)])
def test_the_top_of_a_jpeg_has_the_pixels_of_the_whole(size, more):
    for subsampling in (0,) if "keep_rgb" in more else (0, 1, 2):
        picture(*size).save(file := io.BytesIO(), "JPEG", subsampling=subsampling, **more)
        whole, found = np.asarray(Image.open(file)), jpeg.read(Image.open(file))
        for rows in range(1, size[0] + 1):
            assert np.array_equal(found.decode(rows)[:rows, :, :3], whole[:rows])


@pytest.mark.parametrize("images", [1, 2, 333])
def test_bulk_draws_are_those_of_one_call_each(images):
    def drawn(source):
        return [source.below(9), source.chance(0.3), source.below(1)]

    torch.manual_seed(images)
    expected = [
        [int(torch.randint(9, (1,))), bool(torch.rand(1) < 0.3), int(torch.randint(1, ()))]
        for _ in range(images)
    ]
    state = torch.get_rng_state()
    for draw_all in (
        lambda: np.stack(drawn(draws.BulkDraws(images, 3)), 1).tolist(),
        lambda: [drawn(draws.Draws()) for _ in range(images)],
    ):
        torch.manual_seed(images)
        assert draw_all() == expected
        assert torch.get_rng_state().equal(state)
