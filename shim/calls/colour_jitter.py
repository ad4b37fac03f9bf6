"""torchvision's `ColorJitter` on an RGB image, with its steps done on one copy of the pixels."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from shim.calls import pillow
from shim.calls.base import Plan, size_class
from shim.fastpaths.images import sources

_V1 = "torchvision.transforms.transforms"
# The steps are numbered in this order, by torchvision and by the kernel.
_NAMES = ("brightness", "contrast", "saturation", "hue")
_BOUNDS = ((0, 1000), (0, 1000), (0, 1000), (-0.5, 0.5))


def _is_known(image: Any, settings: Sequence[Sequence[Any] | None]) -> bool:
    """Whether we can jitter this image. Each step's setting is None, or has its extreme factors."""
    if not (pillow.is_known(image, ("RGB",)) and sources.is_loaded(image)):
        return False
    for factors, (least, most) in zip(settings, _BOUNDS, strict=True):
        if not all(type(each) in (int, float) and least <= each <= most for each in factors or ()):
            return False
    return any(settings) and "transparency" not in image.info and pillow.rounds_as_we_do()


def _jittered(image: Any, order: Any, *factors: float | None) -> Any:
    steps = [(step, factors[step]) for step in order.tolist() if factors[step] is not None]
    result = pillow.recoloured(image, "RGB", steps)
    # Each of the other steps starts from a new image, which has no `info`.
    if any(step != pillow.SATURATION for step, _ in steps):
        result.info = {}
    return result


def plan_v1(jitter: Any, img: Any) -> Plan | None:
    """The transform's own code makes the draws."""
    released = sys.modules[_V1].ColorJitter
    if type(jitter) is not released or jitter.get_params.__globals__["__name__"] != _V1:
        return None
    settings = [getattr(jitter, name) for name in _NAMES]
    if not _is_known(img, settings):
        return None
    img.load()  # This raises for a closed image, which must not happen after our draws.
    kind = size_class(img.width * img.height)
    return kind, lambda: _jittered(img, *jitter.get_params(*settings))


def plan_v2(jitter: Any, inpt: Any, params: Any) -> Plan | None:
    factors = [params[f"{name}_factor"] for name in _NAMES]
    if not _is_known(inpt, [None if factor is None else [factor] for factor in factors]):
        return None
    kind = size_class(inpt.width * inpt.height)
    return kind, functools.partial(_jittered, inpt, params["fn_idx"], *factors)
