"""Where the readers of a stream are, and the form in which a loader state holds that.

Note [Snapshots of a stream]
A dataset's own state can cost more to take than a batch does to make. So a reader's position is a
snapshot from some earlier batch, plus a count. Going back there means loading the snapshot, and
making the batches since then again.
"""

import dataclasses
import functools
import pickle
from typing import Any, NamedTuple

from shim.memory.serialization import dumps
from shim.sampling import generators


@dataclasses.dataclass(frozen=True)
class Snapshot:
    state: bytes  # The dataset's own, pickled.
    taken: int = 0  # The tasks that its reader had done in this epoch.
    checksum: int = 0  # See Note [Replaying a stream].
    draws: dict[str, Any] | None = None  # The global generators of a worker that has no seed.
    is_final: bool = False  # The pass had ended: this epoch's, or with none taken, the one before.
    is_cut: bool = False  # It is from the pass before, where the caller left that.
    iterator: bytes | None = None  # The own state of what `__iter__` returned, pickled.

    @functools.cached_property
    def iterators_state(self) -> Any:
        return self.iterator and pickle.loads(self.iterator)

    @functools.cached_property
    def stored(self) -> tuple[Any, dict[str, Any]]:
        """The dataset's state, and the rest. accelerate asks for these at every batch."""
        rest = {"taken": self.taken, "checksum": self.checksum, "is_final": self.is_final}
        rest["is_cut"] = self.is_cut
        return pickle.loads(self.state), rest | {"draws": generators.encoded(self.draws or {})}


class ReaderState(NamedTuple):
    """How far one reader has got. A reader is a worker, or the training process itself."""

    taken: int = 0
    checksum: int = 0
    active: bool = True
    snapshot: Snapshot | None = None

    @property
    def end_of_last_pass(self) -> Snapshot | None:
        """What the reader's next pass starts from, if that is known."""
        snapshot = self.snapshot
        if snapshot is None or snapshot.taken != self.taken:
            return None
        return dataclasses.replace(snapshot, taken=0, checksum=0, is_cut=not snapshot.is_final)


class StreamState(NamedTuple):
    readers: tuple[ReaderState, ...]
    turn: int = 0
    is_sharded: bool = False


def stored(stream: StreamState) -> dict[str, Any] | None:
    """Return None if there is no snapshot, so that only a count of batches could lead there."""
    readers = stream.readers
    if not any(reader.snapshot for reader in readers):
        return None
    snapshots = [reader.snapshot.stored if reader.snapshot else (None, None) for reader in readers]
    return {
        "turn": stream.turn,
        "taken": [reader.taken for reader in readers],
        "active": [reader.active for reader in readers],
        "dealt": stream.is_sharded,
        "states": [state for state, _ in snapshots],
        "iterators": [reader.snapshot and reader.snapshot.iterators_state for reader in readers],
        "checksums": [reader.checksum for reader in readers],
        "snapshots": [rest for _, rest in snapshots],
    }


def keeps_draws(stream: dict[str, Any] | None) -> bool:
    """Whether workers that resume from `stream` make their draws as the unbroken run did."""
    return stream is None or "snapshots" in stream


def opened(stream: dict[str, Any]) -> StreamState:
    readers = []
    for index, state in enumerate(stream["states"]):
        taken = stream["taken"][index]
        active = stream["active"][index]
        if "snapshots" in stream:
            checksum = stream["checksums"][index]
            rest = stream["snapshots"][index]
            rest = rest and rest | {"draws": generators.decoded(rest["draws"]) or None}
        else:  # Format 1 has a state from each reader's last batch.
            checksum = 0
            rest = None if state is None else {"taken": taken, "is_final": not active}
        if rest and (own := stream.get("iterators", [None] * (index + 1))[index]) is not None:
            rest["iterator"] = dumps(own)
        readers.append(
            ReaderState(taken, checksum, active, rest and Snapshot(dumps(state), **rest))
        )
    return StreamState(tuple(readers), stream["turn"], stream["dealt"])
