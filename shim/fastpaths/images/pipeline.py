"""Making a batch of images from paths or arrays, through transforms that are all known."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from shim import native
from shim.fastpaths.base import Context, Form, Unsupported
from shim.fastpaths.images import kernels
from shim.fastpaths.images.cached import CachedPictures
from shim.fastpaths.images.files import Files
from shim.fastpaths.images.runs import Pending, Run
from shim.fastpaths.images.steps import Step, drawn_by
from shim.memory.allocate import Allocate, empty
from shim.patches import torchvision

# Such a function makes an image from a path or an array. Its second argument says whether it may
# put off decoding until the steps show which pixels are needed.
Open = Callable[[Any, bool], Any]


class Pipeline:
    """Makes the images of one batch: stacked, or as a list if the context asks for samples.

    It is called with a list of paths, or else with an array of images and the indices to take
    from it. `takes_arrays` says that such an array has the images' pixels, with no conversion.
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
        cache = context.storage.cache
        if isinstance(open_image, Files) and cache is not None:
            self._cached = CachedPictures(cache, open_image, open_image.mode, steps)
            context.claim = self._cached.claim
            steps = steps[len(self._cached.steps) :]
        self._run = Run(steps, is_stacked=not self._gives_samples)

    def __call__(self, rows: Any, allocate: Allocate) -> Any:
        if self._takes_arrays:
            arrays, indices = rows
            batch = self._run.batch(arrays, indices)
            if batch is not None:
                if self._gives_samples:
                    return self._run.samples(batch, len(indices))
                out = empty(batch.table.dtype, (len(indices), *batch.shape), allocate)
                batch.write(out)
                return out
        if type(rows) is not list:
            arrays, indices = rows
            rows = arrays[indices]
        if not isinstance(self._open, Files):
            return self._one_by_one(rows, allocate)
        cached = self._cached
        was_current = cached is not None and cached.claim.is_current
        to_open = (row for row in rows if cached is None or not cached.has(row))
        with self._open.batch(to_open):
            try:
                return self._one_by_one(rows, allocate)
            finally:
                if cached is not None and was_current and not cached.claim.is_current:
                    raise Unsupported("the cache was emptied while it was being read")

    def _one_by_one(self, rows: Any, allocate: Allocate) -> Any:
        """Make a batch by putting each image through the steps on its own."""
        values: Iterable[Any] = self._transform_each(rows)
        if self._gives_samples:
            return list(values)
        if self._cached is not None and all(map(self._cached.has, rows)):
            # Each write empties the CPU's caches, so all the other work is done first. That takes
            # little memory, since images from our cache hold no pixels of their own.
            values = list(values)
        out: torch.Tensor | None = None
        others: dict[int, Any] = {}  # These images, by place, could not be written into `out`.
        for place, value in enumerate(values):
            if type(value) is not Pending:
                others[place] = value
                continue
            if out is None:
                out = empty(value.table.dtype, (len(rows), *value.shape), allocate)
            if out.dtype == value.table.dtype and out.shape[1:] == value.shape:
                value.write(out[place : place + 1])
            else:
                others[place] = value.tensor()
        if not others:
            return out
        samples = {} if out is None else dict(enumerate(out))
        samples.update(others)
        return self._context.general.collate([samples[place] for place in range(len(rows))])

    def _transform_each(self, rows: Any) -> Iterator[Any]:
        """Yield each row's image after the steps, and note for the fetcher which row it is."""
        phase = self._context.general.phase
        for place, row in enumerate(rows):
            phase[0] = place
            yield self._transform(row)

    def _transform(self, row: Any) -> Any:
        image = self._open(row, True) if self._cached is None else self._cached(row)
        return self._run(image)


def _remarks() -> list[str]:
    """Return what the report should say about why images are slower in this installation."""
    if not native.IS_BUILT:
        return ["the C kernels were not built, so resizing and normalizing are slower"]
    if kernels.pass_order() is None:
        return ["this release of Pillow resizes in an unknown way, so it does that itself"]
    return []
