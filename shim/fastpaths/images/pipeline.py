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
from shim.fastpaths.images.steps import Kind, Step, drawn_by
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
        makes_tensors = any(step.kind is Kind.VALUES for step in steps)
        if isinstance(open_image, Files) and cache is not None and makes_tensors:
            self._cached = CachedPictures(cache, open_image, open_image.mode, steps)
            context.uses_cache = True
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
            return self._one_by_one(self._transform_each(rows), len(rows), allocate)
        if self._cached is not None:
            return self._through_the_cache(self._cached, self._open, rows, allocate)
        with self._open.batch(rows):
            return self._one_by_one(self._transform_each(rows), len(rows), allocate)

    def _through_the_cache(
        self, cached: CachedPictures, files: Files, paths: list[Any], allocate: Allocate
    ) -> Any:
        store = cached.store
        generation = store.memory.generation
        keys = dict(zip(paths, files.each(cached.key_of, paths), strict=True))
        missing = (path for path, key in keys.items() if key is None or not store.has(key))
        with files.batch(missing):
            values: Iterable[Any] = self._transform_each(
                paths, lambda path: cached(path, keys[path])
            )
            if store.folder is None and all(key and store.has(key) for key in keys.values()):
                # Each write empties the CPU's caches, so all the other work is done first. That
                # takes little memory, since images from our cache hold no pixels of their own.
                values = list(values)
            batch = self._one_by_one(values, len(paths), allocate)
        if generation != store.memory.generation:
            raise Unsupported("the cache was emptied while it was being read")
        return batch

    def _one_by_one(self, values: Iterable[Any], count: int, allocate: Allocate) -> Any:
        """Make a batch of images that have each been through the steps on their own."""
        if self._gives_samples:
            return list(values)
        out: torch.Tensor | None = None
        others: dict[int, Any] = {}  # These images, by place, could not be written into `out`.
        for place, value in enumerate(values):
            if type(value) is not Pending:
                others[place] = value
                continue
            if out is None:
                out = empty(value.table.dtype, (count, *value.shape), allocate)
            if out.dtype == value.table.dtype and out.shape[1:] == value.shape:
                value.write(out[place : place + 1])
            else:
                others[place] = value.tensor()
        if not others:
            return out
        samples = {} if out is None else dict(enumerate(out))
        samples.update(others)
        return self._context.general.collate([samples[place] for place in range(count)])

    def _transform_each(
        self, rows: Any, open_cached: Callable[[Any], Any] | None = None
    ) -> Iterator[Any]:
        """Yield each row's image after the steps, and note for the fetcher which row it is."""
        phase = self._context.general.phase
        for place, row in enumerate(rows):
            phase[0] = place
            yield self._run(open_cached(row) if open_cached else self._open(row, True))


def _remarks() -> list[str]:
    """Return what the report should say about why images are slower in this installation."""
    if not native.IS_BUILT:
        return ["the C kernels were not built, so resizing and normalizing are slower"]
    if kernels.pass_order() is None:
        return ["this release of Pillow resizes in an unknown way, so it does that itself"]
    return []
