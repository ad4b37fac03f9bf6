"""torch's default_collate, and what other collators of dicts have in common with it.

Note [Learning from the collator]
The keys, dtypes and container of a batch depend on the dataset's format, the collator and the
releases of both. So they are not worked out here. The first few rows go through the real dataset
and collator once, and that result is the pattern for all batches.
"""

import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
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
# A kernel's rows hold only these types, so torch's way to collate any other does not matter.
_PLAIN_TYPES = {torch.Tensor, np.ndarray, np.memmap, bool, int, float, str, list, tuple, dict}
_PLAIN_TYPES |= set(np.sctypeDict.values())
# Such a function makes the tensor for one key of a batch, in the given dtype.
MakeKey = Callable[[str, torch.dtype, Allocate], torch.Tensor]


@collate_rule("torch.utils.data.default_collate")
def default(collate_fn: object, rows: Kernel, context: Context) -> Kernel:
    context.guard(torch_data.collate_table())
    if not torch_data.collates_as_released(_PLAIN_TYPES):
        raise Unsupported("collate_fn is a changed default_collate")
    if not isinstance(rows.schema, Records):
        return rows  # Columns are stacked as they are read.

    def start_batch(read: dict[str, Any]) -> MakeKey:
        return lambda key, dtype, allocate: stacked(read[key], key, dtype, allocate)

    # torch makes a tensor for each place in nested lists, which is nobody's intent.
    return collate_records(rows, context, start_batch, takes_matrices=rows.schema.has_arrays)


def collate_records(
    rows: Kernel,
    context: Context,
    start_batch: Callable[[dict[str, Any]], MakeKey],
    ignored: Container[str] = (),
    takes_matrices: bool = False,
) -> Kernel:
    """Return the kernel of a collator of dicts. See Note [Learning from the collator].

    Args:
        rows: The kernel that reads a batch's columns.
        context: The context of the path.
        start_batch: It is given those columns, and returns the function that makes each key.
        ignored: The columns that the collator leaves out, which need not be numeric.
        takes_matrices: Whether the collator simply stacks a column of two dimensions.
    """
    for name, content in rows.schema.contents.items():
        if content == "matrix" and not takes_matrices:
            raise Unsupported(f"the column {name!r} has nested lists")
        if content in ("text", "other") and name not in ignored:
            raise Unsupported(f"the column {name!r} is not numeric")
    # The first batch sets these: each key's dtype and whether it is a list, and the batch's class.
    outputs: dict[str, tuple[torch.dtype, bool]] = {}
    container: Callable[[dict[str, Any]], Any] = dict

    def run(indices: Indices, allocate: Allocate) -> Any:
        nonlocal container
        if torch.get_default_dtype() is not torch.float32:
            raise Unsupported("torch's default dtype is not float32")
        make_key = start_batch(rows.run(indices, allocate))
        if not outputs:
            pattern = context.general.reference(indices[:_PATTERN_ROWS])
            container = type(pattern)
            outputs.update(_outputs_of(pattern))
        batch: dict[str, Any] = {}
        with np.errstate(over="ignore"):  # torch narrows a huge float to inf without a warning.
            for key, (dtype, is_list) in outputs.items():
                if is_list:  # torch collates lists into one tensor for each place in them.
                    places = make_key(key, dtype, no_memory).unbind(1)
                    batch[key] = [torch.cat([place]) for place in places]
                else:
                    batch[key] = make_key(key, dtype, allocate)
        return container(batch)

    return Kernel(run, rows.schema)


def _outputs_of(pattern: Mapping[str, Any]) -> dict[str, tuple[torch.dtype, bool]]:
    """Return the dtype of each key of a real batch, and whether its value is a list."""
    outputs = {}
    for key, value in pattern.items():
        first_tensor = next(leaves(value))
        outputs[key] = (first_tensor.dtype, type(value) is list)
    return outputs


def stacked(rows: Sequence[Any], key: str, dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
    """Stack the column called `key`. It is one array, or a list of arrays of one shape."""
    if isinstance(rows, np.ndarray):
        out = empty(dtype, rows.shape, allocate)
        out.numpy()[...] = rows
        return out
    shapes = {row.shape for row in rows}
    shape = shapes.pop()
    if shapes or 0 in shape:
        raise Unsupported(f"the rows of {key!r} differ in length, or are empty")
    out = empty(dtype, (len(rows), *shape), allocate)
    np.concatenate(rows, out=out.numpy().reshape(-1, *shape[1:]), casting="unsafe")
    return out


class Padding:
    """How the rows of one batch are padded to one width.

    That width is `width`, or else the longest row's, rounded up to a multiple of `multiple`.
    """

    def __init__(
        self, rows: Sequence[Any], width: int | None, multiple: int | None, is_left: bool
    ) -> None:
        self.lengths = list(map(len, rows))
        longest = max(self.lengths)
        if width is None:
            width = longest
        if multiple is not None:
            width = width + (-width % multiple)
        self.width = width
        if longest > width or min(self.lengths) == 0:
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
        if not (_can_hold(stored, filler) and rows[0].flags.c_contiguous):
            rows = [row.astype(np.int64) for row in rows]
            stored = np.dtype(np.int64)
        # Joining bytes is the quickest way to copy many short runs.
        width = self.width
        filling = np.full(width, filler, stored).data
        pads = [filling[: width - length] for length in self.lengths]
        pieces: list[Any] = [None] * (2 * len(rows))
        if self._is_left:
            pieces[0::2] = pads
            pieces[1::2] = rows
        else:
            pieces[0::2] = rows
            pieces[1::2] = pads
        out = empty(dtype, (len(rows), width), allocate)
        joined = np.frombuffer(b"".join(pieces), stored)
        np.copyto(out.numpy(), joined.reshape(out.shape))
        return out

    def mask(self, dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
        """Return an attention mask, which has 1 for each token and 0 for the padding."""
        ones = np.ones(self.width, np.int8)
        return self.pad([ones[:length] for length in self.lengths], 0, dtype, allocate)


@functools.lru_cache(64)
def _can_hold(dtype: np.dtype[Any], number: int) -> bool:
    return bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)


def examples() -> Iterator[Example]:
    yield np.arange(10.0), torch.utils.data.default_collate
