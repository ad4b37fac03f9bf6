"""Looking through the attributes of a user's objects for things of some kind."""

import contextlib
import functools
import itertools
import logging
import types
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

Wanted = Callable[[object], bool]

_LIBRARIES = ("builtins", "abc", "collections", "typing", "torch")
_ATOMS = (str, bytes, int, float, types.NoneType, np.generic)
_NOT_SEARCHED = (
    *(np.ndarray, torch.Tensor),
    # These lead to the whole program.
    *(type, types.ModuleType, types.FunctionType, logging.Logger, torch.utils.data.DataLoader),
)
# Enough for a transform, in a Compose, in a dataset, in a Subset, in a ConcatDataset, twice over.
_MAX_DEPTH = 16
# A longer list or dict is taken to be data, unless its first item holds what is wanted. Reading it
# all would make start-up grow with the dataset, and copy its pages into every forked worker.
_LONG = 64


def find(
    wanted: Wanted, root: object, name: str, avoid: Iterable[object] = ()
) -> Iterator[tuple[str, object]]:
    """Yield each find with its path. Seeds and loader states depend on how a path is spelt."""
    return _search(wanted, root, name, 0, {id(each): each for each in avoid})


def _search(
    wanted: Wanted, node: object, path: str, depth: int, seen: dict[int, object]
) -> Iterator[tuple[str, object]]:
    if issubclass(type(node), _ATOMS) or id(node) in seen or depth > _MAX_DEPTH:
        return
    seen[id(node)] = node
    if wanted(node):
        yield path, node
        return
    if issubclass(type(node), _NOT_SEARCHED):
        return
    for label, child in _attributes(node):
        yield from _search(wanted, child, f"{path}.{label}", depth + 1, seen)
    if isinstance(node, list | tuple | dict):
        for index, child in enumerate(node.values() if isinstance(node, dict) else node):
            found = list(_search(wanted, child, f"{path}[{index}]", depth + 1, seen))
            if index == 0 and len(node) > _LONG and not found:
                return
            yield from found


def _attributes(node: object) -> Iterator[tuple[str, object]]:
    if isinstance(node, types.MethodType | types.BuiltinMethodType):
        yield "self", node.__self__
        return
    if isinstance(node, functools.partial):
        yield "partial", (node.func, node.args, node.keywords)
    # This route runs none of the object's own attribute hooks.
    with contextlib.suppress(AttributeError):
        yield from list(object.__getattribute__(node, "__dict__").items())
    for cls in type(node).__mro__:
        if cls.__module__.partition(".")[0] not in _LIBRARIES:
            for label, value in list(vars(cls).items()):
                if not label.startswith("__") and not hasattr(type(value), "__get__"):
                    yield label, value
    slotted = (vars(cls).items() for cls in type(node).__mro__ if "__slots__" in vars(cls))
    for label, slot in itertools.chain.from_iterable(slotted):
        if isinstance(slot, types.MemberDescriptorType):
            with contextlib.suppress(AttributeError):
                yield label, slot.__get__(node)
