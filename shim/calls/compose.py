"""torchvision's `Compose`, with each run of known steps done in one pass over the pixels.

The steps that we do not know run as written between those runs, once and in order. A run is checked
just before each use, so such a step may change a later one.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torchvision.transforms

from shim import interrupts
from shim.calls.base import size_class
from shim.calls.trials import Tally
from shim.fastpaths.images import sources
from shim.fastpaths.images.kernels import Array
from shim.fastpaths.images.runs import Run, apply_each
from shim.fastpaths.images.steps import Kind, Step, steps_of
from shim.fastpaths.watchlist import Watchlist
from shim.patches import torchvision as torchvision_patches
from shim.patches.torch_modes import is_eager

# Fusing takes about a millisecond. It is not worth that for a `Compose` that is built for each
# sample, or for a run that changes as often. Either must last for this many uses.
_WORTH_FUSING_USES = 8


def is_rgb_array(value: Array) -> bool:
    """Whether `ToTensor` takes this array for an RGB image of bytes."""
    is_rgb = value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] == 3
    return bool(is_rgb and min(value.strides) > 0 and min(value.shape) > 1)


def kind_of_array(value: Array) -> tuple[str, int]:
    """torch warns once of a read-only array, which it can do in that kind's first comparison."""
    return f"array, writeable={value.flags.writeable}", size_class(value.size)


class _Fused:
    """The longest run of known transforms from one place in a `Compose`. It may be empty."""

    def __init__(self, transforms: Sequence[Any], start: int) -> None:
        self.transforms = transforms
        self.reals: list[Any] = []
        self.uses = 0
        self.watchlist = Watchlist()
        self.watchlist.guard(transforms)
        self.watchlist.watch(torch.get_default_dtype, by_value=False)
        steps: list[Step] = []
        if not self.watchlist.watch(torchvision_patches.keeps_tensor_types, by_value=False):
            steps = self._take_known_steps(transforms[start:])
        self.run = Run(steps, is_stacked=False)
        # A setting may be new for each sample, so only the classes make the kind.
        self.kind = tuple(type(step.real) for step in steps)
        # A crop or a flip alone is one pass already.
        self.is_worth_having = len(steps) > 1 or any(step.kind is not Kind.PLACES for step in steps)

    def _take_known_steps(self, transforms: Sequence[Any]) -> list[Step]:
        steps: list[Step] = []
        for transform in transforms:
            try:
                longer = [*steps, *steps_of(transform, self.watchlist)]
            except Exception:  # The step is unknown, or has settings that we cannot read.
                interrupts.pass_on()
                break
            changes_values = [step.kind is Kind.VALUES for step in longer]
            if changes_values != sorted(changes_values):  # A run moves pixels only as an image.
                break
            steps = longer
            self.reals.append(transform)
        return steps

    def is_stale(self, transforms: Sequence[Any]) -> bool:
        return transforms is not self.transforms or self.watchlist.is_stale()


class _Runs:
    """The runs of one `Compose`."""

    def __init__(self) -> None:
        self.calls = 0
        # This has the run from each place, or None where there is none that is worth having.
        self._by_start: dict[int, _Fused | None] = {}

    def starting_at(self, place: int, transforms: Sequence[Any]) -> _Fused | None:
        """Return the run that starts at `place`, as the transforms are now, if there is one."""
        fused = self._by_start.get(place)
        is_stale = fused is not None and fused.is_stale(transforms)
        if fused is not None and is_stale and fused.uses < _WORTH_FUSING_USES:
            self._by_start[place] = None
            return None
        if is_stale or place not in self._by_start:
            fused = _Fused(transforms, place)
            if not fused.is_worth_having:
                fused = None
            self._by_start[place] = fused
        if fused is not None:
            fused.uses += 1
        return fused


class ComposeHandler:
    """Handles the calls of one `Compose` class, for one loader."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._runs: weakref.WeakKeyDictionary[Any, _Runs] = weakref.WeakKeyDictionary()

    def __call__(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._tally.calls += 1
        if kwargs or len(args) != 2 or not _is_plain(args[0]):
            return original(*args, **kwargs)
        compose, value = args
        runs = self._runs.get(compose) or self._runs.setdefault(compose, _Runs())
        runs.calls += 1
        if runs.calls < _WORTH_FUSING_USES:
            return original(compose, value)
        transforms = compose.transforms
        place = 0
        while place < len(transforms):
            kind = _kind_of(value, transforms[place])
            fused = runs.starting_at(place, transforms) if kind else None
            if fused is None or not is_eager():
                value = transforms[place](value)
                place += 1
                continue
            ours = functools.partial(fused.run, value)
            theirs = functools.partial(apply_each, fused.reals, value)
            run_kind: Any = fused.kind, kind
            value = self._tally.run(run_kind, ours, theirs, fused.run.generators)
            place += len(fused.reals)
        return value


def _is_plain(compose: Any) -> bool:
    """Whether its steps are a plain sequence, and it can be told from any other `Compose`."""
    transforms = vars(compose).get("transforms")
    cls: Any = type(compose)
    has_identity = cls.__eq__ is object.__eq__ and cls.__hash__ is object.__hash__
    return type(transforms) in (list, tuple) and bool(transforms) and has_identity


def _kind_of(value: Any, transform: object) -> tuple[str, int] | None:
    """Return the kind of a value that goes to `transform`, or None if no run can start with it."""
    if type(value) is np.ndarray:
        is_known = type(transform) is torchvision.transforms.ToTensor and is_rgb_array(value)
        return kind_of_array(value) if is_known else None
    # An error in loading must come after the first step's draws, so that step is left to do it.
    if sources.is_pillows(value) and value.mode in sources.CHANNELS and sources.is_loaded(value):
        return value.mode, size_class(value.width * value.height)
    return None
