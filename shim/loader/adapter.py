"""How a framework that reads a loader steers it. integrations/ has the implementations."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from shim.engines.streams.inline import Snapshots
from shim.sampling.position import Position
from shim.sampling.sharding import Shard


class Start(enum.Enum):
    """When an iterator that a framework asks for begins its epoch."""

    NOW = enum.auto()
    WHEN_READ = enum.auto()
    NEVER = enum.auto()  # It is empty.


class Outlook(NamedTuple):
    """Where a loader's next loop would start. An iterator that was never read does not count."""

    epoch: int
    resume: Position | None  # This has been loaded, and no loop has read from it yet.


@dataclasses.dataclass(frozen=True)
class Decision:
    """What a framework wants of the loop that is starting. The default changes nothing."""

    resume: Position | None = None  # This position is to be loaded first.
    epoch: int | None = None  # The loop is to be the whole of this epoch.
    when: Start = Start.NOW


NO_CHANGE = Decision()


class FrameworkAdapter:
    """The framework that reads one loader. This default stands for none, and does nothing."""

    shards_rows = False  # It splits the rows between ranks, so we must not.
    snapshots = Snapshots.WHEN_ASKED  # When a stream's state is to be taken without workers.

    def device(self) -> torch.device | None:
        """Where it wants batches, unless the options say otherwise."""
        return None

    def shard(self) -> Shard | None:
        """The data-parallel rank and size that it has worked out."""
        return None

    def epoch_target(self) -> object | None:
        """Its own count of epochs, with `epoch` and `set_epoch`. It is trusted before others."""
        return None

    def skips_batches(self) -> bool:
        """Whether it throws this epoch's first batches away, and so has chosen the epoch."""
        return False

    def synchronized_generator(self) -> torch.Generator | None:
        """The generator that it gave the sampler so that ranks shuffle alike. A seed decides it."""
        return None

    def batches_per_step(self) -> int:
        return 1

    def read_ahead(self) -> int:
        """How many batches it has in hand, which its loop has not had yet."""
        return 0

    def before_epoch(self, loader: DataLoader[Any], outlook: Outlook) -> Decision:
        return NO_CHANGE

    def on_state_loaded(self, state_dict: Callable[[], dict[str, Any]]) -> None:
        """The loader's state has changed, though no batch was read."""


NO_FRAMEWORK = FrameworkAdapter()
