"""Making the traced samples themselves, for a collate_fn that runs as written.

That collate_fn may edit a sample in place. So each part of a sample must be immutable, or the very
object that the dataset holds, or else in memory that nothing else uses.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shim.fastpaths.base import Form, Indices, Kernel, NoGain
from shim.fastpaths.tracing.items import Objects
from shim.fastpaths.tracing.pictures import Picture, require_returned
from shim.fastpaths.tracing.rows import Array, Rows, for_each_index
from shim.fastpaths.tracing.trace import (
    INDICES,
    STRICT,
    Refusal,
    Symbol,
    Trace,
    constant,
    run_steps,
    unwrap,
)
from shim.memory.allocate import Allocate, no_memory
from shim.patches import pandas

# Such a function takes the steps' results and the images, and lists one part of every sample.
Part = Callable[[list[Any], list[Any]], Any]


def samples_kernel(trace: Trace, sample: Any) -> Kernel:
    """Return a kernel that lists the samples. It saves time only with images or pandas."""
    reads_pandas = any(pandas.is_a(each, "DataFrame", "Series") for each in trace.read.values())
    if trace.chain is None and not reads_pandas:
        raise NoGain
    layout = _Layout(trace)
    assemble = layout.part(sample)
    make_images = layout.make_images
    require_returned(trace, make_images is not None)
    steps = trace.steps

    def run(indices: Indices, allocate: Allocate) -> list[Any]:
        with np.errstate(**STRICT):
            values = run_steps(steps, indices)
        images = [] if make_images is None else make_images(values)
        return list(assemble(values, images))

    return Kernel(run, Form.SAMPLES)


class _Layout:
    """Works out how to make each part of a sample from the steps' results."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.make_images: Callable[[list[Any]], list[Any]] | None = None
        tensors = (each for each in trace.read.values() if isinstance(each, torch.Tensor))
        self._used_addresses = {tensor.untyped_storage().data_ptr() for tensor in tensors}

    def part(self, node: Any) -> Part:
        """Return the function that makes `node`, which is the traced sample or a part of it."""
        if type(node) in (dict, list, tuple):
            return self._container(node)
        symbol = unwrap(node)
        if isinstance(symbol, Picture):
            chain = symbol.take()
            pipeline = chain.pipeline()
            slot = chain.slot
            self.make_images = lambda values: pipeline(values[slot], no_memory)
            return lambda values, images: images
        if isinstance(symbol, Rows):
            # Numbers from a list stay the same objects, since code may ask if one `is np.nan`.
            objects = symbol.objects
            if objects is not None and objects.example is symbol.example:
                symbol = objects
        if isinstance(symbol, Rows | Objects):
            slot = symbol.slot if isinstance(symbol, Objects) else self._unstack(symbol)
            return lambda values, images: values[slot]
        if isinstance(symbol, Symbol):
            symbol.refuse("gives a collate_fn")
        value = constant(node)
        return lambda values, images: [value] * len(values[INDICES])

    def _container(self, node: Any) -> Part:
        kind = type(node)
        if kind is not tuple:
            self._require_unshared(id(node))
        keys = None
        children = node
        if kind is dict:
            keys = list(map(constant, node))
            children = node.values()
        parts = list(map(self.part, children))

        def assemble(values: list[Any], images: list[Any]) -> list[Any]:
            columns = [part(values, images) for part in parts]
            rows = zip(*columns, strict=True) if parts else [()] * len(values[INDICES])
            if keys is None:
                return list(map(kind, rows))
            return [dict(zip(keys, row, strict=True)) for row in rows]

        return assemble

    def _unstack(self, rows: Rows) -> int:
        """Return the slot that lists each row as a number or a tensor of its own."""
        example = rows.example
        kind = type(example)
        batch = self._trace.add(for_each_index, rows.batch(), INDICES)
        if kind in (bool, int, float):
            return self._trace.add(np.ndarray.tolist, batch)
        if isinstance(example, np.generic):
            return self._trace.add(lambda numbers: list(map(kind, numbers)), batch)
        owns_its_memory = kind is torch.Tensor and example.untyped_storage().resizable()
        if not owns_its_memory or example.stride() != torch.empty(example.shape).stride():
            rows.refuse("gives a collate_fn")
        self._require_unshared(example.untyped_storage().data_ptr())
        return self._trace.add(_separate_tensors, batch)

    def _require_unshared(self, address: int) -> None:
        """Raise if the dataset, or another part of the sample, already uses this memory."""
        if address in self._used_addresses:
            raise Refusal("gives a collate_fn a value whose memory is shared")
        self._used_addresses.add(address)


def _separate_tensors(batch: Array) -> Any:
    return torch.unbind_copy(torch.from_numpy(batch.copy()))
