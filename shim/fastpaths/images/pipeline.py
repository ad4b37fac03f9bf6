"""From paths or arrays, through transforms that are all known, to a batch of images."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from shim.fastpaths.base import Context, Form, Unsupported
from shim.fastpaths.images import kernels
from shim.fastpaths.images.cached import CachedPictures
from shim.fastpaths.images.files import Files
from shim.fastpaths.images.runs import Pending, Run
from shim.fastpaths.images.steps import Step, drawn_by
from shim.memory.allocate import Allocate, empty
from shim.patches import torchvision

# From a path or an array to an image. It is told whether the decoding may wait for the steps.
Open = Callable[[Any, bool], Any]


class Pipeline:
    """A batch's rows are a list of paths, or else an array and the indices that it takes there.

    With `takes_arrays`, those are the images' very pixels. The result is the images stacked, or
    a list of them if the context asks for samples.
    """

    def __init__(
        self, open_image: Open, takes_arrays: bool, steps: Sequence[Step], context: Context
    ) -> None:
        if not steps:
            raise Unsupported("its images go through no transform")
        if context.watch(torchvision.keeps_tensor_types):
            raise Unsupported("torchvision's return type is TVTensor")
        if torch.get_default_dtype() is not torch.float32:
            raise Unsupported("torch's default dtype is not float32")
        self._open = open_image
        self._takes_arrays = takes_arrays
        self._context = context
        self._gives_samples = context.form is Form.SAMPLES
        context.reads_images = True
        context.draws_from = drawn_by(steps)
        context.uses_rng = bool(context.draws_from)
        context.signature.details.append([step.description for step in steps])
        context.summary.name = "images"
        context.summary.remarks += _remarks()
        self._cached: CachedPictures | None = None
        if isinstance(open_image, Files) and (cache := context.storage.cache) is not None:
            self._cached = CachedPictures(cache, open_image, open_image.mode, steps)
            context.claim = self._cached.claim
            steps = steps[len(self._cached.steps) :]
        self._run = Run(steps, is_stacked=not self._gives_samples)

    def __call__(self, rows: Any, allocate: Allocate) -> Any:
        if self._takes_arrays and (batch := self._run.batch(*rows)):
            if self._gives_samples:
                return self._run.samples(batch, len(rows[1]))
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
        phase = self._context.general.phase
        values: Iterable[Any] = (self._sample(row) for phase[0], row in enumerate(rows))
        if self._gives_samples:
            return list(values)
        if self._cached and all(map(self._cached.has, rows)):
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
        return self._context.general.collate([samples[place] for place in range(len(rows))])

    def _sample(self, row: Any) -> Any:
        image = self._open(row, True) if self._cached is None else self._cached(row)
        return self._run(image)


def _remarks() -> list[str]:
    if not kernels.IS_BUILT:
        return ["the C kernels were not built, so resizing and normalizing are slower"]
    if kernels.pass_order() is None:
        return ["this release of Pillow resizes in an unknown way, so it does that itself"]
    return []
