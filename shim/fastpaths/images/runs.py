"""Known steps that follow each other, done in one pass over the pixels."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from PIL import Image

from shim import interrupts
from shim.fastpaths.base import Unsupported
from shim.fastpaths.images import sources
from shim.fastpaths.images.draws import BulkDraws, CountedDraws, Draws
from shim.fastpaths.images.kernels import FILL, Array
from shim.fastpaths.images.sources import Declined
from shim.fastpaths.images.steps import Kind, Step, drawn_by
from shim.fastpaths.images.views import Fill, View
from shim.patches import torchvision
from shim.sampling import generators

_AS_INTS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # NumPy lacks bfloat16.
_RAMP_SIDE = 16


class Table(NamedTuple):
    bits: Array  # By channel and byte.
    dtype: torch.dtype
    is_plain: bool  # The real steps give a contiguous tensor of no subclass, as we do.


class Pending(NamedTuple):
    """A tensor, or a batch of them, that is yet to be written."""

    view: View
    table: Table

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.source.channels, *self.view.size

    def write(self, out: torch.Tensor) -> None:
        self.view.write(self.table.bits, out.view(_AS_INTS[out.itemsize]).numpy())

    def tensor(self) -> torch.Tensor:
        self.write((out := torch.empty(self.shape, dtype=self.table.dtype))[None])
        return out


class Run:
    """If the result `is_stacked`, only its values matter, and it comes as a `Pending`.

    Otherwise a collate_fn gets it, and it is just what the real steps would have given.
    """

    def __init__(self, steps: Sequence[Step], is_stacked: bool) -> None:
        _require_one_pass(steps, is_stacked)
        self._steps = steps
        self._is_stacked = is_stacked
        self._conversions = [step.real for step in steps if step.kind is Kind.VALUES]
        self._draws = Draws()
        self._tables: dict[object, Table | None] = {}
        self._words: dict[tuple[int, ...], int | None] = {}
        self._patterns: dict[tuple[int, ...], torch.Tensor] = {}
        self._has_resize = any(step.kind is Kind.RESIZE for step in steps)
        self._generators = [generators.GLOBALS[name] for name in drawn_by(steps)]

    def real(self, value: Any) -> Any:
        return apply_each([step.real for step in self._steps], sources.real(value))

    def __call__(self, value: Any) -> Any:
        source = sources.source_of(value)
        if source is None:
            return self.real(value)
        undo = list(map(generators.snapshot, self._generators))
        try:
            view = self._view(start := View.of(source), self._draws)
            if self._is_stacked:
                return self._pending(view)
            if self._conversions and (table := self._table(view)) and table.is_plain:
                return self._pending(view).tensor()
            if view is start:  # The real steps hand on the very object that they got.
                raise Declined
            return apply_each(self._conversions, view.image())
        except Declined:
            for put_back in undo:
                put_back()
        return self.real(value)

    def batch(self, arrays: Array, indices: Array) -> Pending | None:
        """For images of one size. See Note [Drawing in bulk]. None if they must go one by one."""
        if self._has_resize or len(arrays) >> 31:
            return None
        start = View.of(sources.of_arrays(arrays, indices))
        if arrays.shape[1:] not in self._words:
            try:
                self._pending(self._view(start, counted := CountedDraws()))
                self._words[arrays.shape[1:]] = counted.count
            except Declined:
                self._words[arrays.shape[1:]] = None
        if (words := self._words[arrays.shape[1:]]) is None:
            return None
        draws = BulkDraws(len(indices), words) if words else self._draws
        return self._pending(self._view(start, draws))

    def samples(self, batch: Pending, count: int) -> list[torch.Tensor]:
        """Each in memory of its own, with the type and strides that the real steps give it."""
        channels, height, width = batch.shape
        if batch.shape not in self._patterns:
            blank = Image.new("L" if channels == 1 else "RGB", (width, height))
            self._patterns[batch.shape] = apply_each(self._conversions, blank)
        kind, strides = type(pattern := self._patterns[batch.shape]), pattern.stride()
        batch.write(whole := torch.empty((count, *batch.shape), dtype=batch.table.dtype))
        if strides == whole.stride()[1:]:
            rows = list(cast(Any, torch).unbind_copy(whole))  # Its stub returns None.
        else:
            rows = [row.new_empty_strided(batch.shape, strides).copy_(row) for row in whole]
        return rows if kind is torch.Tensor else [row.as_subclass(kind) for row in rows]

    def _view(self, view: View, draws: Draws) -> View:
        for step in self._steps:
            view = step.apply(view, draws)
        return view

    def _pending(self, view: View) -> Pending:
        # With a single pixel, the strides of the real tensor would decide those of the batch.
        if (table := self._table(view)) is None or view.size == (1, 1):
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

    def _make_table(self, channels: int, fill: Fill | None) -> Table | None:
        ramp = np.arange(FILL, dtype=np.uint8).reshape(_RAMP_SIDE, -1, 1).repeat(channels, 2)
        result = apply_each(self._conversions, Image.fromarray(ramp.squeeze()))
        shape = channels, _RAMP_SIDE, _RAMP_SIDE
        if not torchvision.is_image_tensor(result) or result.shape != shape or result.requires_grad:
            return None
        colour, after = fill or Fill((0,) * channels, 0)
        filled = Image.fromarray(np.full_like(ramp, colour).squeeze())
        if after:
            filled = apply_each(self._conversions[:after], filled).fill_(colour[0])
        filled = apply_each(self._conversions[after:], filled)
        values = torch.cat([result.flatten(1), filled[:, 0, :1]], 1).contiguous()
        is_plain = type(result) is torch.Tensor and result.stride() == (FILL, _RAMP_SIDE, 1)
        return Table(values.view(_AS_INTS[values.itemsize]).numpy(), values.dtype, is_plain)


def apply_each(transforms: Sequence[Any], value: Any) -> Any:
    return functools.reduce(lambda value, transform: transform(value), transforms, value)


def _require_one_pass(steps: Sequence[Step], is_stacked: bool) -> None:
    """Raise if a step works on a tensor in a way that our single pass cannot repeat."""
    for step in itertools.dropwhile(lambda step: step.kind is not Kind.VALUES, steps):
        if step.kind is Kind.RESIZE:
            raise Unsupported(f"{step.name} is given a tensor, and not a Pillow image")
        # A crop of a tensor is a view, whose strides the collate_fn could see.
        if step.kind is Kind.PLACES and not is_stacked:
            raise Unsupported(f"{step.name} is given a tensor, and a collate_fn gets the result")
