"""The rule for a Hugging Face dataset. Its numbers and text are read from Arrow's own memory."""

import functools
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from shim.fastpaths.base import (
    Context,
    Example,
    Form,
    Indices,
    Kernel,
    Records,
    Unsupported,
    dataset_rule,
    locate,
)
from shim.memory.allocate import Allocate
from shim.patches import hf_datasets


@dataset_rule("datasets.arrow_dataset.Dataset")
def arrow(dataset: Any, context: Context) -> Kernel:
    context.require_unmodified(dataset, hf_datasets.dataset_class())
    if not hf_datasets.reads_as_released(dataset):
        raise Unsupported(f"{type(dataset).__name__} has its own way to read rows")
    form = dataset.format
    if form["type"] not in (None, "torch", "numpy") or form["format_kwargs"]:
        what = "a transform" if form["type"] == "custom" else "its own format"
        raise Unsupported(f"the dataset has {what}")
    names = dataset.column_names if form["output_all_columns"] else form["columns"]
    contents = {name: hf_datasets.content_of(dataset, name) for name in names}
    batches, starts = hf_datasets.record_batches(dataset.data)
    columns = [
        _numeric_column(batches, name, content)
        for name, content in contents.items()
        if content in ("number", "numbers", "matrix")
    ]
    for column in columns:
        if dataset.data.column(column.name).null_count:
            raise Unsupported(f"the column {column.name!r} has nulls")
    mapping = hf_datasets.row_mapping(dataset)
    if mapping is not None:
        mapping_batches, mapping_starts = hf_datasets.record_batches(mapping)
        row_numbers = _NumericColumn(mapping_batches, mapping.column_names[0], is_list=False)

    def locate_rows(indices: Indices) -> tuple[Indices, Indices]:
        """Return the record batch that holds each row, and the row's index within it."""
        if mapping is not None:
            owners, rows = locate(indices, mapping_starts)
            indices = row_numbers.read(owners, rows).astype(np.int64)
        return locate(indices, starts)

    def read_records(indices: Indices, allocate: Allocate) -> dict[str, Any]:
        owners, rows = locate_rows(indices)
        return {column.name: column.read(owners, rows) for column in columns}

    features = [dataset.features[name] for name in names]
    records = Records(contents, repr((form["type"], features)), has_arrays=bool(form["type"]))
    if context.form is not Form.SAMPLES:
        return Kernel(read_records, records)

    context.signature.details.append(records)
    keys = _keys_of_a_sample(dataset, contents)
    numeric = {column.name: column for column in columns}
    in_order = [numeric[key] if key in numeric else _TextColumn(batches, key) for key in keys]
    convert = _as_tensors if form["type"] == "torch" else _as_python

    def read_samples(indices: Indices, allocate: Allocate) -> list[dict[str, Any]]:
        owners, rows = locate_rows(indices)
        values = [convert(column.read(owners, rows)) for column in in_order]
        return [dict(zip(keys, row, strict=True)) for row in zip(*values, strict=True)]

    return Kernel(read_samples, Form.SAMPLES)


def _keys_of_a_sample(dataset: Any, contents: dict[str, str]) -> list[str]:
    """Return a sample's keys in their order. Raise if we cannot make the samples exactly."""
    form = dataset.format
    is_mixed = form["output_all_columns"] and form["columns"] != dataset.column_names
    if form["type"] == "numpy" or is_mixed or not contents:
        raise Unsupported("the dataset has its own format")
    for name, content in contents.items():
        # In a format of tensors, a null becomes NaN, which changes the values read with it.
        if content == "other" or (form["type"] and dataset.data.column(name).null_count):
            raise Unsupported(f"the column {name!r} holds more than numbers or text")
    return [name for name in dataset.column_names if name in contents]


def _as_python(rows: Any) -> Any:
    """Convert a column that was read to the values that an unformatted dataset gives."""
    if type(rows) is tuple:  # The column holds text.
        return rows
    if type(rows) is list:  # Each row is a list of numbers.
        return [row.tolist() for row in rows]
    return rows.tolist()


def _as_tensors(rows: Any) -> Any:
    """Convert a column that was read to the values that the format "torch" gives."""
    if type(rows) is tuple:  # The column holds text.
        # The formatter passes text through NumPy's strings, which drop a final NUL.
        if any(text.endswith("\0") for text in rows):
            raise Unsupported("a text ends in a NUL")
        return rows
    dtype = {"b": torch.bool, "f": torch.float32}.get(rows[0].dtype.kind, torch.int64)
    if type(rows) is not list:  # Each row is one number.
        return torch.unbind_copy(torch.tensor(rows, dtype=dtype))
    if not all(map(len, rows)):  # The strides of an empty row would depend on the other rows.
        raise Unsupported("a row is empty")
    return [torch.tensor(row, dtype=dtype) for row in rows]


