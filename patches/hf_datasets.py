"""Hugging Face datasets. datasets >= 2.8."""

import sys
from typing import Any, cast

from torch.utils.data import Subset

from shim.patches import originals, versions

# torch has no tensor for the upper half of uint64, and pyarrow's releases differ on float16.
_NUMBERS = (
    *("bool", "int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "float32", "float64"),
)


# These steps of a stream are known to resume at the very row where their state was taken. A
# shuffle buffer does not: its rows are lost.
_RESUME_EXACTLY = (
    "ExamplesIterable",
    "ArrowExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "FormattedExamplesIterable",
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
)


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def node_shard(dataset: object) -> tuple[int, int] | None:
    """Return the rank and size that `split_dataset_by_node` has given this stream, if any."""
    if not is_stream(dataset):
        return None
    split = getattr(dataset, "_distributed", None)
    if split is None:
        return None
    return split.rank, split.world_size


def has_complete_state(stream: Any) -> bool:
    """Whether a stream's own state resumes it with no row lost or repeated."""
    if versions.of("datasets") < (5, 0):  # Several of the listed steps lost or repeated rows then.
        return False
    steps = [stream._ex_iterable]
    for step in steps:
        if type(step).__name__ not in _RESUME_EXACTLY:
            return False
        steps += getattr(step, "ex_iterables", [])
        if hasattr(step, "ex_iterable"):
            steps.append(step.ex_iterable)
    return True


def forget_loaded_state(dataset: object) -> None:
    """Left alone, a stream starts every later pass from the state that was loaded into it."""
    if is_stream(dataset):
        vars(dataset)["_starting_state_dict"] = None


def dataset_class() -> type:
    """Return the map-style `Dataset` class. The program must have imported the library."""
    return sys.modules["datasets.arrow_dataset"].Dataset  # type: ignore[no-any-return]


def reads_as_released(dataset: object) -> bool:
    return originals.inherits(dataset, dataset_class(), ["_getitem"])


def record_batches(table: Any) -> tuple[list[Any], Any]:
    """Return a table's non-empty record batches, and their offsets.

    The offsets are the row at which each batch starts, followed by the table's length.
    """
    return table._batches, table._offsets


def row_mapping(dataset: Any) -> Any:
    """Return the table of row numbers that `select` or `shuffle` left, or None."""
    return dataset._indices


def content_of(dataset: Any, column: str) -> str:
    """Say what a column holds: a "number", a list of "numbers", a "matrix", "text" or "other"."""
    return _content(dataset.features[column])


def unformatted_matrix(dataset: Any) -> str | None:
    """Return the name of a column that gives nested lists of numbers, if the dataset has one."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    if "datasets.arrow_dataset" not in sys.modules or type(dataset) is not dataset_class():
        return None
    form = cast(Any, dataset).format
    if form["type"] is not None:
        return None
    matrices = (name for name in form["columns"] if content_of(dataset, name) == "matrix")
    return next(matrices, None)


def _content(feature: Any) -> str:
    kind = type(feature).__name__
    if kind in ("List", "LargeList", "Sequence"):
        return {"number": "numbers", "numbers": "matrix"}.get(_content(feature.feature), "other")
    if kind == "Array2D" and feature.dtype in _NUMBERS:
        return "matrix"
    if kind == "ClassLabel" or (kind == "Value" and feature.dtype in _NUMBERS):
        return "number"
    if kind == "Value" and feature.dtype in ("string", "large_string"):
        return "text"
    return "other"
