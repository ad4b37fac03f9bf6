"""What it takes to bring a new worker to where a dead one was in its stream.

Note [Replaying a stream]
A dataset with a state of its own resumes from its last one. Any other is read again from the start.
Each reply carries a checksum of all the batches so far, and the replay must arrive at the same one:
a stream that comes from a queue or from the clock will not, and then the epoch ends in an error.
"""

import dataclasses
import zlib
from collections.abc import Iterator

from shim.engine.outcome import Kind, StreamFacts
from shim.engine.parcel import Parcel
from shim.engine.streams import PROBE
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
    ended: bool = False

    def extend(self, job: Job, kind: Kind, facts: StreamFacts | None) -> None:
        if job.position == PROBE:
            self.probed = True
            return
        self.first, self.count = self.first or job, self.count + 1
        self.state = None if facts is None else facts.state
        if facts is not None:
            self.checksum, self.ended = facts.checksum, facts.exhausted or kind is Kind.END

    def jobs(self) -> Iterator[Job]:
        if self.probed:
            yield Job(PROBE)
        for step in range(self.count if self.first else 0):
            assert self.first is not None
            yield self.first._replace(position=self.first.position + step)