class _TextColumn:
    """A column of strings. They are read as a tuple, which tells them from lists of numbers."""

    def __init__(self, batches: list[Any], name: str) -> None:
        self._chunk = functools.cache(lambda number: batches[number].column(name))

    def read(self, owners: Indices, rows: Indices) -> tuple[str | None, ...]:
        pairs = zip(map(self._chunk, owners.tolist()), rows.tolist(), strict=True)
        return tuple([chunk[row].as_py() for chunk, row in pairs])


class _NumericColumn(dict[int, Any]):
    """A column of numbers or of lists of numbers. It maps each chunk's number to a NumPy view.

    A chunk is opened on first use, so that start-up does not grow with the size of the dataset.
    """

    def __init__(self, batches: list[Any], name: str, is_list: bool) -> None:
        self._batches = batches
        self.name = name
        self._is_list = is_list

    def __missing__(self, number: int) -> Any:
        chunk = self._batches[number].column(self.name)
        values = chunk.flatten() if self._is_list else chunk
        if chunk.null_count or values.null_count:
            raise Unsupported(f"the column {self.name!r} has nulls")
        opened = values.to_numpy(zero_copy_only=False)
        if self._is_list:
            opened = (opened, _row_bounds(chunk))
        return self.setdefault(number, opened)

    def read(self, owners: Indices, rows: Indices) -> Any:
        """Return an array of numbers or, for a column of lists, a view of each row."""
        if len(self._batches) == 1 and not self._is_list:
            return self[0][rows]
        pairs = zip(map(self.__getitem__, owners.tolist()), rows.tolist(), strict=True)
        if self._is_list:
            return [values[bounds[row] : bounds[row + 1]] for (values, bounds), row in pairs]
        return np.array([values[row] for values, row in pairs])


class _MatrixColumn(dict[int, Any]):
    """A column of lists of lists of numbers, such as spectrograms. It opens chunks on first use."""

    def __init__(self, batches: list[Any], name: str) -> None:
        self._batches = batches
        self.name = name

    def __missing__(self, number: int) -> Any:
        chunk = self._batches[number].column(self.name)
        chunk = getattr(chunk, "storage", chunk)  # An `Array2D` is an extension of nested lists.
        lines = chunk.flatten()
        values = lines.flatten()
        if chunk.null_count or lines.null_count or values.null_count:
            raise Unsupported(f"the column {self.name!r} has nulls")
        numbers = values.to_numpy(zero_copy_only=False)
        return self.setdefault(number, (numbers, _row_bounds(lines), _row_bounds(chunk)))

    def read(self, owners: Indices, rows: Indices) -> list[Any]:
        """Return a view of each row, with two axes."""
        return list(map(self._matrix, owners.tolist(), rows.tolist()))

    def _matrix(self, owner: int, row: int) -> Any:
        numbers, line_bounds, row_bounds = self[owner]
        bounds = np.asarray(line_bounds[row_bounds[row] : row_bounds[row + 1] + 1])
        widths = np.unique(np.diff(bounds))
        if len(widths) != 1 or widths[0] == 0:
            raise Unsupported(f"a row of {self.name!r} is empty, or its lists differ in length")
        return numbers[bounds[0] : bounds[-1]].reshape(-1, widths[0])


def _numeric_column(batches: list[Any], name: str, content: str) -> _NumericColumn | _MatrixColumn:
    if content == "matrix":
        return _MatrixColumn(batches, name)
    return _NumericColumn(batches, name, is_list=content == "numbers")


def _row_bounds(chunk: Any) -> Sequence[int]:
    """Return where each row starts in the flattened values, and where the last one ends."""
    if not hasattr(chunk, "offsets"):  # All the lists have one fixed size.
        size = chunk.type.list_size
        return range(0, (len(chunk) + 1) * size, size)
    offsets = chunk.offsets.to_numpy()
    if offsets[0] != 0:
        offsets = offsets - offsets[0]
    # A memoryview gives plain ints, which slice an array several times faster than NumPy's.
    return memoryview(offsets)


def examples() -> Iterator[Example]:
    columns = {"x": [[row, 0.5] for row in range(10)], "label": range(10)}
    dataset = importlib.import_module("datasets").Dataset.from_dict(columns)
    yield dataset, None
    yield dataset.shuffle(0).with_format("torch"), None
