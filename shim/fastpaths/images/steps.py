"""The known transforms of torchvision's v1 and v2 and of timm, as operations on a view.

Each function under `@_knows` takes the user's transform, and returns what it does to a view. It
raises `Declined` for settings that it does not know, and that transform then runs as written.
"""

import contextlib
import enum
import math
import numbers
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from shim.fastpaths.base import name_of
from shim.fastpaths.images.draws import Draws, scratch
from shim.fastpaths.images.sources import Declined
from shim.fastpaths.images.views import COLUMNS, ROWS, Padding, View
from shim.fastpaths.watchlist import Watchlist
from shim.patches import torchvision

Apply = Callable[[View, Draws], View]
Describe = Callable[[Any], Apply]
_V1 = "torchvision.transforms"
_V2 = "torchvision.transforms.v2"
_TIMM = "timm.data.transforms"
_CROP_ATTEMPTS = 10  # torchvision's RandomResizedCrop tries so many random crops.


class Kind(enum.Enum):
    """What a step does to an image."""

    PLACES = enum.auto()  # The step moves pixels about: it crops, flips or pads.
    RESIZE = enum.auto()  # The step resizes. On a tensor it uses torch's interpolation, not ours.
    VALUES = enum.auto()  # The step does one thing to every value of a channel.


class Step(NamedTuple):
    """One known transform. `real` is the user's own, and `apply` does the same to a view."""

    real: Callable[[Any], Any]
    kind: Kind
    apply: Apply

    @property
    def name(self) -> str:
        return name_of(self.real)

    @property
    def description(self) -> str:
        """A text that is the same in every process, and differs if the step does something else."""
        return f"{type(self.real).__module__}.{self.name}{vars(self.real)}"


_KNOWN: list[tuple[str, str, Kind, Describe]] = []


def _knows(
    kind: Kind, *names: str, modules: tuple[str, ...] = (_V1, _V2)
) -> Callable[[Describe], Describe]:
    """Register a function that describes the transforms with these class `names` in `modules`."""

    def register(function: Describe) -> Describe:
        _KNOWN.extend((module, name, kind, function) for module in modules for name in names)
        return function

    return register


def _is_a(transform: object, module: str, name: str) -> bool:
    return type(transform) is getattr(sys.modules.get(module), name, None)


def _is_v2(transform: object) -> bool:
    return type(transform).__module__.startswith(_V2)


class UnknownStep(Exception):
    """Only the transform's own code can apply it. The message is the transform's name."""


def steps_of(transform: Any, watchlist: Watchlist) -> Iterator[Step]:
    """Yield the steps of a transform, looking inside any `Compose`, and watch their settings."""
    if _is_a(transform, _V1, "Compose") or _is_a(transform, _V2, "Compose"):
        parts = transform.transforms
        if type(parts) in (list, tuple) and parts and torchvision.is_released(transform):
            _watch(transform, watchlist)
            for part in parts:
                yield from steps_of(part, watchlist)
            return
    step = _step_for(transform)
    _watch(transform, watchlist)
    yield step


def _step_for(transform: Any) -> Step:
    for module, name, kind, describe in _KNOWN:
        if _is_a(transform, module, name) and torchvision.is_released(transform):
            with contextlib.suppress(Declined):
                return Step(transform, kind, describe(transform))
    raise UnknownStep(name_of(transform))


def drawn_by(steps: Sequence[Step]) -> set[str]:
    """Return the names of the global generators that these known steps draw from."""
    classes = [type(step.real) for step in steps if step.name.startswith("Random")]
    return {"random" if cls.__module__ == _TIMM else "torch" for cls in classes}


def _watch(transform: Any, watchlist: Watchlist) -> None:
    for container in (vars(transform), *torchvision.hooks(transform)):
        _watch_value(container, watchlist)


def _watch_value(value: Any, watchlist: Watchlist) -> None:
    """Watch whatever in a transform's setting can be edited in place."""
    if isinstance(value, torch.Tensor | np.ndarray):
        watchlist.watch(value.tolist, by_value=True)
    elif isinstance(value, list | tuple | dict):
        watchlist.guard(value)
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            _watch_value(item, watchlist)


def _require(condition: object) -> None:
    if not condition:
        raise Declined


def _ints(value: Any, *counts: int, least: int = 1) -> list[int]:
    """Return a setting as a list of ints. Its length must be one of `counts`."""
    values = list(value) if type(value) in (list, tuple, torch.Size) else [value]
    _require(len(values) in counts)
    _require(all(type(each) is int and each >= least for each in values))
    return values


