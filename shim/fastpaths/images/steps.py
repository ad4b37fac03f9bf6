"""The transforms that are known, v1's, v2's and timm's, as operations on a view.

Each function here takes the user's transform, and returns what it does to a view. It raises
`Declined` for arguments that it does not know, and the dataset then takes the general path.
"""

import contextlib
import enum
import math
import numbers
import operator
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from shim.fastpaths.base import Context, name_of
from shim.fastpaths.images.draws import Draws, scratch
from shim.fastpaths.images.sources import Declined
from shim.fastpaths.images.views import COLUMNS, ROWS, Padding, View
from shim.patches import torchvision

Apply = Callable[[View, Draws], View]
Describe = Callable[[Any], Apply]
_V1, _V2, _TIMM = "torchvision.transforms", "torchvision.transforms.v2", "timm.data.transforms"
_CROP_ATTEMPTS = 10


class Kind(enum.Enum):
    PLACES = enum.auto()  # It moves pixels about: a crop, a flip or padding.
    RESIZE = enum.auto()  # On a tensor this is torch's interpolation, which is another function.
    VALUES = enum.auto()  # It does one thing to every value of a channel.


class Step(NamedTuple):
    real: Callable[[Any], Any]
    kind: Kind
    apply: Apply

    @property
    def name(self) -> str:
        return name_of(self.real)

    @property
    def description(self) -> str:
        """It is the same in every process, unless the step does something else."""
        return f"{type(self.real).__module__}.{self.name}{vars(self.real)}"


_KNOWN: list[tuple[str, str, Kind, Describe]] = []


def _knows(
    kind: Kind, *names: str, modules: tuple[str, ...] = (_V1, _V2)
) -> Callable[[Describe], Describe]:
    def register(function: Describe) -> Describe:
        _KNOWN.extend((module, name, kind, function) for module in modules for name in names)
        return function

    return register


def _is_a(transform: object, module: str, name: str) -> bool:
    return type(transform) is getattr(sys.modules.get(module), name, None)


def _is_v2(transform: object) -> bool:
    return type(transform).__module__.startswith(_V2)


class UnknownStep(Exception):
    """Its message is the name of a transform that only its own code can apply."""


def steps_of(transform: Any, context: Context) -> Iterator[Step]:
    """Yield its steps, through any `Compose`, and watch their settings."""
    if _is_a(transform, _V1, "Compose") or _is_a(transform, _V2, "Compose"):
        parts = transform.transforms
        if type(parts) in (list, tuple) and parts and torchvision.is_released(transform):
            _watch(transform, context)
            for part in parts:
                yield from steps_of(part, context)
            return
    step = _step_for(transform)
    _watch(transform, context)
    yield step


def _step_for(transform: Any) -> Step:
    for module, name, kind, describe in _KNOWN:
        if _is_a(transform, module, name) and torchvision.is_released(transform):
            with contextlib.suppress(Declined):
                return Step(transform, kind, describe(transform))
    raise UnknownStep(name_of(transform))


def drawn_by(steps: Sequence[Step]) -> set[str]:
    """The names of the global generators that these known steps draw from."""
    classes = [type(step.real) for step in steps if step.name.startswith("Random")]
    return {"random" if cls.__module__ == _TIMM else "torch" for cls in classes}


def _watch(transform: Any, context: Context) -> None:
    for container in (vars(transform), *torchvision.hooks(transform)):
        _watch_value(container, context)


def _watch_value(value: Any, context: Context) -> None:
    """Watch whatever in a transform's setting can be edited in place."""
    if isinstance(value, torch.Tensor | np.ndarray):
        context.watch(value.tolist, by_value=True)
    elif isinstance(value, list | tuple | dict):
        context.guard(value)
        for item in value.values() if isinstance(value, dict) else value:
            _watch_value(item, context)


def _require(condition: object) -> None:
    if not condition:
        raise Declined


def _ints(value: Any, *counts: int, least: int = 1) -> list[int]:
    values = list(value) if type(value) in (list, tuple, torch.Size) else [value]
    _require(len(values) in counts and all(type(x) is int and x >= least for x in values))
    return values


