"""The rule for any dataset with a `__getitem__` in Python. See Note [Tracing]."""

import itertools
import os
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import torch

from shim import interrupts
from shim.fastpaths.base import (
    TRACED,
    Column,
    Context,
    Example,
    Form,
    Indices,
    Kernel,
    NoGain,
    Records,
    Unsupported,
    dataset_rule,
    unknown,
)
from shim.fastpaths.tracing.functions import TracedGlobals
from shim.fastpaths.tracing.gathers import Gather
from shim.fastpaths.tracing.items import Items
from shim.fastpaths.tracing.objects import symbol_for
from shim.fastpaths.tracing.pictures import Picture, require_returned
from shim.fastpaths.tracing.rows import (
    MAX_INDEX,
    TORCH_DTYPES,
    Array,
    Rows,
    for_each_index,
    rows_from,
)
from shim.fastpaths.tracing.samples import samples_kernel
from shim.fastpaths.tracing.trace import (
    INDICES,
    STRICT,
    Refusal,
    Trace,
    constant,
    example_of,
    run_steps,
    unwrap,
    wrap,
)
from shim.introspection import is_installed
from shim.memory.allocate import Allocate, empty
from shim.memory.serialization import is_packed

# Steps work on so many bytes of rows at a time, which then stay in the CPU's cache.
_CHUNK_BYTES = 256 << 10
# Such a function is given the steps' results, and writes one column of the batch from them.
Fill = Callable[[list[Any], Any], object]


@dataset_rule(TRACED)
def traced(dataset: object, context: Context) -> Kernel:
    cls = type(dataset)
    if type(getattr(cls, "__getitem__", None)) is not types.FunctionType:
        raise unknown("dataset", dataset)
    if getattr(dataset, "__getitems__", None):
        raise Unsupported(f"{cls.__name__} has its own __getitems__")
    context.watch(lambda: getattr(cls, "__getitems__", None))
    context.watch(torch.get_default_dtype)
    trace = Trace(context, symbol_for)
    index = Rows(trace, context.example_index(), INDICES, np.dtype(np.int64))
    index.bound = MAX_INDEX
    try:
        with np.errstate(all="ignore"):
            sample = trace.known(dataset)[wrap(index)]
            if trace.refusal is not None:
                raise trace.refusal
            if context.form is Form.COLUMNS:
                kernel = _columns_kernel(trace, sample)
            elif context.form is Form.RECORDS:
                kernel = _records_kernel(trace, sample)
            else:
                kernel = samples_kernel(trace, sample)
    except Exception as error:
        interrupts.pass_on()
        if type(error) in (Unsupported, NoGain):
            raise
        raise Unsupported(_describe_failure(cls, trace.refusal or error)) from None
    finally:
        # These refer back to the trace, and such a cycle would keep the dataset alive.
        trace.refusal = None
        trace.chain = None
        trace.file = None
    context.signature.details.append([getattr(step, "__qualname__", "") for step, _ in trace.steps])
    return kernel


def _describe_failure(cls: type, error: Exception) -> str:
    """Say for the report what the dataset does that cannot be traced, and on which line."""
    file, line = _failure_site(cls, error)
    if isinstance(error, Refusal):
        doing = str(error)
    else:
        doing = f"raises {type(error).__name__} when traced"
    site = f"{os.path.basename(file)}:{line}"
    return f"{cls.__name__} has its own __getitem__, which {doing} at {site}"


def _failure_site(cls: type, error: Exception) -> tuple[str, int]:
    """Return the file and line to blame. The innermost line of the user's own code is preferred."""
    sites = []
    for frame, line in traceback.walk_tb(error.__traceback__):
        if type(frame.f_globals) is TracedGlobals:
            sites.append((frame.f_code.co_filename, line))
    site_in_bytecode = getattr(error, "site", None)
    if site_in_bytecode:
        sites.append(site_in_bytecode)
    users_sites = [(file, line) for file, line in sites if not is_installed(file)]
    if users_sites:
        return users_sites[-1]
    if sites:
        return sites[0]
    code = cast(Any, cls).__getitem__.__code__
    return code.co_filename, code.co_firstlineno


