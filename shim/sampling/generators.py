"""Finding, reseeding and restoring the random generators that a user's objects hold."""

import base64
import contextlib
import functools
import json
import pickle
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from shim.introspection import find_reachable

# A loader's tag. Without it, the seed decides a generator that a library may have made.
GIVEN_BY_CALLER = "the caller gave the sampler its generator"
GLOBALS = {"random": random, "numpy": np.random, "torch": torch.default_generator}
# These are seeded as the global generators, even if an object holds one.
_BEHIND_GLOBALS = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
_KINDS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def reachable(
    root: object, name: str, avoid: object = None, in_code: bool = False
) -> dict[str, Any]:
    """Return the generators reachable through the attributes of `root`, by their path."""
    held: dict[str, Any] = {}
    for path, each in find_reachable(can_be_seeded, root, name, (avoid, *_BEHIND_GLOBALS), in_code):
        # An instance's attribute comes first. One of its class's, under that name, comes later.
        while path in held:
            path += "'"
        held[path] = each
    return held


def can_be_seeded(node: object) -> bool:
    return issubclass(type(node), _KINDS) and not issubclass(type(node), random.SystemRandom)


def is_on_cpu(generator: object) -> bool:
    """A forked worker must not touch a device's generator."""
    return str(getattr(generator, "device", "cpu")) == "cpu"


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


def marks(generators: Iterable[Any]) -> list[object]:
    """Quicker than `states`, and good only for seeing whether any has moved."""
    return [_mark(generator) for generator in generators]


def _mark(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return generator.getstate()


def _plain_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _without_arrays(generator.get_state(legacy=False))
    return generator.getstate()


def _without_arrays(state: object) -> Any:
    if isinstance(state, dict):
        return {name: _without_arrays(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def encoded(plain: Mapping[str, Any]) -> dict[str, str]:
    """Pack `states` as text. Loader states hold this, so its form is fixed."""
    packed = {path: zlib.compress(json.dumps(state).encode(), 1) for path, state in plain.items()}
    return {path: base64.b64encode(data).decode() for path, data in packed.items()}


def decoded(texts: Mapping[str, str]) -> dict[str, Any]:
    packed = {path: base64.b64decode(text) for path, text in texts.items()}
    return {path: json.loads(zlib.decompress(data)) for path, data in packed.items()}


def restore(generators: Mapping[str, Any], texts: Mapping[str, str]) -> None:
    """Give each generator the state that `encoded` has for its path, if there is one."""
    set_states(generators, decoded(texts))


def set_states(generators: Mapping[str, Any], plain: Mapping[str, Any]) -> None:
    for path in generators.keys() & plain.keys():
        generator = generators[path]
        state = plain[path]
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(state, dict):
            generator.set_state(state)
        else:
            generator.setstate((state[0], tuple(state[1]), state[2]))
