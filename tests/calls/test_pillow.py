"""The replacements of Pillow's calls, each against Pillow's own."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from torchvision import transforms
from torchvision.transforms import v2

from shim import native
from shim.calls import pillow
from shim.fastpaths.images import pixels
from shim.patches import pillow as pillow_patches
from tests.calls.support import same
from tests.fastpaths.images.support import noise, picture

SIDES = st.integers(1, 12) | st.integers(1, 90)
MODES = st.sampled_from(["RGB", "L"])
rounds_alike = pytest.mark.skipif(
    not pillow.rounds_as_we_do(), reason="this build of Pillow fuses multiplying and adding"
)


def with_info(image):
    image.info["comment"] = "kept"
    return image


def every_colour(mode):
    """It is too large for Pillow to keep in one block, so its pixels are copied in and out."""
    planes = np.indices((256, 256, 256), np.uint8).reshape(3, 4096, 4096)
    return Image.merge(mode, [Image.fromarray(plane) for plane in planes])


@settings(max_examples=300)
@given(SIDES, SIDES, SIDES, SIDES, MODES, st.sampled_from([None, 1, 2, 3]), st.booleans())
def test_any_resize_is_pillows(each_form, height, width, rows, columns, mode, filter, is_stark):
    image = with_info(picture(height, width, mode))
    if is_stark:
        image = image.point(lambda value: value // 128 * 255)
    made = same(lambda: image.resize((columns, rows), filter))
    assert made or (rows, columns) == (height, width)


@rounds_alike
@pytest.mark.parametrize(("mode", "other"), [("RGB", "HSV"), ("HSV", "RGB")])
def test_every_colour_is_converted_as_by_pillow(each_form, mode, other):
    image = every_colour(mode)
    assert same(lambda: image.convert(other))["Image.convert"] == 1


@rounds_alike
@pytest.mark.parametrize("factor", [0.0, 0.3, 0.61234, 1.0, 1.1, 1.7, 30.0])
def test_every_pair_of_a_grey_and_a_value_is_blended_as_by_pillow(each_form, factor):
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, 2)
    for grey in range(256):
        # This large border makes the mean grey what it is, which contrast blends with.
        canvas = np.full((272, 16, 3), grey, np.uint8)
        canvas[:16] = ramp
        image = Image.fromarray(canvas)
        ours = pillow.recoloured(image, "RGB", [(1, factor)])
        assert ours.tobytes() == transforms.functional.adjust_contrast(image, factor).tobytes()


@rounds_alike
def test_the_saturation_of_every_colour_is_changed_as_by_pillow():
    image = every_colour("RGB")
    ours = pillow.recoloured(image, "RGB", [(pillow.SATURATION, 1.37)])
    assert ours.tobytes() == transforms.functional.adjust_saturation(image, 1.37).tobytes()


@rounds_alike
@settings(max_examples=200)
@given(
    st.sampled_from([transforms, v2]),
    SIDES,
    SIDES,
    st.lists(st.sampled_from([0, 0.4, 1.5, (1, 1.01)]), min_size=3, max_size=3),
    st.sampled_from([0, 0.1, 0.5, (-0.5, -0.5)]),
    st.integers(0, 1000),
)
def test_any_jitter_is_torchvisions(each_form, module, height, width, strengths, hue, seed):
    image = with_info(picture(height, width, seed=seed))
    jitter = module.ColorJitter(*strengths, hue)
    made = same(lambda: (torch.manual_seed(seed) and jitter(image), jitter(image), image))
    assert made.total() == (2 if any([*strengths, hue]) else 0)


@rounds_alike
@settings(max_examples=300)
@given(SIDES, SIDES, MODES, st.floats(0.001, 3) | st.floats(0.001, 31.9) | st.integers(1, 9))
def test_any_blur_is_pillows(each_form, height, width, mode, radius):
    image = with_info(picture(height, width, mode))
    assert same(lambda: image.filter(ImageFilter.GaussianBlur(radius)))


@rounds_alike
@pytest.mark.skipif(not native.USE_AVX2, reason="this CPU has no AVX2")
@settings(max_examples=300)
@given(
    SIDES,
    SIDES,
    st.lists(st.floats(-2, 2) | st.sampled_from([0, 1, -1, 0.5, 7]), min_size=6, max_size=6),
    st.floats(1, 89),
    st.sampled_from([2, 3]),
    st.sampled_from([None, (124, 116, 104), "red", 7]),
)
def test_any_affine_transform_is_pillows(height, width, matrix, angle, filter, fill):
    image = with_info(picture(height, width))

    def transformed():
        moved = image.transform((width + 1, height), 0, matrix, filter, fillcolor=fill)
        return moved, image.rotate(angle, filter, expand=True, fillcolor=fill)

    assert same(transformed)["Image.transform"] == 2


class Mine(Image.Image):
    pass


def saved(image, format, **settings):
    image.save(file := io.BytesIO(), format, **settings)
    return file.getvalue()


IMAGES = {
    **{mode: lambda mode=mode: picture(mode=mode) for mode in ("1", "P", "RGBA", "I", "F", "CMYK")},
    **{
        format: lambda format=format: Image.open(io.BytesIO(saved(picture(), format)))
        for format in ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP")
    },
    "transparent": lambda: Image.open(io.BytesIO(saved(picture(), "PNG", transparency=(1, 2, 3)))),
    "cut JPEG": lambda: Image.open(io.BytesIO(saved(picture(), "JPEG")[:-300])),
    "cut PNG": lambda: Image.open(io.BytesIO(saved(picture(), "PNG")[:-300])),
    "upside down view": lambda: Image.frombuffer("L", (8, 9), noise(9, 11), "raw", "L", 11, -1),
    "view of an array": lambda: Image.fromarray(noise(30, 20)),
    "empty": lambda: Image.new("RGB", (0, 5)),
    "closed": lambda: (image := picture()).close() or image,
    "subclass": lambda: setattr(image := picture(), "__class__", Mine) or image,
    "tall": lambda: picture(900, 2),
}
USES = [
    lambda image: image.resize((20, 30)),
    lambda image: image.resize(image.size),
    lambda image: image.resize([20, 30], Image.NEAREST),
    lambda image: image.resize((20, 30), resample=2, box=(1, 1, 7, 7)),
    lambda image: image.resize((5, 5), reducing_gap=1.0),
    lambda image: image.resize((0, 30)),
    lambda image: image.resize((20.0, 30)),
    lambda image: image.resize((20, 30), 17),
    lambda image: image.resize(),
    lambda image: image.convert("HSV"),
    lambda image: image.convert(mode="HSV").convert("RGB"),
    lambda image: image.filter(ImageFilter.GaussianBlur),
    lambda image: image.filter(ImageFilter.GaussianBlur((1, 2))),
    *(
        lambda image, radius=radius: image.filter(ImageFilter.GaussianBlur(radius))
        for radius in (0, 1.5, -1, 40, 1e-30)
    ),
    lambda image: image.rotate(10, Image.BICUBIC, fillcolor="no colour"),
    lambda image: image.transform((5, 5), 0, (1, 0, 0), Image.BICUBIC),
    lambda image: image.transform((5, 5), 0, (1, 0, 1, 0, 1, 1), Image.BICUBIC, fill=0),
    lambda image: transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)(image),
    lambda image: v2.ColorJitter(0.4, 0.4, 0.4, 0.1)(image),
    lambda image: transforms.functional.to_tensor(image),
    lambda image: transforms.functional.pil_to_tensor(image),
]


@pytest.mark.parametrize("name", IMAGES)
def test_any_other_image_or_argument_gives_pillows_result_or_error(name):
    for use in USES:
        same(lambda: use(IMAGES[name]()))  # noqa: B023


def test_a_result_is_an_ordinary_image_that_can_be_edited():
    def edited():
        image = picture().resize((20, 20))
        image.putpixel((1, 1), (1, 2, 3))
        image.putalpha(9)
        return image

    assert same(edited)


@pytest.mark.parametrize("mode", ["L", "RGB", "HSV"])
def test_pixels_are_copied_where_pillow_cannot_share_them(monkeypatch, mode):
    image = picture(mode=mode)
    shared = np.array(pixels.read(image))[..., :3]
    monkeypatch.setattr(pillow_patches, "arrow_array", lambda image: None)
    assert np.array_equal(pixels.read(image)[..., :3], shared)
    copy = pixels.written(Image.new(mode, image.size), lambda out: np.copyto(out[..., :3], shared))
    assert copy.tobytes() == image.tobytes()
