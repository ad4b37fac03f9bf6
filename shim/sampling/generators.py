"""Finding, reseeding and restoring the random generators that a user's objects hold."""

import base64
import contextlib
import functools
import itertools
import json
import logging
import random
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

GLOBALS = {"random": random, "numpy": np.random, "torch": torch.default_generator}
# These are seeded as the global generators, even if an object holds one.
_BEHIND_GLOBALS = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
_LIBRARIES = ("builtins", "abc", "collections", "typing", "torch")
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


def held_by(root: object, name: str, avoid: object = None) -> dict[str, Any]:
    """Return the generators reachable through the attributes of `root`, by their path."""
    return dict(_search(root, name, 0, {id(each): each for each in (avoid, *_BEHIND_GLOBALS)}))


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


@contextlib.contextmanager
def preserved(generators: Mapping[str, Any]) -> Iterator[None]:
    saved = [snapshot(generator) for generator in generators.values()]
    try:
        yield
    finally:
        for put_back in saved:
            put_back()


def states(generators: Mapping[str, Any]) -> dict[str, Any]:
    """Each generator's state, as plain data that can be compared."""
    return {path: _plain_state(generator) for path, generator in generators.items()}


def _plain_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _without_arrays(generator.get_state(legacy=False))
    return generator.getstate()


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _without_arrays(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def encoded(plain: Mapping[str, Any]) -> dict[str, str]:
    """Pack `states` as text. Loader states hold this, so its form is fixed."""
    packed = {path: zlib.compress(json.dumps(state).encode(), 1) for path, state in plain.items()}
    return {path: base64.b64encode(data).decode() for path, data in packed.items()}


def restore(generators: Mapping[str, Any], texts: Mapping[str, str]) -> None:
    """Give each generator the state that `encoded` has for its path, if there is one."""
    for path in generators.keys() & texts.keys():
        generator, state = (
            generators[path],
            json.loads(zlib.decompress(base64.b64decode(texts[path]))),
        )
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(state, dict):
            generator.set_state(state)
        else:
            generator.setstate((state[0], tuple(state[1]), state[2]))