def _children(sample: Any) -> Any:
    """Return the parts of a sample as a real dict, list or tuple. Return None for a leaf."""
    symbol = unwrap(sample)
    if isinstance(symbol, Items) and type(symbol.example) is not str:
        parts = {key: wrap(symbol.item(key)) for key in symbol.keys()}  # noqa: SIM118
        return parts if type(symbol.example) is dict else list(parts.values())
    return sample if type(sample) in (dict, list, tuple) else None


def _stackable(trace: Trace, sample: Any) -> Rows:
    """Return the rows of one leaf of a sample. Raise unless torch would stack them contiguously."""
    rows = rows_from(trace, sample)
    if isinstance(rows.example, np.ndarray):
        # `from_numpy` refuses negative strides, as collation does. It is given a writable array
        # with the example's strides, only because it warns about a read-only one.
        writable = np.lib.stride_tricks.as_strided(
            np.empty(1, rows.dtype), rows.shape, rows.example.strides
        )
        example = torch.from_numpy(writable)
    else:
        example = rows.example
    # torch.stack keeps a layout such as channels_last.
    if len(rows.shape) > 2 and not is_packed(rows.shape, example.stride()):
        raise Refusal("returns rows that are not contiguous")
    return rows


def _slot_of_strings(trace: Trace, sample: Any) -> int | None:
    """If this leaf of a sample is a string, return the slot that lists it for each row."""
    if type(sample) is str:
        return trace.add(lambda indices: [sample] * len(indices), INDICES)
    symbol = unwrap(sample)
    if isinstance(symbol, Items) and type(symbol.example) is str:
        return symbol.slot
    return None


class _ColumnPlan:
    """The columns of a collated batch, one for each leaf of the traced sample."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        # A column's kind is a `Column`, `Picture`, or the type of sequence that holds its strings.
        self.kinds: list[Column | type] = []
        self.fills: list[Fill] = []
        # An image has its column's number, its input's slot and its pipeline. There is at most one.
        self.images: list[tuple[int, int, Callable[[Any, Allocate], Any]]] = []

    def lay_out(self, node: Any, text_type: type | None) -> Any:
        """Add a column for each leaf, and return `node`'s structure with those columns' numbers.

        torch collates strings into a list inside a dict, and into a tuple inside a sequence.
        `text_type` is the one that applies to `node`.
        """
        children = _children(node)
        if isinstance(children, dict):
            return {constant(key): self.lay_out(child, list) for key, child in children.items()}
        if children is not None:
            return [self.lay_out(child, tuple) for child in children]
        kind, fill = self._plan_leaf(node, text_type)
        self.kinds.append(kind)
        self.fills.append(fill)
        return len(self.kinds) - 1

    def _plan_leaf(self, node: Any, text_type: type | None) -> tuple[Column | type, Fill]:
        symbol = unwrap(node)
        if isinstance(symbol, Picture):
            chain = symbol.take()
            self.images.append((len(self.kinds), chain.slot, chain.pipeline()))
            return Picture, lambda values, out: None
        if text_type is not None:
            slot = _slot_of_strings(self._trace, node)
            if slot is not None:
                return text_type, lambda values, out: out.extend(values[slot])
        rows = _stackable(self._trace, node)
        kind = "array" if isinstance(rows.example, np.ndarray) else type(rows.example).__name__
        return Column(kind, TORCH_DTYPES[rows.dtype], rows.shape), _fill_function(rows)


def _columns_kernel(trace: Trace, sample: Any) -> Kernel:
    """Return a kernel that gives what `default_collate` makes of such samples."""
    plan = _ColumnPlan(trace)
    layout = plan.lay_out(sample, None)
    kinds = plan.kinds
    fills = plan.fills
    images = plan.images
    require_returned(trace, bool(images))
    steps = trace.steps
    is_flat = layout == list(range(len(kinds)))
    if images:
        chunk_rows = MAX_INDEX  # An image pipeline takes the whole batch at once.
    else:
        row_bytes = max(trace.row_bytes, 1)
        chunk_rows = max(_CHUNK_BYTES // row_bytes, 1)

    @np.errstate(**STRICT)
    def read(indices: Indices, outs: list[Any]) -> list[Any]:
        values = run_steps(steps, indices)
        for fill, out in zip(fills, outs, strict=True):
            fill(values, out)
        return values

    def run(indices: Indices, allocate: Allocate) -> Any:
        count = len(indices)
        outs: list[Any] = [
            empty(kind.dtype, (count, *kind.shape), allocate) if type(kind) is Column else []
            for kind in kinds
        ]
        if count <= chunk_rows:
            values = read(indices, outs)
        else:
            for start in range(0, count, chunk_rows):
                chunk = slice(start, start + chunk_rows)
                # A list of strings grows with each chunk. A tensor is written a slice at a time.
                chunk_outs = [out if type(out) is list else out[chunk] for out in outs]
                read(indices[chunk], chunk_outs)
        for place, slot, pipeline in images:
            outs[place] = pipeline(values[slot], allocate)
        if tuple in kinds:
            for place, kind in enumerate(kinds):
                if kind is tuple:
                    outs[place] = tuple(outs[place])
        return outs if is_flat else _arranged(layout, outs)

    return Kernel(run, _arranged(layout, kinds))


def _arranged(layout: Any, columns: list[Any]) -> Any:
    """Return `layout` with each column's number replaced by that column."""
    if type(layout) is dict:
        return {key: _arranged(part, columns) for key, part in layout.items()}
    if type(layout) is int:
        return columns[layout]
    return [_arranged(part, columns) for part in layout]


