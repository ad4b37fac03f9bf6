"""Any dataset with a `__getitem__` in Python. See Note [Tracing]."""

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
from shim.fastpaths.tracing.code import is_installed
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
from shim.memory.allocate import Allocate, empty
from shim.memory.serialization import is_packed

# Steps work on so many bytes of rows at a time, which then stay in the CPU's cache.
_CHUNK_BYTES = 256 << 10
Fill = Callable[[list[Any], Any], object]  # From the steps' results, into its part of the batch.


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
            make = {Form.COLUMNS: _columns, Form.RECORDS: _records, Form.SAMPLES: samples_kernel}
            kernel = make[context.form](trace, sample)
    except Exception as error:
        interrupts.pass_on()
        if type(error) in (Unsupported, NoGain):
            raise
        raise Unsupported(_reason(cls, trace.refusal or error)) from None
    finally:
        # These lead back here, and would keep the dataset alive.
        trace.refusal = trace.chain = trace.file = None
    context.signature.details.append([getattr(step, "__qualname__", "") for step, _ in trace.steps])
    return kernel


def _reason(cls: type, error: Exception) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    sites = [
        (f.f_code.co_filename, line) for f, line in frames if type(f.f_globals) is TracedGlobals
    ]
    sites += filter(None, [getattr(error, "site", None)])
    own = [site for site in sites if not is_installed(site[0])]
    code = cast(Any, cls).__getitem__.__code__
    file, line = own[-1] if own else sites[0] if sites else (code.co_filename, code.co_firstlineno)
    doing = (
        str(error) if isinstance(error, Refusal) else f"raises {type(error).__name__} when traced"
    )
    return (
        f"{cls.__name__} has its own __getitem__, which {doing} at {os.path.basename(file)}:{line}"
    )


def _children(sample: Any) -> Any:
    """The dict, list or tuple that `sample` is, with the values inside it. None for a leaf."""
    if isinstance(symbol := unwrap(sample), Items) and type(symbol.example) is not str:
        parts = {key: wrap(symbol.item(key)) for key in symbol.keys()}  # noqa: SIM118
        return parts if type(symbol.example) is dict else list(parts.values())
    return sample if type(sample) in (dict, list, tuple) else None


def _stackable(trace: Trace, sample: Any) -> Rows:
    rows = rows_from(trace, sample)
    if isinstance(rows.example, np.ndarray):
        # This refuses negative strides, as collation does. The flag only spares us its warning.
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


def _texts(trace: Trace, sample: Any) -> int | None:
    """The slot of a list of strings, if the sample is one."""
    if type(sample) is str:
        return trace.add(lambda indices: [sample] * len(indices), INDICES)
    symbol = unwrap(sample)
    return symbol.slot if isinstance(symbol, Items) and type(symbol.example) is str else None


def _columns(trace: Trace, sample: Any) -> Kernel:
    """What `default_collate` makes of such samples."""
    columns: list[tuple[Column | type, Fill]] = []
    images: list[tuple[int, int, Callable[[Any, Allocate], Any]]] = []  # At most one.

    def lay_out(node: Any, text_type: type | None) -> Any:
        if isinstance(children := _children(node), dict):
            return {constant(key): lay_out(child, list) for key, child in children.items()}
        if children is not None:
            return [lay_out(child, tuple) for child in children]
        if isinstance(picture := unwrap(node), Picture):
            chain = picture.take()
            images.append((len(columns), chain.slot, chain.pipeline()))
            columns.append((Picture, lambda values, out: None))
        elif text_type is not None and (slot := _texts(trace, node)) is not None:
            columns.append((text_type, lambda values, out: out.extend(values[slot])))
        else:
            rows = _stackable(trace, node)
            kind = "array" if isinstance(rows.example, np.ndarray) else type(rows.example).__name__
            columns.append((Column(kind, TORCH_DTYPES[rows.dtype], rows.shape), _filler(rows)))
        return len(columns) - 1

    layout, lay_out = lay_out(sample, None), None  # type: ignore[assignment]
    require_returned(trace, bool(images))
    steps = trace.steps
    chunk = MAX_INDEX if images else max(_CHUNK_BYTES // max(trace.row_bytes, 1), 1)

    kinds, fills = [kind for kind, _ in columns], [fill for _, fill in columns]
    is_flat = layout == list(range(len(columns)))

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
        if count <= chunk:
            values = read(indices, outs)
        else:
            for part in (slice(start, start + chunk) for start in range(0, count, chunk)):
                read(indices[part], [out if type(out) is list else out[part] for out in outs])
        for place, slot, pipeline in images:
            outs[place] = pipeline(values[slot], allocate)
        if tuple in kinds:
            outs = [
                tuple(out) if kind is tuple else out for out, kind in zip(outs, kinds, strict=True)
            ]
        return outs if is_flat else _arranged(layout, outs)

    return Kernel(run, _arranged(layout, kinds))


def _arranged(layout: Any, columns: list[Any]) -> Any:
    if type(layout) is dict:
        return {key: _arranged(part, columns) for key, part in layout.items()}
    return columns[layout] if type(layout) is int else [_arranged(part, columns) for part in layout]


def _filler(rows: Rows) -> Fill:
    if isinstance(rows, Gather) and (write := rows.writer()) is not None:
        (indices,) = rows.indices

        def gather(values: list[Any], out: torch.Tensor) -> None:
            if len(values[indices]) != out.shape[0]:
                raise Unsupported("an index is the same for every row")
            write(values[indices], out)

        return gather
    slot = rows.batch(any_dtype=True)
    return lambda values, out: np.copyto(out.numpy(), values[slot], "unsafe")


def _records(trace: Trace, sample: Any) -> Kernel:
    """The columns of samples that are dicts, for a collator."""
    if not isinstance(children := _children(sample), dict):
        raise Refusal("returns something other than a dict to a collator")
    require_returned(trace, False)
    contents, slots, kinds = {}, {}, []
    for name, child in children.items():
        if _texts(trace, child) is not None:
            contents[constant(name)] = "text"
            continue
        symbol = unwrap(child)
        rows = symbol.for_a_collator() if isinstance(symbol, Items) else _stackable(trace, child)
        example = example_of(child)
        kinds.append((type(example), type(example) is list and type(example[0]), rows.dtype))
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
    def __init__(self) -> None:
        self.tokens, self.labels = np.arange(40, dtype=np.uint16), [0.5, 1.5] * 5

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        window = torch.from_numpy(self.tokens[3 * index : 3 * index + 5].astype(np.int64))
        return {"inputs": window[:-1], "targets": window[1:], "label": self.labels[index]}


def examples() -> Iterator[Example]:
    yield _Windows(), None
