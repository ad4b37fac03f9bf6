"""The inline engine for a stream, which resumes it and takes its snapshots."""

import enum
from collections.abc import Callable

from shim.engines.base import PendingTask
from shim.engines.inline import InlineEngine
from shim.engines.streams.replay import resume
from shim.engines.streams.tasks import StreamTasks
from shim.fetch.iterable import IterableFetcher, digest_of
from shim.memory.pool import Pool


class Snapshots(enum.Enum):
    """When a stream's own state is taken without workers. See Note [Snapshots of a stream]."""

    WHEN_ASKED = enum.auto()
    # It is also taken after the first batch, if a new copy of the dataset could not repeat the
    # pass.
    FIRST = enum.auto()
    # When asked and there is time for it, since a framework asks at every batch.
    WHEN_ASKED_IF_DUE = enum.auto()
    # Whenever there is time, since a framework has read ahead by the time that it asks.
    IF_DUE = enum.auto()


class InlineStreamEngine(InlineEngine):
    def __init__(
        self, reader: IterableFetcher, pool: Callable[[], Pool], tasks: StreamTasks, when: Snapshots
    ) -> None:
        super().__init__(reader, pool)
        self._reader = reader
        self._fingerprint: str | None = None
        (start,) = tasks.starts_to_load()
        self._to_resume = start._replace(checksum=0) if start.taken else None
        if not tasks.finished:
            reader.open(start.snapshot)
        self._when = when if reader.takes_snapshots else Snapshots.WHEN_ASKED
        if reader.takes_snapshots:
            tasks.state_errors = reader.state_errors
            is_polled = when is Snapshots.WHEN_ASKED_IF_DUE
            tasks.take_snapshot = reader.snapshot_if_due if is_polled else reader.snapshot

    def poll(self, seconds: float, needed: PendingTask | None) -> None:
        if needed is None:
            return
        task = needed.task
        self.is_busy = True  # An interrupt now may end the stream.
        if self._to_resume is not None:
            resume(self._reader, self._to_resume, task.indices)
            self._to_resume = None
        super().poll(seconds, needed)
        # A checksum of every batch would cost too much here, so a replay compares the first alone.
        if not task.position and not self._reader.takes_snapshots and needed.result:
            self._fingerprint = f"first:{digest_of(needed.result.value)}"
        if needed.result:
            needed.result.fingerprint = self._fingerprint
        is_first = self._when is Snapshots.FIRST and not task.position
        if (is_first or self._when is Snapshots.IF_DUE) and needed.result and needed.result.info:
            needed.result.info.snapshot = self._reader.snapshot_if_due(task.position + 1)
        self.is_busy = False
