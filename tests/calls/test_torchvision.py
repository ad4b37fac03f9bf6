"""The replacements of torchvision's calls, each against torchvision's own."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.calls.support import same
from tests.fastpaths.images.support import noise, picture

SIDES = st.sampled_from([1, 2, 7, 16, 33])
MEAN = (0.4, 0.5, 0.6)
STD = (0.2, 0.3, 0.25)
# A Compose is fused once it has been called this often.
CALLS = 10


@settings(max_examples=200)
@given(SIDES, SIDES, st.sampled_from(["L", "RGB"]), st.sampled_from([torch.float32, torch.float64]))
def test_an_image_becomes_torchvisions_tensor(height, width, mode, default_dtype):
    image = picture(height, width, mode)
    torch.set_default_dtype(default_dtype)
    try:
        made = same(lambda: (v1.ToTensor()(image), v1.PILToTensor()(image), v2.ToImage()(image)))
    finally:
        torch.set_default_dtype(torch.float32)
    assert made["to_tensor"] == 1


@settings(max_examples=300)
@given(
    st.lists(SIDES | st.just(3), min_size=1, max_size=4),
    st.sampled_from(["u1", "u1", "f4", "f8", ">f4", "i2", "?"]),
    st.sampled_from(["plain", "flipped", "every other", "planes", "read-only"]),
)
def test_an_array_becomes_torchvisions_tensor(shape, dtype, layout):
    array = noise(*shape).astype(dtype)
    array.flags.writeable = layout != "read-only"
    views = {"flipped": array[..., ::-1], "every other": array[::2], "planes": array.T.copy().T}
    array = views.get(layout, array)

    def converted():
        tensor = v1.functional.to_tensor(array)
        return tensor, tensor.data_ptr() == array.ctypes.data

    same(converted)


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
def test_the_usual_arrays_are_replaced(dtype):
    array = noise(20, 30, 3).astype(dtype)
    assert same(lambda: v1.Normalize(MEAN, STD)(v1.ToTensor()(array))).total() == 2


@settings(max_examples=400)
@given(
    st.sampled_from([v1.functional, v2.functional]),
    st.sampled_from(
        [(3, 5, 9), (1, 9, 5), (3, 1, 1), (2, 3, 4, 5), (1, 3, 4, 9), (4, 5), (3, 0, 2)]
    ),
    st.sampled_from([torch.float32, torch.float64, torch.float16, torch.uint8]),
    st.sampled_from([MEAN, [0.1], 0.5, 1, (1, 2), np.array(MEAN), [1e39], [float("inf")]]),
    st.sampled_from([STD, [0.3], 3, [1e-50], (1, 0, 1), torch.tensor(STD), [-7]]),
    st.sampled_from(["plain", "plain", "transposed", "interleaved", "image", "grad", "in place"]),
)
def test_any_normalization_is_torchvisions(each_form, module, shape, dtype, mean, std, form):
    def normalized():
        tensor = (torch.rand(shape) * 9).to(dtype)
        if form == "interleaved":
            tensor = tensor.movedim(0, -1).clone(memory_format=torch.contiguous_format)
            tensor = tensor.movedim(-1, 0)
        forms = {"transposed": tensor.mT, "image": tensor.as_subclass(tv_tensors.Image)}
        tensor = forms.get(form, tensor).requires_grad_(form == "grad")
        return module.normalize(tensor, mean, std, form == "in place"), tensor

    same(normalized)


@settings(max_examples=300)
@given(
    st.sampled_from([(3, 9, 12), (1, 7, 7), (1, 4, 9, 12), (2, 3, 5, 5), (3, 1, 1), (1, 1, 1, 6)]),
    st.sampled_from([torch.float32, torch.float64, torch.float16, torch.uint8]),
    st.sampled_from([0, 0, 0.0, -0.0, 1, [0, 0, 0], [0, 0]]),
    st.sampled_from([v1.InterpolationMode.NEAREST] * 3 + [v1.InterpolationMode.BILINEAR]),
    st.booleans(),
    st.integers(0, 1000),
)
def test_any_rotation_of_a_tensor_is_torchvisions(shape, dtype, fill, mode, expand, seed):
    tensor = (torch.randn(shape) * 50).to(dtype)
    rotation = v1.RandomRotation(180, mode, expand, fill=fill)
    affine = v1.RandomAffine(30, (0.3, 0.3), (0.5, 2), 20, mode, fill)
    same(lambda: (torch.manual_seed(seed) and rotation(tensor), affine(tensor)))


def test_the_default_rotation_is_replaced():
    tensor = torch.rand(3, 9, 9)
    made = same(lambda: (v1.RandomRotation(9)(tensor), v1.RandomAffine(9)(tensor)))
    assert (made["rotate"], made["affine"]) == (1, 1)


def flip_by_chance(value):
    """It is a step that we do not know, and it draws between those that we do."""
    if torch.rand(()) < 0.5:
        return value
    return value.flip(-1) if isinstance(value, torch.Tensor) else ImageOps.mirror(value)


def steps(module):
    to_float = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    conversions = [[v1.ToTensor()], [module.PILToTensor()], to_float, []]
    geometry = st.sampled_from(
        [
            module.Resize(20),
            module.Resize((9, 30), v1.InterpolationMode.LANCZOS),
            module.RandomResizedCrop(12, interpolation=v1.InterpolationMode.BICUBIC),
            module.CenterCrop(14),
            module.RandomCrop(8, 2, pad_if_needed=True),
            module.RandomCrop(30),
            module.Pad(2, padding_mode="reflect"),
            module.RandomHorizontalFlip(),
            module.RandomVerticalFlip(),
            module.ColorJitter(0.4, 0.4),
            module.Compose([module.RandomHorizontalFlip(), module.Resize(16)]),
            module.Compose([module.RandomHorizontalFlip(), flip_by_chance]),
            flip_by_chance,
        ]
    )
    last = st.lists(geometry | st.just(module.Normalize([0.5], [0.2])), max_size=2)
    parts = st.tuples(
        st.lists(geometry, min_size=1, max_size=4), st.sampled_from(conversions), last
    )
    return parts.map(lambda lists: module.Compose([step for part in lists for step in part]))


@settings(max_examples=250)
@given(steps(v1) | steps(v2), st.sampled_from(["RGB", "RGB", "L", "RGBA"]), SIDES, SIDES)
def test_any_compose_gives_torchvisions_results_draws_and_errors(compose, mode, height, width):
    image = picture(height + 10, width, mode)
    image.info["comment"] = "kept"

    def results():
        made = []
        for _ in range(CALLS + 2):
            try:
                result = compose(image)
                made.append((result, result is image))
            except Exception as error:
                made.append(repr(error))
        return made

    same(results)


@pytest.mark.parametrize("module", [v1, v2])
def test_the_runs_on_both_sides_of_an_unknown_step_are_fused(module):
    seen = []

    def look(image):
        seen.append(image.size)
        return image

    before = [module.RandomResizedCrop(12), module.RandomHorizontalFlip()]
    compose = module.Compose([*before, look, v1.ToTensor(), module.Normalize(MEAN, STD)])
    made = same(lambda: [compose(picture()) for _ in range(CALLS)])
    assert made["Compose"] == 2 * 3
    assert seen == [(12, 12)] * (2 * CALLS)


def test_an_array_is_converted_and_normalized_in_one_run():
    compose = v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)])
    assert same(lambda: [compose(noise(9, 12, 3)) for _ in range(CALLS)])["Compose"] == 3


EDITS = [
    lambda compose: setattr(compose.transforms[1], "size", [5, 5]),
    lambda compose: compose.transforms[3].mean.reverse(),
    lambda compose: compose.transforms.append(torch.neg),
    lambda compose: compose.transforms.pop(),
    lambda compose: setattr(compose, "transforms", compose.transforms[:2]),
    lambda compose: compose.transforms[3].register_forward_hook(lambda *args: args[2] + 1),
]


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("when", [9, 20])
def test_a_step_that_edits_a_later_one_acts_at_once(edit, when):
    def results():
        calls = iter(range(100))

        def editor(image):
            if next(calls) == when:
                edit(compose)
            return image

        compose = v1.Compose(
            [editor, v1.Resize((9, 9)), v1.ToTensor(), v1.Normalize(list(MEAN), STD)]
        )
        return [compose(picture()) for _ in range(24)]

    assert same(results)["Compose"]


def test_a_v2_compose_of_several_inputs_runs_as_written():
    compose = v2.Compose([v2.RandomResizedCrop(12), v2.ToImage()])
    mask = tv_tensors.Mask(torch.ones(40, 56))
    made = same(lambda: [compose(picture(), mask) for _ in range(CALLS)])
    assert set(made) == {"Image.resize"}
