"""Pillow's calls that augmentations spend their time in, for grey and RGB images.

torchvision, timm and transformers all end in these, so one replacement serves them all.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from shim import native
from shim.calls.base import Call, CallFailed, Plan, size_class
from shim.fastpaths.images import kernels, pixels, sources
from shim.patches import originals, pillow, rebinding

# These are the numbers of the steps of the kernel `recolour`.
SATURATION = 2
_CONVERSIONS = {("RGB", "HSV"): 4, ("HSV", "RGB"): 5}
_AFFINE_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)
_REAL = (int, float, np.float64)
# Loading a file of these formats changes neither its size nor its mode.
_PLAIN_FORMATS = ("JPEG", "PNG")


def is_known(image: Any, modes: tuple[str, ...] = ("L", "RGB")) -> bool:
    """Whether this is an image of Pillow's own, whose pixels we can load and read."""
    if not sources.is_pillows(image) or image.mode not in modes or 0 in image.size:
        return False
    return sources.is_loaded(image) or image.format in _PLAIN_FORMATS


def load(image: Image.Image) -> None:
    """Load an image, as the call would first do. A load that has failed may pass a second time."""
    if not sources.is_loaded(image):
        try:
            image.load()
        except Exception as error:
            raise CallFailed(error) from None


def _is_size(size: Any) -> bool:
    if type(size) not in (tuple, list) or len(size) != 2:
        return False
    return all(type(side) is int and side > 0 for side in size)


def _is_one_of(value: Any, choices: tuple[int, ...]) -> bool:
    return isinstance(value, int) and value in choices


@functools.cache
@rebinding.unhandled
def rounds_as_we_do() -> bool:
    """Whether this build of Pillow rounds a product before it adds to it, as our kernels do.

    Compilers for ARM fuse the two. That changes a pixel only now and then, too rarely for an audit.
    """
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    image = Image.fromarray(noise)
    factor = 1.1  # Fusing changes about one result in a hundred for this one.
    theirs = ImageEnhance.Color(image).enhance(factor)
    return bool(theirs.tobytes() == recoloured(image, "RGB", [(SATURATION, factor)]).tobytes())


def recoloured(image: Image.Image, mode: str, steps: Iterable[tuple[int, float]]) -> Any:
    """Return a copy of a loaded image that has been through these steps, each with its factor."""

    def write(out: Any) -> None:
        pixels.copy(pixels.read(image), out)
        for step, factor in steps:
            native.kernels.recolour(out, step, factor, native.USE_AVX2)

    return pixels.written(pillow.blank_like(image, mode, image.size), write)


def _plan(
    kind: object, image: Image.Image, write: Callable[[Any, Any], object], size: tuple[int, int]
) -> Plan:
    """Plan a result of this size. `write` is given the image's pixels, and the result's."""
    load(image)

    def make() -> Any:
        result = pillow.blank_like(image, image.mode, size)
        return pixels.written(result, functools.partial(write, pixels.read(image)))

    return (kind, image.mode, size_class(image.width * image.height)), make


def _resize(
    image: Any, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
) -> Plan | None:
    if resample is None:
        resample = Image.Resampling.BICUBIC
    if box is not None or reducing_gap is not None or not isinstance(resample, int):
        return None
    if not (is_known(image) and _is_size(size)) or tuple(size) == image.size:
        return None
    width, height = size
    whole = range(image.height), range(image.width)
    resize = kernels.Resize(*whole, height, width, Image.Resampling(resample))
    if not kernels.can_resize(resize):
        return None
    write = functools.partial(kernels.resize_whole, resize)
    return _plan(resample, image, write, (width, height))


def _convert(image: Any, mode: Any = None) -> Plan | None:
    conversion = _CONVERSIONS.get((image.mode, mode))
    if conversion is None or not is_known(image, (image.mode,)) or not rounds_as_we_do():
        return None
    load(image)
    if "transparency" in image.info:
        return None
    kind = mode, size_class(image.width * image.height)
    return kind, functools.partial(recoloured, image, mode, [(conversion, 0.0)])


def _filter(image: Any, filter: Any) -> Plan | None:
    is_blur = originals.inherits(filter, ImageFilter.GaussianBlur, ["filter"])
    if not (is_blur and is_known(image) and type(filter.radius) in _REAL and rounds_as_we_do()):
        return None
    radius = filter.radius
    if not radius > 0:
        return None

    def write(source: Any, out: Any) -> None:
        native.kernels.gaussian_blur(source, radius, out, native.USE_AVX2)

    return _plan(size_class(int(radius)), image, write, image.size)


def _transform(
    image: Any,
    size: Any,
    method: Any,
    data: Any = None,
    resample: Any = Image.Resampling.NEAREST,
    *,
    fillcolor: Any = None,
) -> Plan | None:
    """Rotation, shear and translation all end in this."""
    if not (
        _is_one_of(method, (Image.Transform.AFFINE,)) and _is_one_of(resample, _AFFINE_FILTERS)
    ):
        return None
    if type(data) not in (list, tuple) or not all(type(each) in _REAL for each in data):
        return None
    if not (is_known(image, ("RGB",)) and sources.is_loaded(image) and _is_size(size)):
        return None
    if not (native.USE_AVX2 and rounds_as_we_do()):
        return None
    is_bicubic = resample == Image.Resampling.BICUBIC

    def make() -> Any:
        background = Image.new("RGB", size, 0 if fillcolor is None else fillcolor)
        result = pillow.with_info_of(image, background)
        write = functools.partial(native.kernels.affine, pixels.read(image), data, is_bicubic)
        return pixels.written(result, write, is_blank=False)

    return (is_bicubic, size_class(size[0] * size[1])), make


CALLS = [
    Call("PIL.Image", "Image.resize", _resize),
    Call("PIL.Image", "Image.convert", _convert),
    Call("PIL.Image", "Image.filter", _filter),
    Call("PIL.Image", "Image.transform", _transform),
]
