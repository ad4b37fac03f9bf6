"""What it takes to bring a new worker to where a dead one was in its stream.

Note [Replaying a stream]
Each reply carries a checksum of all the batches so far, and a successor must arrive at it too.
A dataset with a state of its own first tries to do so by redoing only its last batch. Otherwise the
stream is read again from the start. One that comes from a queue or from the clock will not match,
and then the epoch ends in an error.
"""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable

from shim.engine import wire
from shim.engine.outcome import Kind, StreamFacts
from shim.engine.parcel import Parcel
from shim.engine.producer import Producer, Recipe
from shim.engine.reader import has_own_state
from shim.engine.streams import PROBE
from shim.sampling import generators
from shim.sampling.plan import Job

# Larger buffers are sampled, so that the checksum costs microseconds.
_WHOLE = 16 << 10
_SAMPLES = 1024


def checksum(before: int, parcel: Parcel) -> int:
    for view in parcel.views:
        # An odd step meets every byte of a number, not just the high ones.
        part = view if len(view) <= _WHOLE else view[:: len(view) // _SAMPLES | 1].tobytes()
        before = zlib.crc32(part, before)
    return before


@dataclasses.dataclass
class Trail:
    """The jobs that one worker has answered in this epoch."""

    probed: bool = False
    first: Job | None = None
    count: int = 0
    checksum: int = 0
    state: bytes | None = None
    before_last: tuple[bytes | None, int] = (None, 0)  # The state and checksum one job ago.
    ended: bool = False

    def extend(self, job: Job, kind: Kind, facts: StreamFacts | None) -> None:
        if job.position == PROBE:
            self.probed = True
            return
        self.first, self.count = self.first or job, self.count + 1
        self.before_last = self.state, self.checksum
        self.state = None if facts is None else facts.state
        if facts is not None:
            self.checksum, self.ended = facts.checksum, facts.exhausted or kind is Kind.END

    def jobs(self) -> list[Job]:
        first = self.first or Job(0)
        answered = [first._replace(position=first.position + step) for step in range(self.count)]
        return [Job(PROBE)] * self.probed + answered


def caught_up(
    trail: Trail,
    recipe: Recipe,
    open_stream: Callable[[bytes | None], Producer],
    state: bytes | None,
) -> Producer | None:
    """Return a reader at the end of `trail`, which began at `state`. None if there can be none."""
    if state is None and has_own_state(recipe):
        with contextlib.suppress(Exception):
            state = wire.dumps(recipe.dataset.state_dict())  # To undo an attempt that fails.

    def attempt(start: bytes | None, jobs: list[Job], total: int) -> tuple[Producer, int, bool]:
        reader, is_empty = open_stream(start), False
        for job in jobs:
            with contextlib.suppress(Exception):  # The caller has had this error already.
                made = reader.make(job)
                is_empty = made.kind is Kind.END
                total = total if job.position == PROBE else checksum(total, Parcel(made.value))
        return reader, total, is_empty

    def rehearsal(start: bytes | None, jobs: list[Job], total: int) -> tuple[Producer, int, bool]:
        with generators.preserved(generators.GLOBALS):
            return attempt(start, jobs, total)

    if trail.before_last[0] is not None:
        put_back = list(map(generators.snapshot, generators.GLOBALS.values()))
        reader, total, _ = attempt(trail.before_last[0], trail.jobs()[-1:], trail.before_last[1])
        if total == trail.checksum:
            return reader
        for each in put_back:
            each()
    if not trail.count:
        # The dead worker may have taken rows, but left no checksum. See whether the start repeats.
        # If it is empty, the dead worker may have drained it.
        first, second = (rehearsal(state, [Job(0)], 0)[1:] for _ in range(2))
        if first != second or first[1]:
            return None
    reader, total, _ = attempt(state, trail.jobs(), 0)
    return reader if total == trail.checksum else None
