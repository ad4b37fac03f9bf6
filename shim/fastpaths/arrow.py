"""Reading numeric columns, and lists of numbers, straight from Arrow's memory."""

from typing import Any

import numpy as np
import numpy.typing as npt

from shim.fastpaths.tensors import Indices, Unsupported, check_range

# Which record batch each row is in, and where in it.
Places = tuple[Indices, Indices]


class Table:
    """A table's record batches, whose rows start at `starts`."""

    def __init__(self, batches: list[Any], starts: Indices) -> None:
        self.batches, self._starts = batches, starts

    def locate(self, indices: Indices) -> Places:
        check_range(indices, self._starts[-1])
        owners = self._starts.searchsorted(indices, "right") - 1
        return owners, indices - self._starts[owners]


class _Chunks(dict[int, Any]):
    """A column's chunks as NumPy views. Each is opened on first use, so start-up does not grow."""

    def __init__(self, table: Table, name: str, is_list: bool) -> None:
        self._batches, self._name, self._is_list = table.batches, name, is_list

    def __missing__(self, number: int) -> Any:
        chunk = self._batches[number].column(self._name)
        values = chunk.flatten() if self._is_list else chunk
        if chunk.null_count or values.null_count:
            raise Unsupported(f"the column {self._name!r} has nulls")
        opened = values.to_numpy(zero_copy_only=False)
        if self._is_list:
            opened = opened, _bounds(chunk)
        self[number] = opened
        return opened


def _bounds(chunk: Any) -> Any:
    """Where each row starts in the flattened values, and where the last one ends."""
    if not hasattr(chunk, "offsets"):
        size = chunk.type.list_size
        return range(0, (len(chunk) + 1) * size, size)
    offsets = chunk.offsets.to_numpy()
    # A memoryview gives plain ints, which slice an array several times faster than NumPy's.
    return memoryview(offsets - offsets[0] if offsets[0] else offsets)


class Scalars:
    def __init__(self, table: Table, name: str) -> None:
        self._chunks, self._is_whole = _Chunks(table, name, False), len(table.batches) == 1

    def read(self, places: Places) -> npt.NDArray[Any]:
        chunks, (owners, rows) = self._chunks, places
        if self._is_whole:
            return chunks[0][rows]  # type: ignore[no-any-return]
        pairs = zip(owners.tolist(), rows.tolist(), strict=True)
        return np.array([chunks[owner][row] for owner, row in pairs])


class Lists:
    def __init__(self, table: Table, name: str) -> None:
        self._chunks = _Chunks(table, name, True)

    def read(self, places: Places) -> list[npt.NDArray[Any]]:
        """Return a view of each row."""
        chunks = map(self._chunks.__getitem__, places[0].tolist())
        pairs = zip(chunks, places[1].tolist(), strict=True)
        return [values[bounds[row] : bounds[row + 1]] for (values, bounds), row in pairs]
