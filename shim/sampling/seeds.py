"""Deriving seeds, and running code under them without disturbing the caller's random state."""

import dataclasses
import functools
import hashlib
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from shim.options import integer
from shim.patches import numpy_random
from shim.pickling import stored_as
from shim.sampling import generators, sharding

T = TypeVar("T")


def mix(*parts: int | str) -> int:
    """Hash `parts` to 64 bits. Changing this function changes every seeded batch."""
    text = ",".join([part if isinstance(part, str) else hex(part) for part in parts])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


class EpochSeed(NamedTuple):
    """All that the random draws of one epoch depend on."""

    seed: int
    epoch: int
    rank: int
    reshards: int = 0  # The number of processes has changed this often in this epoch.
    substream: int = 0  # This says which of a scope's loaders it is.

    @property
    def _loader(self) -> tuple[int | str, ...]:
        return ("substream", self.substream) if self.substream else ()

    @property
    def parts(self) -> tuple[int | str, ...]:
        return self.seed, self.epoch, self.rank, self.reshards, *self._loader

    def shared(self, *purpose: int | str) -> int:
        """A seed on which all ranks agree."""
        return mix(self.seed, self.epoch, *purpose, *self._loader)

    def own(self, *purpose: int | str) -> int:
        """A seed that differs between ranks."""
        return self.shared("rank", self.rank, *purpose, *["again"] * self.reshards)


def seed_globals(seed: int) -> None:
    """Seed `random`, NumPy and torch's CPU generator from 64 bits."""
    random.seed(seed)
    # NumPy and torch run the same Mersenne Twister from 32 bits, so each gets its own half.
    np.random.seed(seed >> 32)
    # torch.manual_seed would also visit every device, at a hundred times the cost.
    torch.default_generator.manual_seed(seed)


def snapshot_globals() -> list[Callable[[], object]]:
    """Quicker than `generators.snapshot`, for code that goes on to seed them anyway."""
    torchs = torch.default_generator
    return [
        functools.partial(random.setstate, random.getstate()),
        functools.partial(torchs.set_state, torchs.get_state()),
        numpy_random.snapshot() or generators.snapshot(np.random),
    ]


class RandomState:
    """The three global generators, plus named others, seeded and restored as one."""

    def __init__(self, others: Mapping[str, Any]) -> None:
        self._others = others

    def seed(self, seed: int) -> None:
        seed_globals(seed)
        for name, generator in self._others.items():
            generators.reseed(generator, mix(seed, name))

    def call(self, seed: int, function: Callable[..., T], *args: Any) -> T:
        """Call `function` under `seed`, then put every generator back as it was."""
        saved = snapshot_globals()
        saved += map(generators.snapshot, self._others.values())
        try:
            self.seed(seed)
            return function(*args)
        finally:
            for put_back in saved:
                put_back()


def call_with_torch_seed(seed: int, function: Callable[..., T], *args: Any) -> T:
    """A far cheaper `RandomState.call`, for code that is known to draw from torch alone."""
    state = torch.default_generator.get_state()
    try:
        torch.default_generator.manual_seed(seed)
        return function(*args)
    finally:
        torch.default_generator.set_state(state)


@stored_as("WorkerInit")
@dataclasses.dataclass(frozen=True)
class WorkerInit:
    """A picklable `worker_init_fn` that seeds `random`, NumPy and torch in a plain loader.

    The draws depend on `seed`, the rank and the worker's id alone, so new workers repeat the
    draws of the previous epoch's. Use persistent workers, or a new seed for each epoch.
    """

    seed: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", integer("seed", self.seed))

    def __call__(self, worker_id: int) -> None:
        seed_globals(mix(self.seed, "worker", sharding.this_process().rank, worker_id))
