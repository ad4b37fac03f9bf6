"""From paths or arrays, through the user's transforms, to a batch of images.

Note [Steps that run as written]
A step that is not known may count its calls or keep a state. So it is called once for each sample,
in order, as under torch. Such a batch cannot be made twice to be compared. Each run of known steps
is compared with the real ones instead, and an error is raised as it is, with no second attempt.
A dataset that might catch that error, or test the result for None, must get a second attempt. So
it takes this path only if its steps are all known to keep no state.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from PIL import Image

from shim.fastpaths.base import Context, Form, Unsupported
from shim.fastpaths.images import kernels, sources
from shim.fastpaths.images.cached import CachedPictures
from shim.fastpaths.images.files import Files
from shim.fastpaths.images.runs import Pending, Run, in_runs
from shim.fastpaths.images.steps import Step, drawn_by
from shim.memory.allocate import Allocate, empty
from shim.memory.serialization import dumps
from shim.patches import torchvision
from shim.sampling import generators

# From a path or an array to an image. It is told whether known steps come first.
Open = Callable[[Any, bool], Any]


class Pipeline:
    """A batch's rows are a list of paths, or else an array and the indices that it takes there.

    With `takes_arrays`, those are the images' very pixels. The result is the images stacked, or
    a list of them if the context asks for samples.
    """

    def __init__(
        self,
        open_image: Open,
        takes_arrays: bool,
        steps: Sequence[Step],
        context: Context,
        may_repeat: bool,
    ) -> None:
        self._open, self._context, self._may_repeat = open_image, context, may_repeat
        self._gives_samples = context.form is Form.SAMPLES
        self._stages = in_runs(steps, self._gives_samples)
        self.as_written = [stage for stage in self._stages if isinstance(stage, Step)]
        self._starts_with_run = bool(steps) and isinstance(self._stages[0], Run)
        self._whole = self._stages[0] if takes_arrays and len(self._stages) == 1 else None
        if len(self.as_written) == len(self._stages):
            raise Unsupported("no step of its image transform is a known one")
        if context.watch(torchvision.keeps_tensor_types):
            raise Unsupported("torchvision's return type is TVTensor")
        if torch.get_default_dtype() is not torch.float32:
            raise Unsupported("torch's default dtype is not float32")
        context.reads_images, context.has_effects = True, bool(self.as_written)
        context.draws_from = None if self.as_written else drawn_by(steps)
        context.uses_rng = context.draws_from != set()
        context.signature.append(
            [s.description if s not in self.as_written else s.name for s in steps]
        )
        context.name = "images"
        context.as_written += [step.name for step in self.as_written]
        context.remarks += _remarks()
        self._cached: CachedPictures | None = None
        if isinstance(open_image, Files) and (cache := context.storage.cache) is not None:
            self._cached = CachedPictures(cache, open_image, open_image.mode, steps)
            self._after_cache = in_runs(steps[len(self._cached.steps) :], self._gives_samples)
            context.claim = self._cached.claim

    def __call__(self, rows: Any, allocate: Allocate) -> Any:
        if isinstance(self._whole, Run) and (batch := self._whole.batch(*rows)):
            if self._gives_samples:
                return self._whole.samples(batch, len(rows[1]))
            batch.write(whole := empty(batch.table.dtype, (len(rows[1]), *batch.shape), allocate))
            return whole
        rows = rows if type(rows) is list else rows[0][rows[1]]
        if not isinstance(self._open, Files):
            return self._batch(rows, allocate)
        cached = self._cached
        was_current = cached is not None and cached.claim.is_current
        with self._open.batch(row for row in rows if not (cached and cached.has(row))):
            try:
                return self._batch(rows, allocate)
            finally:
                if cached and was_current and not cached.claim.is_current:
                    raise Unsupported("the cache was emptied while it was being read")

    def _batch(self, rows: Any, allocate: Allocate) -> Any:
        out: torch.Tensor | None = None
        others: dict[int, Any] = {}
        phase = self._context.phase
        values: Iterable[Any] = (self._sample(row) for phase[0], row in enumerate(rows))
        if self._gives_samples:
            return list(values)
        if self._cached and not self.as_written and all(map(self._cached.has, rows)):
            values = list(values)  # Each write empties the CPU's caches. These hold no pixels.
        for place, value in enumerate(values):
            if type(value) is not Pending:
                others[place] = value
                continue
            if out is None:
                out = empty(value.table.dtype, (len(rows), *value.shape), allocate)
            if (out.dtype, out.shape[1:]) == (value.table.dtype, value.shape):
                value.write(out[place : place + 1])
            else:
                others[place] = value.tensor()
        if not others:
            return out
        samples = dict(enumerate(() if out is None else out)) | others
        return self._context.collate([samples[place] for place in range(len(rows))])

    def _sample(self, row: Any) -> Any:
        context, stages = self._context, self._stages
        if self._cached is not None and not context.is_checking:
            value, stages = self._cached(row), self._after_cache
        else:
            value = self._open(row, self._starts_with_run)
        for stage in stages:
            if isinstance(stage, Run):
                value = self._compared(stage, value) if context.is_checking else stage(value)
                continue
            context.is_committed = not self._may_repeat
            value = stage.real(sources.real(value))
            if value is None and self._may_repeat:  # The trace took it for an image.
                raise Unsupported(f"{stage.name} has returned None")
        return sources.real(value)

    def _compared(self, run: Run, value: Any) -> Any:
        with generators.preserved(_DRAWN):
            ours, states = run(value.clone() if torch.is_tensor(value) else value), _states()
        theirs = run.real(value)
        if states != _states() or not _is_same(ours, theirs):
            self._context.has_differed = True
        return theirs


def _remarks() -> list[str]:
    if not kernels.IS_BUILT:
        return ["the C kernels were not built, so resizing and normalizing are slower"]
    if kernels.pass_order() is None:
        return ["this release of Pillow resizes in an unknown way, so it does that itself"]
    return []


_DRAWN = {name: generators.GLOBALS[name] for name in ("random", "torch")}


def _states() -> object:
    return generators.states(_DRAWN)


def _is_same(ours: Any, theirs: Any) -> bool:
    if type(ours) is Pending:
        ours, theirs = ours.tensor()[None], torch.stack([theirs])
    return type(ours) is type(theirs) and _contents(ours) == _contents(theirs)


def _contents(value: Any) -> object:
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.info, value.tobytes()
    if type(value) is torch.Tensor:
        return value.shape, dumps(value.flatten().clone())
    return None  # It has come from the real steps both times.
