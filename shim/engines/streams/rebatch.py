"""Stages: joining a stream's partial batches into one tail, and replaying an epoch to resume."""

from typing import Any

from shim import interrupts
from shim.engines.base import NOT_READY, Source, Stage
from shim.engines.streams.tasks import StreamTasks
from shim.fetch.iterable import IterableFetcher
from shim.fetch.result import FetchResult, ResultKind
from shim.sampling.plan import BatchTask, DropReporter


class RebatchedSource(Stage):
    """Full batches pass through. Loose rows are collated here, as soon as there are enough.

    Joining rows, not finished batches, is what makes this right for a collate_fn that pads.
    """

    def __init__(
        self, source: Source, fetcher: IterableFetcher, tasks: StreamTasks, size: int
    ) -> None:
        super().__init__(source)
        self._fetcher = fetcher
        self._tasks = tasks
        self._size = size
        self._rows: list[Any] = []
        self._joined = 0

    def take(self, wait: bool = True) -> FetchResult:
        if not wait:
            return NOT_READY
        shard = self._tasks.shard
        step = self._size * (shard.world if shard else 1)
        while len(self._rows) < step:
            result = self._source.take()
            if result.kind is ResultKind.ROWS:
                self._rows += result.value
                if result.skipped:
                    return FetchResult(ResultKind.EMPTY, skipped=result.skipped)
            elif result.kind is ResultKind.END and self._rows:
                break
            else:
                result.stream_state = None  # It knows nothing of the rows that are waiting here.
                return result
        rows = self._rows[:step]
        self._rows = self._rows[step:]
        self._joined += 1
        try:
            result = self._fetcher.join(rows, BatchTask(self._joined, shard))
        except Exception as error:
            interrupts.pass_on()
            return FetchResult(ResultKind.ERROR, error)
        self._tasks.count_drops(result)
        return result

    def close(self) -> None:
        self._rows = []
        super().close()


class ReplayedSource(Stage):
    """Resumes by making the batches that were delivered again, and passing them on as empty."""

    def __init__(
        self,
        source: Source,
        count: int,
        in_steps: bool,
        expected: str | None,
        reporter: DropReporter,
    ) -> None:
        """With `in_steps`, a batch whose samples are all skipped is not part of the `count`."""
        super().__init__(source)
        self._left = count
        self._in_steps = in_steps
        self._expected = expected or ""
        self._reporter = reporter
        self._error: FetchResult | None = None

    def take(self, wait: bool = True) -> FetchResult:
        if self._left <= 0:
            return self._source.take(wait)
        if not wait:
            return NOT_READY
        result = self._source.take()
        if result.kind is ResultKind.END:
            self._left = 0
            if self._error is not None:  # It was new, and has ended the stream.
                return self._error
            if not self._in_steps:  # Another rank may just have had more.
                self._warn()
            return result
        if result.kind is ResultKind.ERROR and not result.counts:
            self._error = result
        is_step = result.kind is not ResultKind.EMPTY
        self._left -= is_step or not self._in_steps
        # Only those with one tag compare. Format 1's have none, and cover a path that is gone.
        tag = self._expected.rpartition(":")[0]
        found = result.fingerprint or ""
        if not self._left and tag and found.startswith(tag) and found != self._expected:
            self._warn()
        return FetchResult(
            ResultKind.EMPTY,
            diagnostics=result.diagnostics,
            task=result.task,
            worker=result.worker,
            was_step=is_step,
        )

    def _warn(self) -> None:
        self._reporter.notify(
            "The stream has not repeated the rows that the state was saved after, so this epoch "
            "may repeat some and miss others. Make its order depend on nothing but a seed and the "
            "epoch, or give the dataset state_dict and load_state_dict."
        )
