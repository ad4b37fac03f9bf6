"""Bringing a new reader to a position in its stream: a saved one, or where a dead worker was.

Note [Replaying a stream]
Each reply carries a checksum of all the batches so far, and a successor must arrive at it too.
A dataset with a state of its own first tries to do so from a recent snapshot. Otherwise the
stream is read again from the start. One that comes from a queue or from the clock will not match,
and then the epoch ends in an error.
"""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable
from typing import NamedTuple

from shim import interrupts
from shim.errors import LoadingError
from shim.fetch.config import FetchConfig
from shim.fetch.iterable import IterableFetcher
from shim.fetch.result import FetchResult, ResultKind, state_after
from shim.fetch.stream_state import ReaderState, Snapshot
from shim.fetch.worker_state import has_state_methods
from shim.memory.packing import SerializedBatch
from shim.memory.serialization import dumps
from shim.sampling import generators
from shim.sampling.plan import PROBE, BatchTask
from shim.sampling.sharding import Shard

# Larger buffers are sampled, so that the checksum costs microseconds.
_WHOLE = 16 << 10
_SAMPLES = 1024


def checksum(before: int, serialized: SerializedBatch) -> int:
    for view in serialized.views:
        # An odd step meets every byte of a number, not just the high ones.
        part = view if len(view) <= _WHOLE else view[:: len(view) // _SAMPLES | 1].tobytes()
        before = zlib.crc32(part, before)
    return before


@dataclasses.dataclass
class ReplayLog:
    """The tasks that one worker has answered in this epoch."""

    origin: ReaderState
    reached: ReaderState
    older: Snapshot | None = None  # The one before `reached.snapshot`.
    shard: Shard | None = None
    probed: bool = False

    def extend(self, task: BatchTask, result: FetchResult) -> None:
        if task.position == PROBE:
            self.probed = True
            return
        if result.info is not None and result.info.snapshot is not None:
            self.older = self.reached.snapshot
        self.reached = state_after(self.reached, result)
        self.shard = task.indices


class Replayed(NamedTuple):
    checksum: int
    has_ended: bool
    error: Exception | None


def replay(
    reader: IterableFetcher, start: Snapshot | None, taken: int, shard: Shard | None, sums: bool
) -> Replayed:
    """Make the batches from `start`, where `reader` was opened, until `taken` tasks are done."""
    total = start.checksum if start else 0
    has_ended = False
    error = None
    for position in range(start.taken if start else 0, taken):
        try:
            result = reader.fetch(BatchTask(position, shard))
            has_ended = result.kind is ResultKind.END
            total = checksum(total, SerializedBatch(result.value)) if sums else 0
        except Exception as caught:
            interrupts.pass_on()
            error = caught  # The caller has probably had it already.
    return Replayed(total, has_ended, error)


def resume(reader: IterableFetcher, reached: ReaderState, shard: Shard | None) -> None:
    """Bring a reader that was opened at `reached.snapshot` to `reached`, which was saved."""
    replayed = replay(reader, reached.snapshot, reached.taken, shard, sums=bool(reached.checksum))
    if replayed.has_ended and replayed.error is not None:
        raise replayed.error
    if replayed.has_ended or (reached.checksum and replayed.checksum != reached.checksum):
        reader.warn(
            "From its own state, the stream has not repeated the rows that the loader's state was "
            "saved after, so this epoch may repeat some and miss others. Make its state_dict cover "
            "its buffers and generators."
        )


def restore_from_log(
    log: ReplayLog,
    config: FetchConfig,
    open_at: Callable[[Snapshot | None], IterableFetcher],
    seeded: bool,
) -> IterableFetcher:
    """Return a reader at the end of `log`, or raise if there can be none."""
    origin = log.origin.snapshot
    goal = log.reached
    # A snapshot with no batch after it could not be checked.
    recent = [each for each in (goal.snapshot, log.older) if each and each.taken < goal.taken]
    is_unanswered = goal.taken == log.origin.taken
    has_state = has_state_methods(config.dataset) and not config.worker_chunk_size
    if origin is None and has_state and (recent or is_unanswered):
        with contextlib.suppress(Exception):
            origin = Snapshot(dumps(config.dataset.state_dict()))  # To undo an attempt.

    def attempt(start: Snapshot | None, taken: int) -> tuple[IterableFetcher, Replayed]:
        reader = open_at(start)
        if log.probed and start is origin:
            with contextlib.suppress(Exception):
                reader.fetch(BatchTask(PROBE))
        return reader, replay(reader, start, taken, log.shard, sums=True)

    def dry_run() -> tuple[int, bool]:
        with generators.preserved(generators.GLOBALS):
            return attempt(origin, goal.taken + 1)[1][:2]

    if recent:
        put_back = list(map(generators.snapshot, generators.GLOBALS.values()))
        reader, replayed = attempt(recent[0], goal.taken)
        if replayed.checksum == goal.checksum:
            return reader
        for each in put_back:
            each()
    # The dead worker may have taken rows, but left no checksum. See whether the start repeats.
    first, second = (dry_run(), dry_run()) if is_unanswered else ((0, False),) * 2
    is_empty = first[1]  # It may be that the dead worker drained it.
    if first == second and (seeded or not is_empty):
        reader, replayed = attempt(origin, goal.taken)
        if is_empty:
            reader.warn(
                "A restarted worker has found its stream empty. If the rows come from a source "
                "that reading uses up, such as a queue, the dead worker may have taken some."
            )
        if replayed.checksum == goal.checksum:
            return reader
    raise LoadingError(
        "A DataLoader worker died, and its stream gives other rows when it is read again, so some "
        "would be lost or repeated. Pass a seed if the stream is random, or give the dataset "
        "state_dict and load_state_dict."
    )
