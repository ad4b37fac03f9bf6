"""torch's default_collate, and what other collators of dicts have in common with it.

Note [Learning from the collator]
The keys, dtypes and container of a batch depend on the dataset's format, the collator and the
releases of both. So they are not worked out here. The first few rows go through the real dataset
and collator once, and that result is the pattern for all batches.
"""

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from shim.batches.walk import leaves
from shim.fastpaths.base import (
    Context,
    Example,
    Indices,
    Kernel,
    Records,
    Unsupported,
    collate_rule,
)
from shim.memory.allocate import Allocate, empty, no_memory
from shim.patches import torch_data

_PATTERN_ROWS = 4
# All that a kernel's rows may hold. An entry in torch's table for another type does not matter.
_PLAIN_TYPES = {torch.Tensor, np.ndarray, np.memmap, bool, int, float, str, list, tuple, dict}
_PLAIN_TYPES |= set(np.sctypeDict.values())
# Makes one key of a batch from the columns that were read, in a dtype.
MakeKey = Callable[[str, torch.dtype, Allocate], torch.Tensor]


@collate_rule("torch.utils.data.default_collate")
def default(collate_fn: object, rows: Kernel, context: Context) -> Kernel:
    context.guard(torch_data.collate_table())
    if not torch_data.collates_as_released(_PLAIN_TYPES):
        raise Unsupported("collate_fn is a changed default_collate")
    if not isinstance(rows.schema, Records):
        return rows  # Columns are stacked as they are read.
    return collate_records(rows, context, lambda read: lambda k, *args: stacked(read[k], k, *args))


def collate_records(
    rows: Kernel,
    context: Context,
    start_batch: Callable[[dict[str, Any]], MakeKey],
    ignored: Container[str] = (),
) -> Kernel:
    """See Note [Learning from the collator], which leaves the `ignored` columns out."""
    for name, content in rows.schema.contents.items():
        if "number" not in content and name not in ignored:
            raise Unsupported(f"the column {name!r} is not numeric")
    outputs: dict[str, tuple[torch.dtype, bool]] = {}
    container: Callable[[dict[str, Any]], Any] = dict

    def run(indices: Indices, allocate: Allocate) -> Any:
        nonlocal container
        if torch.get_default_dtype() is not torch.float32:
            raise Unsupported("torch's default dtype is not float32")
        make, batch = start_batch(rows.run(indices, allocate)), dict[str, Any]()
        if not outputs:
            container = type(pattern := context.general.reference(indices[:_PATTERN_ROWS]))
            outputs.update(
                {k: (next(leaves(v)).dtype, type(v) is list) for k, v in pattern.items()}
            )
        with np.errstate(over="ignore"):  # torch narrows a huge float to inf without a word.
            for key, (dtype, is_list) in outputs.items():
                batch[key] = make(key, dtype, no_memory if is_list else allocate)
                if is_list:  # torch collates lists into one tensor for each place in them.
                    batch[key] = [torch.cat([place]) for place in batch[key].unbind(1)]
        return container(batch)

    return Kernel(run, rows.schema)


def stacked(rows: Sequence[Any], key: str, dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
    if isinstance(rows, np.ndarray):
        out = empty(dtype, rows.shape, allocate)
        out.numpy()[...] = rows
        return out
    widths = set(map(len, rows))
    if len(widths) > 1 or 0 in widths:
        raise Unsupported(f"the rows of {key!r} differ in length, or are empty")
    out = empty(dtype, (len(rows), *widths), allocate)
    np.concatenate(rows, out=out.numpy().reshape(-1), casting="unsafe")
    return out


class Padding:
    """Where the rows of one batch go, once each is filled up to `width`, or else to the longest."""

    def __init__(
        self, rows: Sequence[Any], width: int | None, multiple: int | None, is_left: bool
    ) -> None:
        self.lengths = list(map(len, rows))
        longest = max(self.lengths)
        width = longest if width is None else width
        self.width = width + -width % (1 if multiple is None else multiple)
        if longest > self.width or not min(self.lengths):
            raise Unsupported("a row is empty, or longer than the width that it is padded to")
        self._is_left = is_left

    def pad(
        self, rows: Sequence[Any], filler: int, dtype: torch.dtype, allocate: Allocate
    ) -> torch.Tensor:
        # Padding bools or floats with ints would make the dtype depend on whether any row is short.
        if (
            list(map(len, rows)) != self.lengths
            or rows[0].dtype.kind not in "iu"
            or type(filler) is not int
        ):
            raise Unsupported("a column does not hold an int for each token")
        stored = rows[0].dtype
        if not (_holds(stored, filler) and rows[0].flags.c_contiguous):
            rows, stored = [row.astype(np.int64) for row in rows], np.dtype(np.int64)
        # Joining bytes is the quickest way to copy many short runs.
        filling, width = np.full(self.width, filler, stored).data, self.width
        pieces: list[Any] = [None] * (2 * len(rows))
        pieces[self._is_left :: 2] = rows
        pieces[not self._is_left :: 2] = [filling[: width - length] for length in self.lengths]
        out = empty(dtype, (len(rows), width), allocate)
        np.copyto(out.numpy(), np.frombuffer(b"".join(pieces), stored).reshape(out.shape))
        return out

    def mask(self, dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
        ones = np.ones(self.width, np.int8)
        return self.pad([ones[:length] for length in self.lengths], 0, dtype, allocate)


@functools.lru_cache(64)
def _holds(dtype: np.dtype[Any], number: int) -> bool:
    return bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)


def examples() -> Iterator[Example]:
    yield np.arange(10.0), torch.utils.data.default_collate
