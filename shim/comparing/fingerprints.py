"""Describing a batch in a few words and digests, so that two processes' batches can be compared."""

import hashlib
import pickle
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from shim import introspection
from shim.memory.serialization import dumps
from shim.sampling import generators

# Each part of a batch has a path, and a value for each thing that a caller can tell about it.
Fingerprint = list[tuple[str, dict[str, str]]]

_SCALARS = (type(None), bool, int, float, str, bytes)
_MAX_DEPTH = 12


def of_batch(batch: object) -> Fingerprint:
    """The fingerprint includes the states in which the batch has left the global generators."""
    parts = list(_parts(batch, "batch", 0))
    for name, generator in generators.GLOBALS.items():
        state = _digest(pickle.dumps(generators.marks([generator])))
        parts.append((f"the global generator of {name}", {"draws": state}))
    return parts


def first_difference(theirs: list[Fingerprint], ours: list[Fingerprint]) -> str | None:
    """Return the words that say where two runs first differ, or None if they do not."""
    for number, (expected, got) in enumerate(zip(theirs, ours, strict=False)):
        for (path, wanted), (_, found) in zip(expected, got, strict=False):
            for aspect, value in wanted.items():
                other = found.get(aspect)
                if other == value:
                    continue
                if aspect in ("values", "draws"):
                    return f"in batch {number}, {path} has other {aspect}"
                return f"in batch {number}, the {aspect} of {path} is {other}, and not {value}"
    if len(theirs) != len(ours):
        return f"there are {len(ours)} batches, and not {len(theirs)}"
    return None


def _parts(node: Any, path: str, depth: int) -> Iterator[tuple[str, dict[str, str]]]:
    aspects, children = _inspect(node)
    yield path, {"type": type(node).__qualname__, **aspects}
    if depth < _MAX_DEPTH:
        for label, child in children:
            yield from _parts(child, path + label, depth + 1)


def _inspect(node: Any) -> tuple[dict[str, str], list[tuple[str, object]]]:
    """Return what there is to tell about one object, and the objects in it, each with a label."""
    if type(node) in _SCALARS:
        return {"value": reprlib.repr(node), "values": _digest(ascii(node).encode())}, []
    if isinstance(node, torch.Tensor):
        return _of_tensor(node), []
    if isinstance(node, np.ndarray | np.generic):
        layout = {"dtype": str(node.dtype), "shape": str(node.shape)}
        if node.dtype.hasobject:
            return layout, [(".flat", list(node.flat))]
        return layout | {"values": _digest(node.tobytes())}, []
    if isinstance(node, Mapping):
        items = [(f"[{key!r}]", value) for key, value in node.items()]
        return {"list of keys": str(list(node))}, items
    if isinstance(node, set | frozenset):
        return {"values": _digest(ascii(sorted(map(repr, node))).encode())}, []
    if isinstance(node, list | tuple):
        length = {"length": str(len(node))}
        if all(type(item) in _SCALARS for item in node):
            return length | {"values": _digest(ascii(node).encode())}, []
        return length, [(f"[{index}]", item) for index, item in enumerate(node)]
    return _of_object(node)


def _of_tensor(tensor: torch.Tensor) -> dict[str, str]:
    aspects = {"dtype": str(tensor.dtype)}
    if tensor.is_nested or tensor.is_quantized or tensor.layout is not torch.strided:
        return aspects | {"values": _digest(repr(_values_of_unusual(tensor)).encode())}
    plain = tensor.detach().as_subclass(torch.Tensor)
    # No index moves along an axis of length one, so its stride makes no difference.
    sizes_and_strides = zip(plain.shape, plain.stride(), strict=True)
    strides = tuple(stride if size > 1 else 0 for size, stride in sizes_and_strides)
    flat = plain.resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
    values = _digest(flat.view(torch.uint8).numpy().data)
    return aspects | {"shape": str(tuple(plain.shape)), "stride": str(strides), "values": values}


def _values_of_unusual(tensor: Any) -> object:
    if tensor.is_nested:
        return [_of_tensor(row) for row in tensor.unbind()]
    if tensor.is_quantized:
        return _of_tensor(tensor.dequantize())
    entries = tensor.to_sparse_coo().coalesce()
    return tensor.shape, _of_tensor(entries.indices()), _of_tensor(entries.values())


def _of_object(node: Any) -> tuple[dict[str, str], list[tuple[str, object]]]:
    """Pickles of equal objects can differ, so an object is known by its state where it has one."""
    if callable(node) and hasattr(node, "__qualname__"):
        return {"name": node.__qualname__}, []
    try:
        _, arguments, *rest = node.__reduce_ex__(2)
        state = rest[0] if rest else None
        if len(rest) < 2 or not any(rest[1:]):
            return {}, [(".arguments", arguments), (".state", state)]
        return {"values": _digest(dumps(node))}, []
    except Exception:
        return {}, [(f".{name}", value) for name, value in introspection.attributes(node)]


def _digest(data: Any) -> str:
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()
