"""Finding, reseeding and restoring the random generators that a user's objects hold."""

import contextlib
import functools
import itertools
import logging
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

_KINDS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_NOT_SEARCHED = (
    *(str, bytes, int, float, types.NoneType, np.ndarray, np.generic, torch.Tensor),
    # These lead to the whole program. SystemRandom has no state to seed.
    *(type, types.ModuleType, types.FunctionType, logging.Logger, random.SystemRandom),
    torch.utils.data.DataLoader,
)
# Enough for a transform, in a Compose, in a dataset, in a Subset, in a ConcatDataset, twice over.
_MAX_DEPTH = 16
# A longer list or dict is taken to be data, unless its first item holds a generator. Reading it
# all would make start-up grow with the dataset, and copy its pages into every forked worker.
_LONG = 64


def held_by(root: object, name: str) -> dict[str, Any]:
    """Return the generators reachable through the attributes of `root`, by their path."""
    return dict(_search(root, name, 0, {}))


def _search(
    node: object, path: str, depth: int, seen: dict[int, object]
) -> Iterator[tuple[str, object]]:
    if issubclass(type(node), _NOT_SEARCHED) or id(node) in seen or depth > _MAX_DEPTH:
        return
    seen[id(node)] = node
    if issubclass(type(node), _KINDS):
        yield path, node
        return
    for label, child in _attributes(node):
        yield from _search(child, f"{path}.{label}", depth + 1, seen)
    if isinstance(node, list | tuple | dict):
        for index, child in enumerate(node.values() if isinstance(node, dict) else node):
            found = list(_search(child, f"{path}[{index}]", depth + 1, seen))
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
    slotted = (vars(cls).items() for cls in type(node).__mro__ if "__slots__" in vars(cls))
    for label, slot in itertools.chain.from_iterable(slotted):
        if isinstance(slot, types.MemberDescriptorType):
            with contextlib.suppress(AttributeError):
                yield label, slot.__get__(node)


def reseed(generator: Any, seed: int) -> None:
    """Seed `generator` in place, so that every reference to it follows."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state(_quick(kind(seed).state))
    else:
        generator.seed(seed)


def snapshot(generator: Any) -> Callable[[], object]:
    """Return a function that puts `generator`, or a random module, back in its present state."""
    if isinstance(generator, torch.Generator):
        return functools.partial(generator.set_state, generator.get_state())
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return functools.partial(setattr, bits, "state", bits.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return functools.partial(generator.set_state, _quick(generator.get_state(legacy=False)))
    return functools.partial(generator.setstate, generator.getstate())


def _quick(state: Any) -> Any:
    # NumPy reads the 624 words one by one, which is several times faster from a list.
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = state["state"]["key"].tolist()
    return state
