"""Applying a sequence of known steps in one pass over the pixels."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from PIL import Image

from shim import interrupts, native
from shim.fastpaths.base import Unsupported
from shim.fastpaths.images import sources
from shim.fastpaths.images.draws import BulkDraws, CountedDraws, Draws
from shim.fastpaths.images.kernels import FILL, Array
from shim.fastpaths.images.sources import Declined
from shim.fastpaths.images.steps import Kind, Step, drawn_by
from shim.fastpaths.images.views import Fill, View
from shim.memory.buffers import buffer_of
from shim.patches import rebinding, torchvision
from shim.sampling import generators

# Values are copied as ints with the same number of bytes, since NumPy has no bfloat16.
_AS_INTS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_RAMP_SIDE = 16  # A square image with this side has one pixel for each of the 256 bytes.
_MAX_IMAGES = (1 << 31) - 1  # The kernels number the images of an array with an int32.


class Table(NamedTuple):
    """A lookup table of what the steps that change values make of each byte."""

    bits: Array  # This has the bits of each result, by channel and by byte.
    dtype: torch.dtype
    kind: type[torch.Tensor]  # This is the class of the real steps' result.
    # The real steps give a whole plane for each channel, or else the channels of a pixel side by
    # side, or else some layout that we do not know.
    is_planar: bool
    is_interleaved: bool


class Pending(NamedTuple):
    """A tensor, or a batch of them, that is yet to be written."""

    view: View
    table: Table

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.source.channels, *self.view.size

    def write(self, out: torch.Tensor) -> None:
        self.view.write(self.table.bits, _as_ints(out))

    def tensor(self) -> torch.Tensor:
        """Return the image's tensor, with the real steps' class and, if we know them, strides."""
        table = self.table
        channels, height, width = self.shape
        strides = (height * width, width, 1)
        if table.is_interleaved:
            strides = (1, width * channels, channels)
        out = torch.empty_strided(self.shape, strides, dtype=table.dtype)
        self.view.write(table.bits, _as_ints(out)[None])
        return out if table.kind is torch.Tensor else out.as_subclass(table.kind)


def _as_ints(tensor: torch.Tensor) -> Array:
    if native.IS_BUILT:
        return np.asarray(buffer_of(tensor))
    return tensor.view(_AS_INTS[tensor.itemsize]).numpy()


class Run:
    """Applies known steps to one image, or to a batch of images of one size.

    If the result `is_stacked`, only its values matter, and it is returned as a `Pending`.
    Otherwise a collate_fn gets it, so it is exactly what the real steps would have given.
    """

    def __init__(self, steps: Sequence[Step], is_stacked: bool) -> None:
        _require_one_pass(steps, is_stacked)
        self._steps = steps
        self._is_stacked = is_stacked
        self._conversions = [step.real for step in steps if step.kind is Kind.VALUES]
        self._draws = Draws()
        self._tables: dict[object, Table | None] = {}
        # For each shape of image, this has how many draws it takes, or None if it is declined.
        self._draw_counts: dict[tuple[int, ...], int | None] = {}
        # For each shape of result, this has a tensor that the real steps have made.
        self._patterns: dict[tuple[int, ...], torch.Tensor] = {}
        self._has_resize = any(step.kind is Kind.RESIZE for step in steps)
        self.generators = [generators.GLOBALS[name] for name in drawn_by(steps)]

    def real(self, value: Any) -> Any:
        """Apply the user's own transforms to one image."""
        return apply_each([step.real for step in self._steps], sources.real(value))

    def __call__(self, value: Any) -> Any:
        source = sources.source_of(value)
        if source is None:
            return self.real(value)
        snapshots = list(map(generators.snapshot, self.generators))
        try:
            start = View.of(source)
            view = self._apply_steps(start, self._draws)
            if self._is_stacked:
                return self._pending(view)
            if self._conversions:
                table = self._table(view)
                has_known_strides = table and (table.is_planar or table.is_interleaved)
                if not (has_known_strides and min(view.size) > 1):
                    raise Declined
                return self._pending(view).tensor()
            if view is start:  # The real steps hand on the very object that they got.
                return sources.real(value)
            return view.image()
        except Exception:  # The real steps then raise any error that is due.
            interrupts.pass_on()
            for restore in snapshots:
                restore()
        return self.real(value)

    def batch(self, arrays: Array, indices: Array) -> Pending | None:
        """Apply the steps to all of `arrays[indices]` at once. See Note [Drawing in bulk].

        Return None if the images must go through the steps one by one.
        """
        if self._has_resize or len(arrays) > _MAX_IMAGES:
            return None
        start = View.of(sources.of_arrays(arrays, indices))
        shape = arrays.shape[1:]
        if shape not in self._draw_counts:
            self._draw_counts[shape] = self._count_draws(start)
        draws_each = self._draw_counts[shape]
        if draws_each is None:
            return None
        draws = BulkDraws(len(indices), draws_each) if draws_each else self._draws
        return self._pending(self._apply_steps(start, draws))

    def _count_draws(self, start: View) -> int | None:
        """Return how many draws the steps make for one image, or None if they decline it."""
        counted = CountedDraws()
        try:
            self._pending(self._apply_steps(start, counted))
        except Declined:
            return None
        return counted.count

    def samples(self, batch: Pending, count: int) -> list[torch.Tensor]:
        """Return each image in memory of its own, with the real steps' type and strides."""
        channels, height, width = batch.shape
        if batch.shape not in self._patterns:
            blank = Image.new("L" if channels == 1 else "RGB", (width, height))
            self._patterns[batch.shape] = apply_each(self._conversions, blank)
        pattern = self._patterns[batch.shape]
        kind = type(pattern)
        strides = pattern.stride()
        whole = torch.empty((count, *batch.shape), dtype=batch.table.dtype)
        batch.write(whole)
        if strides == whole.stride()[1:]:
            rows = list(
                cast(Any, torch).unbind_copy(whole)
            )  # torch's stub says that it returns None.
        else:
            rows = [row.new_empty_strided(batch.shape, strides).copy_(row) for row in whole]
        return rows if kind is torch.Tensor else [row.as_subclass(kind) for row in rows]

    def _apply_steps(self, view: View, draws: Draws) -> View:
        for step in self._steps:
            view = step.apply(view, draws)
        return view

    def _pending(self, view: View) -> Pending:
        table = self._table(view)
        # With a single pixel, the strides of the real tensor would decide those of the batch.
        if table is None or view.size == (1, 1):
            raise Declined
        return Pending(view, table)

    def _table(self, view: View) -> Table | None:
        key = view.source.channels, view.fill
        if key not in self._tables:
            try:
                self._tables[key] = self._make_table(*key)
            except Exception:
                interrupts.pass_on()
                self._tables[key] = None
        return self._tables[key]

    @rebinding.unhandled
    def _make_table(self, channels: int, fill: Fill | None) -> Table | None:
        """Run the real conversions on an image of every byte, and on the padding's colour."""
        every_byte = np.arange(FILL, dtype=np.uint8)
        ramp = every_byte.reshape(_RAMP_SIDE, -1, 1).repeat(channels, 2)
        result = apply_each(self._conversions, Image.fromarray(ramp.squeeze()))
        shape = (channels, _RAMP_SIDE, _RAMP_SIDE)
        if not torchvision.is_image_tensor(result) or result.shape != shape or result.requires_grad:
            return None
        if fill is None:
            fill = Fill((0,) * channels, 0)
        filled = Image.fromarray(np.full_like(ramp, fill.colour).squeeze())
        if fill.after:  # The padding was added to a tensor, so only the later steps change it.
            filled = apply_each(self._conversions[: fill.after], filled).fill_(fill.colour[0])
        filled = apply_each(self._conversions[fill.after :], filled)
        values = torch.cat([result.flatten(1), filled[:, 0, :1]], 1).contiguous()
        bits = values.view(_AS_INTS[values.itemsize]).numpy()
        is_planar = result.stride() == (FILL, _RAMP_SIDE, 1)
        is_interleaved = result.stride() == (1, _RAMP_SIDE * channels, channels)
        return Table(bits, values.dtype, type(result), is_planar, is_interleaved)


def apply_each(transforms: Sequence[Callable[[Any], Any]], value: Any) -> Any:
    for transform in transforms:
        value = transform(value)
    return value


def _require_one_pass(steps: Sequence[Step], is_stacked: bool) -> None:
    """Raise if a step works on a tensor in a way that our single pass cannot repeat."""
    for step in itertools.dropwhile(lambda step: step.kind is not Kind.VALUES, steps):
        if step.kind is Kind.RESIZE:
            raise Unsupported(f"{step.name} is given a tensor, and not a Pillow image")
        # A crop of a tensor is a view, whose strides the collate_fn could see.
        if step.kind is Kind.PLACES and not is_stacked:
            raise Unsupported(f"{step.name} is given a tensor, and a collate_fn gets the result")
