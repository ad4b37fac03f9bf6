"""torch's datasets that are made of others."""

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


def _part(dataset: object, context: Context) -> Kernel:
    if context.form is Form.SAMPLES:
        raise NoGain
    kernel = context.compile("dataset", dataset)
    if isinstance(kernel.schema, Records) or context.reads_images:
        raise Unsupported(f"{type(dataset).__name__} is one of several datasets side by side")
    return kernel


@dataset_rule("torch.utils.data.TensorDataset", "torch.utils.data.StackDataset")
def side_by_side(dataset: object, context: Context) -> Kernel:
    is_stack = isinstance(dataset, data.StackDataset)
    base, name = (data.StackDataset, "datasets") if is_stack else (data.TensorDataset, "tensors")
    context.require_unmodified(dataset, base, name)
    context.guard(parts := getattr(dataset, name))
    if isinstance(parts, dict):
        named = {key: _part(part, context) for key, part in parts.items()}
        schema = {key: kernel.schema for key, kernel in named.items()}
        return Kernel(lambda *args: {key: each.run(*args) for key, each in named.items()}, schema)
    runs, schemas = zip(*(_part(part, context) for part in parts), strict=True)
    return Kernel(lambda *args: [run(*args) for run in runs], list(schemas))


@dataset_rule("torch.utils.data.Subset")
def subset(dataset: data.Subset[object], context: Context) -> Kernel:
    context.require_unmodified(dataset, data.Subset, "dataset", "indices")
    rows: Any = dataset.indices  # Not a copy, since the caller may shuffle it in place.
    if type(rows) not in (list, tuple, range, np.ndarray, torch.Tensor):
        raise Unsupported(f"a Subset's indices are a {type(rows).__name__}")
    outer, kind = context.index_type, index_type_of(rows[:1]) if len(rows) else int
    context.index_type = kind
    inner, context.index_type = context.compile("dataset", dataset.dataset), outer

    def run(indices: Indices, allocate: Allocate) -> Any:
        if isinstance(rows, torch.Tensor):
            return inner.run(
                rows.index_select(0, torch.from_numpy(indices)).long().numpy(), allocate
            )
        if isinstance(rows, np.ndarray):
            return inner.run(rows[indices].astype(np.int64, copy=False), allocate)
        return inner.run(as_indices(list(map(rows.__getitem__, indices.tolist())), kind), allocate)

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
    if isinstance(schema, Column):
        out = empty(schema.dtype, (len(order), *schema.shape), allocate)
        return torch.index_select(torch.cat(pieces), 0, torch.from_numpy(order), out=out)
    if isinstance(schema, type):  # A list or tuple of strings.
        return schema(_joined(pieces, order))
    keys = schema if isinstance(schema, dict) else range(len(schema))
    merged = {
        key: _merged(schema[key], [each[key] for each in pieces], order, allocate) for key in keys
    }
    return merged if isinstance(schema, dict) else list(merged.values())


def _joined(pieces: list[Any], order: Indices) -> Any:
    if all(isinstance(piece, np.ndarray) for piece in pieces) and pieces[0].ndim != 2:
        return np.concatenate(pieces)[order]
    rows = [row for piece in pieces for row in piece]
    return [rows[place] for place in order.tolist()]


def examples() -> Iterator[Example]:
    table = data.TensorDataset(torch.arange(30.0).view(10, 3), torch.arange(10))
    yield data.ConcatDataset([table, data.Subset(table, [7, 0, 7])]), None
    yield data.StackDataset(left=table, right=table), None
