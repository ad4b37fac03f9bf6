"""The traced samples themselves, for a collate_fn that runs as written.

That code may edit a sample in place. So each part must be immutable, or the dataset's very object,
or else in memory that nothing else uses.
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

# From the steps' results and the images, to one part of every sample.
Part = Callable[[list[Any], list[Any]], Any]


def samples_kernel(trace: Trace, sample: Any) -> Kernel:
    if not (trace.chain or any(pandas.is_a(x, "DataFrame", "Series") for x in trace.read.values())):
        raise NoGain
    layout = _Layout(trace)
    assemble, images = layout.part(sample), layout.images
    require_returned(trace, images is not None)
    steps = trace.steps

    def run(indices: Indices, allocate: Allocate) -> list[Any]:
        with np.errstate(**STRICT):
            values = run_steps(steps, indices)
        return list(assemble(values, images(values) if images else []))

    return Kernel(run, Form.SAMPLES)


class _Layout:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.images: Callable[[list[Any]], list[Any]] | None = None
        held = (each for each in trace.read.values() if isinstance(each, torch.Tensor))
        self._used = {each.untyped_storage().data_ptr() for each in held}

    def part(self, node: Any) -> Part:
        if type(node) in (dict, list, tuple):
            return self._container(node)
        if isinstance(symbol := unwrap(node), Picture):
            chain = symbol.take()
            pipeline, slot = chain.pipeline(), chain.slot
            self.images = lambda values: pipeline(values[slot], no_memory)
            return lambda values, images: images
        if isinstance(symbol, Rows) and symbol.objects and symbol.objects.example is symbol.example:
            symbol = symbol.objects  # Code may ask whether a number `is np.nan`.
        if isinstance(symbol, Rows | Objects):
            slot = symbol.slot if isinstance(symbol, Objects) else self._numbers(symbol)
            return lambda values, images: values[slot]
        if isinstance(symbol, Symbol):
            symbol.refuse("gives a collate_fn")
        value = constant(node)
        return lambda values, images: [value] * len(values[INDICES])

    def _container(self, node: Any) -> Part:
        if (kind := type(node)) is not tuple:
            self._claim(id(node))
        keys = list(map(constant, node)) if kind is dict else None
        parts = list(map(self.part, node.values() if kind is dict else node))

        def assemble(values: list[Any], images: list[Any]) -> list[Any]:
            columns = [part(values, images) for part in parts]
            rows = zip(*columns, strict=True) if parts else [()] * len(values[INDICES])
            if keys is None:
                return list(map(kind, rows))
            return [dict(zip(keys, row, strict=True)) for row in rows]

        return assemble

    def _numbers(self, rows: Rows) -> int:
        example, kind = rows.example, type(rows.example)
        batch = self._trace.add(for_each_index, rows.batch(), INDICES)
        if kind in (bool, int, float):
            return self._trace.add(np.ndarray.tolist, batch)
        if isinstance(example, np.generic):
            return self._trace.add(lambda numbers: list(map(kind, numbers)), batch)
        is_own = kind is torch.Tensor and example.untyped_storage().resizable()
        if not is_own or example.stride() != torch.empty(example.shape).stride():
            rows.refuse("gives a collate_fn")
        self._claim(example.untyped_storage().data_ptr())
        return self._trace.add(_tensors, batch)

    def _claim(self, address: int) -> None:
        if address in self._used:
            raise Refusal("gives a collate_fn a value whose memory is shared")
        self._used.add(address)


def _tensors(batch: Array) -> Any:
    return torch.unbind_copy(torch.from_numpy(batch.copy()))