def _filter(transform: Any, mode: Any) -> Image.Resampling:
    """Return Pillow's filter for one of the transform's interpolation modes."""
    # With `antialias=False`, the real transform issues a warning.
    _require(getattr(transform, "antialias", True) is not False)
    _require(isinstance(mode, enum.Enum) or _is_v2(transform))
    if isinstance(mode, int):
        _require(0 <= mode <= Image.Resampling.HAMMING)
        return Image.Resampling(mode)
    name = getattr(mode, "value", mode)
    _require(name in ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"))
    return Image.Resampling[name.upper()]


def _padding(value: Any) -> Padding:
    """Return all four sides of a padding, which may be given as one, two or four numbers."""
    given = _ints(value, 1, 2, 4, least=0)
    left, top, right, bottom = given * (4 // len(given))
    return left, top, right, bottom


def _padder(transform: Any) -> Callable[[View, Padding], View]:
    """Return a function that pads a view with the transform's colour and padding mode."""
    fill = torchvision.fill_of(transform)
    mode = transform.padding_mode
    colour = tuple(fill) if type(fill) in (list, tuple) else fill
    parts = colour if type(colour) is tuple else (colour,)
    _require(all(type(part) in (int, float) and part in range(256) for part in parts))
    _require(mode in ("constant", "edge", "reflect", "symmetric"))
    return lambda view, padding: view.padded(padding, mode, colour)


@_knows(Kind.VALUES, "ToTensor", "PILToTensor", "ConvertImageDtype", "Normalize")
@_knows(Kind.VALUES, "ToImage", "ToDtype", "ToPureTensor", modules=(_V2,))
@_knows(Kind.VALUES, "MaybeToTensor", "MaybePILToTensor", modules=(_TIMM,))
def _values(transform: Any) -> Apply:
    """Only count the step. `Run` applies it to all 256 bytes once, to make a lookup table."""
    _require(isinstance(getattr(transform, "dtype", torch.uint8), torch.dtype))
    for name in ("mean", "std"):
        value: Any = getattr(transform, name, 0)
        if type(value) in (list, tuple):  # v2 makes a list of whatever it is given.
            _require(all(isinstance(x, numbers.Real) or np.shape(x) == () for x in value))
        else:
            _require(isinstance(value, numbers.Real) or getattr(value, "ndim", 2) < 2)
    return _count_conversion


def _count_conversion(view: View, draws: Draws) -> View:
    return view._replace(conversions=view.conversions + 1)


def conversion(function: Callable[[Any], Any]) -> Step:
    """Return the step for a function that makes a tensor of an image, such as `to_tensor`."""
    return Step(function, Kind.VALUES, _count_conversion)


@_knows(Kind.PLACES, "RandomHorizontalFlip", "RandomVerticalFlip")
def _flip(transform: Any) -> Apply:
    axis = COLUMNS if "Horizontal" in type(transform).__name__ else ROWS
    chance = transform.p
    _require(type(chance) in (int, float) and 0 <= chance <= 1)
    return lambda view, draws: view.flipped(axis, draws.chance(chance))


@_knows(Kind.PLACES, "Pad")
def _pad(transform: Any) -> Apply:
    pad = _padder(transform)
    padding = _padding(transform.padding)
    return lambda view, draws: pad(view, padding)


@_knows(Kind.PLACES, "CenterCrop")
def _center_crop(transform: Any) -> Apply:
    height, width = _ints(transform.size, 2)

    def apply(view: View, draws: Draws) -> View:
        rows, columns = view.size
        more_rows = max(height - rows, 0)
        more_columns = max(width - columns, 0)
        if more_rows or more_columns:
            left = more_columns // 2
            top = more_rows // 2
            view = view.padded((left, top, more_columns - left, more_rows - top), "constant", 0)
        rows, columns = view.size
        top = round((rows - height) / 2)
        left = round((columns - width) / 2)
        return view.cropped(top, left, height, width)

    return apply


@_knows(Kind.PLACES, "RandomCrop", modules=(_V1,))
def _random_crop_v1(transform: Any) -> Apply:
    pad = _padder(transform)
    height, width = _ints(transform.size, 2)
    padding = None if transform.padding is None else _padding(transform.padding)

    def apply(view: View, draws: Draws) -> View:
        if padding is not None:
            view = pad(view, padding)
        if transform.pad_if_needed:
            more_columns = width - view.size[1]
            if more_columns > 0:
                view = pad(view, (more_columns, 0, more_columns, 0))
            more_rows = height - view.size[0]
            if more_rows > 0:
                view = pad(view, (0, more_rows, 0, more_rows))
        rows, columns = view.size
        spare_rows = rows - height
        spare_columns = columns - width
        _require(spare_rows >= 0 and spare_columns >= 0)
        if spare_rows == 0 and spare_columns == 0:
            return view.cropped(0, 0, height, width)
        top = draws.below(spare_rows + 1)
        left = draws.below(spare_columns + 1)
        return view.cropped(top, left, height, width)

    return apply


@_knows(Kind.PLACES, "RandomCrop", modules=(_V2,))
def _random_crop_v2(transform: Any) -> Apply:
    """Unlike v1's RandomCrop, this one pads once, and draws only for an axis that has room."""
    pad = _padder(transform)
    height, width = _ints(transform.size, 2)
    left, right, top, bottom = _ints(transform.padding or [0] * 4, 4, least=0)

    def apply(view: View, draws: Draws) -> View:
        rows, columns = view.size
        spare_rows = rows + top + bottom - height
        spare_columns = columns + left + right - width
        _require(transform.pad_if_needed or min(spare_rows, spare_columns) >= 0)
        # What an axis lacks is added on both of its sides, which leaves that much to spare.
        more_rows = max(-spare_rows, 0)
        more_columns = max(-spare_columns, 0)
        padding = (left + more_columns, top + more_rows, right + more_columns, bottom + more_rows)
        if any(padding):
            view = pad(view, padding)
        if spare_rows == 0 and spare_columns == 0:
            return view
        first_row = draws.below(abs(spare_rows) + 1) if spare_rows else 0
        first_column = draws.below(abs(spare_columns) + 1) if spare_columns else 0
        return view.cropped(first_row, first_column, height, width)

    return apply


@_knows(Kind.RESIZE, "Resize")
def _resize(transform: Any) -> Apply:
    size = _ints(transform.size, 1, 2)
    max_size = transform.max_size
    if max_size is not None:
        _require(len(size) == 1)
        _ints(max_size, 1, least=size[0] + 1)  # This declines a limit that is too small.
    filter = _filter(transform, transform.interpolation)

    def apply(view: View, draws: Draws) -> View:
        height, width = torchvision.resized_size(*view.size, size, max_size)
        return view.resized(height, width, filter)

    return apply


@_knows(Kind.RESIZE, "RandomResizedCrop")
def _random_resized_crop(transform: Any) -> Apply:
    height, width = _ints(transform.size, 2)
    filter = _filter(transform, transform.interpolation)
    scale = transform.scale
    ratio = transform.ratio
    for bounds in (scale, ratio):
        _require(len(bounds) == 2 and set(map(type, bounds)) <= {int, float})
    _require(0 <= scale[0] <= scale[1])
    _require(0 < ratio[0] <= ratio[1])
    least_log_ratio, most_log_ratio = torchvision.log_ratio(transform)
    number = scratch(torch.float32, 1)

    def cropped(view: View, draws: Draws) -> View:
        rows, columns = view.size
        for _ in range(_CROP_ATTEMPTS):
            area = rows * columns * number.uniform_(*scale).item()
            aspect = number.uniform_(least_log_ratio, most_log_ratio).exp_().item()
            crop_height = round(math.sqrt(area / aspect))
            crop_width = round(math.sqrt(area * aspect))
            if 0 < crop_height <= rows and 0 < crop_width <= columns:
                top = draws.below(rows - crop_height + 1)
                left = draws.below(columns - crop_width + 1)
                return view.cropped(top, left, crop_height, crop_width)
        # No attempt has fitted, so take the largest central crop that has an allowed shape.
        aspect = columns / rows
        crop_height = round(columns / ratio[0]) if aspect < ratio[0] else rows
        crop_width = round(rows * ratio[1]) if aspect > ratio[1] else columns
        top = (rows - crop_height) // 2
        left = (columns - crop_width) // 2
        return view.cropped(top, left, crop_height, crop_width)

    return lambda view, draws: cropped(view, draws).resized(height, width, filter)


@_knows(Kind.RESIZE, "RandomResizedCropAndInterpolation", modules=(_TIMM,))
def _timms_random_resized_crop(transform: Any) -> Apply:
    height, width = _ints(transform.size, 2)
    is_filter_drawn = type(transform.interpolation) in (list, tuple)
    modes = transform.interpolation if is_filter_drawn else [transform.interpolation]
    filters = [_filter(transform, mode) for mode in modes]
    byte = torch.empty(1, dtype=torch.uint8)

    def apply(view: View, draws: Draws) -> View:
        # timm's own code draws the crop. It looks only at the size of the image that it is given.
        of_this_size = byte.expand(3, *view.size)
        box = transform.get_params(of_this_size, transform.scale, transform.ratio)
        view = view.cropped(*box)
        filter = random.choice(filters) if is_filter_drawn else filters[0]
        return view.resized(height, width, filter)

    return apply


def resize_method(size: Any, filter: Any = None) -> Step:
    """Return the step for a call of Pillow's own `image.resize(size, filter)`."""

    def resize(image: Image.Image) -> Image.Image:
        if filter is None:
            return image.resize(size)
        return image.resize(size, filter)

    vars(resize).update(size=size, filter=filter)  # `Step.description` shows these settings.
    try:
        width, height = _ints(size, 2)
        known = Image.Resampling(Image.Resampling.BICUBIC if filter is None else filter)
    except (Declined, ValueError):
        raise UnknownStep("resize") from None

    def apply(view: View, draws: Draws) -> View:
        # Pillow makes a copy even of an image that has this size, so the view must be a new one.
        return view.resized(height, width, known)._replace()

    return Step(resize, Kind.RESIZE, apply)
