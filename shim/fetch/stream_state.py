"""Where the readers of a stream are, and the form in which a loader state holds that.

Note [Snapshots of a stream]
A dataset's own state can cost more to take than a batch does to make. So a reader's place is a
snapshot from some earlier batch, plus a count. Going back there means loading the snapshot, and
making the batches since then again.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

from shim.memory.serialization import dumps, loads
from shim.sampling import generators


@dataclasses.dataclass(frozen=True)
class Snapshot:
    state: bytes  # The dataset's own, pickled.
    taken: int = 0  # The tasks that its reader had done in this epoch.
    checksum: int = 0  # See Note [Replaying a stream].
    draws: dict[str, Any] | None = None  # The global generators of a worker that has no seed.
    is_final: bool = False  # The pass had ended: this epoch's, or with none taken, the one before.

    @functools.cached_property
    def stored(self) -> tuple[Any, dict[str, Any]]:
        """The dataset's state, and the rest. accelerate asks for these at every batch."""
        rest = {"taken": self.taken, "checksum": self.checksum, "is_final": self.is_final}
        return loads(self.state), rest | {"draws": generators.encoded(self.draws or {})}


class ReaderState(NamedTuple):
    """One reader's. A reader is a worker, or the training process itself."""

    taken: int = 0
    checksum: int = 0
    active: bool = True
    snapshot: Snapshot | None = None

    @property
    def end_of_last_pass(self) -> Snapshot | None:
        """What the reader's next pass starts from, if that is known."""
        snapshot = self.snapshot
        if snapshot is None or not snapshot.is_final or snapshot.taken != self.taken:
            return None
        return dataclasses.replace(snapshot, taken=0, checksum=0)


class StreamState(NamedTuple):
    places: tuple[ReaderState, ...]
    turn: int = 0
    is_sharded: bool = False


def stored(mark: StreamState) -> dict[str, Any] | None:
    """Return None if there is no snapshot, so that only a count of batches could lead there."""
    places = mark.places
    if not any(place.snapshot for place in places):
        return None
    snapshots = [place.snapshot.stored if place.snapshot else (None, None) for place in places]
    return {
        "turn": mark.turn,
        "taken": [place.taken for place in places],
        "active": [place.active for place in places],
        "dealt": mark.is_sharded,
        "states": [state for state, _ in snapshots],
        "checksums": [place.checksum for place in places],
        "snapshots": [rest for _, rest in snapshots],
    }


def keeps_draws(mark: dict[str, Any] | None) -> bool:
    """Whether workers that resume from `mark` make their draws as the unbroken run did."""
    return mark is None or "snapshots" in mark


def opened(mark: dict[str, Any]) -> StreamState:
    places = []
    for reader, state in enumerate(mark["states"]):
        taken, active = mark["taken"][reader], mark["active"][reader]
        if "snapshots" in mark:
            checksum, rest = mark["checksums"][reader], mark["snapshots"][reader]
            rest = rest and rest | {"draws": generators.decoded(rest["draws"]) or None}
        else:  # Format 1 has a state from each reader's last batch.
            checksum, rest = 0, None if state is None else {"taken": taken, "is_final": not active}
        places.append(ReaderState(taken, checksum, active, rest and Snapshot(dumps(state), **rest)))
    return StreamState(tuple(places), mark["turn"], mark["dealt"])