def _fill_function(rows: Rows) -> Fill:
    """Return a function that writes these rows into the batch, without a copy if it can."""
    if isinstance(rows, Gather):
        write = rows.writer()
        if write is not None:
            (index_slot,) = rows.indices

            def gather(values: list[Any], out: torch.Tensor) -> None:
                indices = values[index_slot]
                if len(indices) != out.shape[0]:
                    raise Unsupported("an index is the same for every row")
                write(indices, out)

            return gather
    slot = rows.batch(any_dtype=True)
    return lambda values, out: np.copyto(out.numpy(), values[slot], "unsafe")


def _records_kernel(trace: Trace, sample: Any) -> Kernel:
    """Return a kernel that gives a collator the columns of samples that are dicts."""
    children = _children(sample)
    if not isinstance(children, dict):
        raise Refusal("returns something other than a dict to a collator")
    require_returned(trace, False)
    contents = {}
    slots = {}
    kinds = []
    for name, child in children.items():
        if _slot_of_strings(trace, child) is not None:
            contents[constant(name)] = "text"
            continue
        symbol = unwrap(child)
        rows = symbol.for_a_collator() if isinstance(symbol, Items) else _stackable(trace, child)
        example = example_of(child)
        item_type = type(example[0]) if type(example) is list else False
        kinds.append((type(example), item_type, rows.dtype))
        contents[constant(name)] = "numbers" if len(rows.shape) == 1 else "number"
        if rows.lengths is None:
            slots[name] = trace.add(for_each_index, rows.batch(), INDICES)
        else:
            slots[name] = trace.add(_split, rows.values(), rows.lengths)
    steps = trace.steps

    @np.errstate(**STRICT)
    def run(indices: Indices, allocate: Allocate) -> dict[str, Any]:
        values = run_steps(steps, indices)
        return {name: values[slot] for name, slot in slots.items()}

    return Kernel(run, Records(contents, repr(kinds)))


def _split(values: Array, lengths: list[int]) -> list[Array]:
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [values[start:stop] for start, stop in bounds]


class _Windows:
    """An example dataset, whose samples are overlapping windows of tokens."""

    def __init__(self) -> None:
        self.tokens = np.arange(40, dtype=np.uint16)
        self.labels = [0.5, 1.5] * 5

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        window = torch.from_numpy(self.tokens[3 * index : 3 * index + 5].astype(np.int64))
        return {"inputs": window[:-1], "targets": window[1:], "label": self.labels[index]}


def examples() -> Iterator[Example]:
    yield _Windows(), None
