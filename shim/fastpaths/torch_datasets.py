"""The rules for those of torch's datasets that are made of other datasets."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from shim.fastpaths.base import (
    Column,
    Context,
    Example,
    Form,
    Indices,
    Kernel,
    NoGain,
    Records,
    Unsupported,
    as_indices,
    dataset_rule,
    index_type_of,
    locate,
)
from shim.memory.allocate import Allocate, empty, no_memory

# Each part of a ConcatDataset that a batch touches costs about as much as this many rows.
_ROWS_FOR_A_PART = 8


def _compile_part(dataset: object, context: Context) -> Kernel:
    """Compile one of several datasets that each give one part of every sample."""
    if context.form is Form.SAMPLES:
        raise NoGain
    kernel = context.compile("dataset", dataset)
    if isinstance(kernel.schema, Records) or context.reads_images:
        raise Unsupported(f"{type(dataset).__name__} is one of several datasets side by side")
    return kernel


@dataset_rule("torch.utils.data.TensorDataset", "torch.utils.data.StackDataset")
def side_by_side(dataset: object, context: Context) -> Kernel:
    base: type
    if isinstance(dataset, data.StackDataset):
        base = data.StackDataset
        attribute = "datasets"
    else:
        base = data.TensorDataset
        attribute = "tensors"
    context.require_unmodified(dataset, base, attribute)
    parts = getattr(dataset, attribute)
    context.guard(parts)
    if isinstance(parts, dict):
        named = {key: _compile_part(part, context) for key, part in parts.items()}

        def run_named(indices: Indices, allocate: Allocate) -> dict[Any, Any]:
            return {key: kernel.run(indices, allocate) for key, kernel in named.items()}

        return Kernel(run_named, {key: kernel.schema for key, kernel in named.items()})

    kernels = [_compile_part(part, context) for part in parts]
    runs, schemas = zip(*kernels, strict=True)

    def run(indices: Indices, allocate: Allocate) -> list[Any]:
        return [run_part(indices, allocate) for run_part in runs]

    return Kernel(run, list(schemas))


@dataset_rule("torch.utils.data.Subset")
def subset(dataset: data.Subset[object], context: Context) -> Kernel:
    context.require_unmodified(dataset, data.Subset, "dataset", "indices")
    rows: Any = dataset.indices  # This is not copied, since the caller may shuffle it in place.
    if type(rows) not in (list, tuple, range, np.ndarray, torch.Tensor):
        raise Unsupported(f"a Subset's indices are a {type(rows).__name__}")
    # The inner dataset is given the Subset's indices, whose type may not be the sampler's.
    outer_type = context.index_type
    inner_type = index_type_of(rows[:1]) if len(rows) else int
    context.index_type = inner_type
    inner = context.compile("dataset", dataset.dataset)
    context.index_type = outer_type

    def run(indices: Indices, allocate: Allocate) -> Any:
        if isinstance(rows, torch.Tensor):
            selected = rows.index_select(0, torch.from_numpy(indices))
            return inner.run(selected.long().numpy(), allocate)
        if isinstance(rows, np.ndarray):
            return inner.run(rows[indices].astype(np.int64, copy=False), allocate)
        looked_up = list(map(rows.__getitem__, indices.tolist()))
        return inner.run(as_indices(looked_up, inner_type), allocate)

    return Kernel(run, inner.schema)


@dataset_rule("torch.utils.data.ConcatDataset")
def concat(dataset: data.ConcatDataset[object], context: Context) -> Kernel:
    context.require_unmodified(dataset, data.ConcatDataset, "datasets", "cumulative_sizes")
    if len(dataset.datasets) > max(_ROWS_FOR_A_PART, context.batch_size // _ROWS_FOR_A_PART):
        raise Unsupported(f"{len(dataset.datasets)} parts are too many for batches of this size")
    context.guard(dataset.datasets)
    context.guard(dataset.cumulative_sizes)
    parts = [context.compile("dataset", part) for part in dataset.datasets]
    if context.reads_images:  # Their draws would come part by part, and not in the batch's order.
        raise Unsupported("a ConcatDataset's parts read images")
    if len({repr(part.schema) for part in parts}) > 1:  # Unlike ==, this sees the order of keys.
        raise Unsupported("the parts of a ConcatDataset differ in type or shape")
    starts = np.array([0, *dataset.cumulative_sizes], np.int64)

    def run(indices: Indices, allocate: Allocate) -> Any:
        owners, local = locate(indices, starts)
        numbers = np.unique(owners).tolist()
        if len(numbers) == 1:
            return parts[numbers[0]].run(local, allocate)
        # Each part reads its own rows, and `order` then puts them back in the batch's order.
        places = {number: np.flatnonzero(owners == number) for number in numbers}
        pieces = [parts[number].run(local[place], no_memory) for number, place in places.items()]
        order = np.concatenate([*places.values()]).argsort()
        if parts[0].schema is Form.SAMPLES:
            return _joined(pieces, order)
        if isinstance(parts[0].schema, Records):
            return {name: _joined([piece[name] for piece in pieces], order) for name in pieces[0]}
        return _merged(parts[0].schema, pieces, order, allocate)

    return Kernel(run, parts[0].schema)


def _merged(schema: Any, pieces: list[Any], order: Indices, allocate: Allocate) -> Any:
    """Merge the collated `pieces` of several parts into one batch, with its rows in `order`."""
    if isinstance(schema, Column):
        out = empty(schema.dtype, (len(order), *schema.shape), allocate)
        return torch.index_select(torch.cat(pieces), 0, torch.from_numpy(order), out=out)
    if isinstance(schema, type):  # The column is a list or a tuple of strings.
        return schema(_joined(pieces, order))
    keys = schema if isinstance(schema, dict) else range(len(schema))
    merged = {}
    for key in keys:
        columns = [piece[key] for piece in pieces]
        merged[key] = _merged(schema[key], columns, order, allocate)
    return merged if isinstance(schema, dict) else list(merged.values())


def _joined(pieces: list[Any], order: Indices) -> Any:
    """Join the uncollated rows of several parts, and put them in `order`."""
    if all(isinstance(piece, np.ndarray) for piece in pieces) and pieces[0].ndim != 2:
        return np.concatenate(pieces)[order]
    rows = [row for piece in pieces for row in piece]
    return [rows[place] for place in order.tolist()]


def examples() -> Iterator[Example]:
    table = data.TensorDataset(torch.arange(30.0).view(10, 3), torch.arange(10))
    yield data.ConcatDataset([table, data.Subset(table, [7, 0, 7])]), None
    yield data.StackDataset(left=table, right=table), None