def _filter(transform: Any, mode: Any) -> Image.Resampling:
    _require(getattr(transform, "antialias", True) is not False)  # That warns.
    _require(isinstance(mode, enum.Enum) or _is_v2(transform))
    if isinstance(mode, int):
        _require(0 <= mode <= Image.Resampling.HAMMING)
        return Image.Resampling(mode)
    name = getattr(mode, "value", mode)
    _require(name in ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"))
    return Image.Resampling[name.upper()]


def _padding(value: Any) -> Padding:
    left, top, right, bottom = (_ints(value, 1, 2, 4, least=0) * 4)[:4]
    return left, top, right, bottom


def _padder(transform: Any) -> Callable[[View, Padding], View]:
    fill, mode = torchvision.fill_of(transform), transform.padding_mode
    colour = tuple(fill) if type(fill) in (list, tuple) else fill
    parts = colour if type(colour) is tuple else (colour,)
    _require(all(type(part) in (int, float) and part in range(256) for part in parts))
    _require(mode in ("constant", "edge", "reflect", "symmetric"))
    return lambda view, padding: view.padded(padding, mode, colour)


@_knows(Kind.VALUES, "ToTensor", "PILToTensor", "ConvertImageDtype", "Normalize")
@_knows(Kind.VALUES, "ToImage", "ToDtype", "ToPureTensor", modules=(_V2,))
@_knows(Kind.VALUES, "MaybeToTensor", "MaybePILToTensor", modules=(_TIMM,))
def _values(transform: Any) -> Apply:
    """These are run on a ramp of all 256 bytes, and that table then does their work."""
    _require(isinstance(getattr(transform, "dtype", torch.uint8), torch.dtype))
    for name in ("mean", "std"):
        value: Any = getattr(transform, name, 0)
        if type(value) in (list, tuple):  # v2 makes a list of whatever it is given.
            _require(all(isinstance(x, numbers.Real) or np.shape(x) == () for x in value))
        else:
            _require(isinstance(value, numbers.Real) or getattr(value, "ndim", 2) < 2)
    return lambda view, draws: view._replace(conversions=view.conversions + 1)


@_knows(Kind.PLACES, "RandomHorizontalFlip", "RandomVerticalFlip")
def _flip(transform: Any) -> Apply:
    axis, chance = COLUMNS if "Horizontal" in type(transform).__name__ else ROWS, transform.p
    _require(type(chance) in (int, float) and 0 <= chance <= 1)
    return lambda view, draws: view.flipped(axis, draws.chance(chance))


@_knows(Kind.PLACES, "Pad")
def _pad(transform: Any) -> Apply:
    pad, padding = _padder(transform), _padding(transform.padding)
    return lambda view, draws: pad(view, padding)


@_knows(Kind.PLACES, "CenterCrop")
def _center_crop(transform: Any) -> Apply:
    size = _ints(transform.size, 2)

    def apply(view: View, draws: Draws) -> View:
        down, across = (max(wanted - has, 0) for wanted, has in zip(size, view.size, strict=True))
        if down or across:
            padding = across // 2, down // 2, (across + 1) // 2, (down + 1) // 2
            view = view.padded(padding, "constant", 0)
        top, left = (round(spare / 2) for spare in map(operator.sub, view.size, size))
        return view.cropped(top, left, *size)

    return apply


@_knows(Kind.PLACES, "RandomCrop", modules=(_V1,))
def _random_crop_v1(transform: Any) -> Apply:
    pad, (height, width) = _padder(transform), _ints(transform.size, 2)
    padding = None if transform.padding is None else _padding(transform.padding)

    def apply(view: View, draws: Draws) -> View:
        view = pad(view, padding) if padding else view
        if transform.pad_if_needed and (lack := width - view.size[1]) > 0:
            view = pad(view, (lack, 0, lack, 0))
        if transform.pad_if_needed and (lack := height - view.size[0]) > 0:
            view = pad(view, (0, lack, 0, lack))
        down, across = map(operator.sub, view.size, (height, width))
        _require(min(down, across) >= 0)
        top, left = (draws.below(down + 1), draws.below(across + 1)) if down or across else (0, 0)
        return view.cropped(top, left, height, width)

    return apply


@_knows(Kind.PLACES, "RandomCrop", modules=(_V2,))
def _random_crop_v2(transform: Any) -> Apply:
    """Unlike v1's, it pads once, and draws only for an axis that has room."""
    pad, (height, width) = _padder(transform), _ints(transform.size, 2)
    left, right, top, bottom = _ints(transform.padding or [0] * 4, 4, least=0)

    def apply(view: View, draws: Draws) -> View:
        down, across = view.size[0] + top + bottom - height, view.size[1] + left + right - width
        _require(transform.pad_if_needed or min(down, across) >= 0)
        more_rows, more_columns = max(-down, 0), max(-across, 0)
        padding = left + more_columns, top + more_rows, right + more_columns, bottom + more_rows
        view = pad(view, padding) if any(padding) else view
        starts = [draws.below(abs(spare) + 1) if spare else 0 for spare in (down, across)]
        return view.cropped(starts[0], starts[1], height, width) if down or across else view

    return apply


@_knows(Kind.RESIZE, "Resize")
def _resize(transform: Any) -> Apply:
    size, most = _ints(transform.size, 1, 2), transform.max_size
    _require(most is None or (len(size) == 1 and _ints(most, 1, least=size[0] + 1)))
    filter = _filter(transform, transform.interpolation)

    def apply(view: View, draws: Draws) -> View:
        height, width = torchvision.resized_size(*view.size, size, most)
        return view.resized(height, width, filter)

    return apply


@_knows(Kind.RESIZE, "RandomResizedCrop")
def _random_resized_crop(transform: Any) -> Apply:
    (height, width), filter = _ints(transform.size, 2), _filter(transform, transform.interpolation)
    scale, ratio = transform.scale, transform.ratio
    _require(all(len(pair) == 2 and {*map(type, pair)} <= {int, float} for pair in (scale, ratio)))
    _require(0 <= scale[0] <= scale[1] and 0 < ratio[0] <= ratio[1])
    least, most = torchvision.log_ratio(transform)
    number = scratch(torch.float32, 1)

    def cropped(view: View, draws: Draws) -> View:
        rows, columns = view.size
        for _ in range(_CROP_ATTEMPTS):
            area = rows * columns * number.uniform_(*scale).item()
            aspect = number.uniform_(least, most).exp_().item()
            down, across = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < down <= rows and 0 < across <= columns:
                top = draws.below(rows - down + 1)
                return view.cropped(top, draws.below(columns - across + 1), down, across)
        # The largest central crop that has an allowed shape.
        down = round(columns / ratio[0]) if columns / rows < ratio[0] else rows
        across = round(rows * ratio[1]) if columns / rows > ratio[1] else columns
        return view.cropped((rows - down) // 2, (columns - across) // 2, down, across)

    return lambda view, draws: cropped(view, draws).resized(height, width, filter)


@_knows(Kind.RESIZE, "RandomResizedCropAndInterpolation", modules=(_TIMM,))
def _timms_random_resized_crop(transform: Any) -> Apply:
    (height, width), modes = _ints(transform.size, 2), transform.interpolation
    is_drawn = type(modes) in (list, tuple)
    filters = [_filter(transform, mode) for mode in (modes if is_drawn else [modes])]
    byte = torch.empty(1, dtype=torch.uint8)

    def apply(view: View, draws: Draws) -> View:
        of_this_size = byte.expand(3, *view.size)
        view = view.cropped(*transform.get_params(of_this_size, transform.scale, transform.ratio))
        return view.resized(height, width, random.choice(filters) if is_drawn else filters[0])

    return apply


def resize_method(size: Any, filter: Any = None) -> Step:
    """Pillow's own `image.resize(size, filter)`."""

    def resize(image: Any) -> Any:
        return image.resize(size, *() if filter is None else (filter,))

    vars(resize).update(size=size, filter=filter)
    try:
        width, height = _ints(size, 2)
        known = Image.Resampling(Image.Resampling.BICUBIC if filter is None else filter)
    except (Declined, ValueError):
        raise UnknownStep("resize") from None
    # It makes a copy even of an image that has this size.
    return Step(resize, Kind.RESIZE, lambda view, _: view.resized(height, width, known)._replace())
