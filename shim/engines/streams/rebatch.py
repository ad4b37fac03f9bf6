"""Stages: joining a stream's partial batches into one tail, and replaying an epoch to resume."""

from typing import Any

from shim import interrupts
from shim.engines.streams.tasks import StreamBook
from shim.fetch.iterable import StreamReader
from shim.fetch.result import Kind, Outcome, Source, Stage
from shim.sampling.plan import Job, Listener


class RegroupedSource(Stage):
    """Full batches pass through. Loose rows are collated here, as soon as there are enough.

    Joining rows, not finished batches, is what makes this right for a collate_fn that pads.
    """

    def __init__(self, source: Source, producer: StreamReader, book: StreamBook, size: int) -> None:
        super().__init__(source)
        self._producer, self._book, self._size = producer, book, size
        self._rows: list[Any] = []
        self._joined = 0

    def take(self) -> Outcome:
        share = self._book.share
        step = self._size * (share.world if share else 1)
        while len(self._rows) < step:
            outcome = self._source.take()
            if outcome.kind is Kind.ROWS:
                self._rows += outcome.value
                if outcome.skipped:
                    return Outcome(Kind.EMPTY, skipped=outcome.skipped)
            elif outcome.kind is Kind.END and self._rows:
                break
            else:
                outcome.mark = None  # It knows nothing of the rows that are waiting here.
                return outcome
        rows, self._rows = self._rows[:step], self._rows[step:]
        self._joined += 1
        try:
            outcome = self._producer.join(rows, Job(self._joined, share))
        except Exception as error:
            interrupts.pass_on()
            return Outcome(Kind.ERROR, error)
        self._book.count(outcome)
        outcome.told().notices = tuple(self._producer.notices)
        return outcome

    def close(self) -> None:
        self._rows = []
        super().close()


class ReplayedSource(Stage):
    """Resumes by making the batches that were delivered again, and passing them on as empty."""

    def __init__(
        self, source: Source, count: int, in_steps: bool, expected: str | None, listener: Listener
    ) -> None:
        """With `in_steps`, a batch whose samples are all skipped is not part of the `count`."""
        super().__init__(source)
        self._left, self._in_steps, self._expected = count, in_steps, expected
        self._listener = listener
        self._error: Outcome | None = None

    def take(self) -> Outcome:
        outcome = self._source.take()
        if self._left <= 0:
            return outcome
        if outcome.kind is Kind.END:
            self._left = 0
            if self._error is not None:  # It was new, and has ended the stream.
                return self._error
            if not self._in_steps:  # Another rank may just have had more.
                self._warn()
            return outcome
        if outcome.kind is Kind.ERROR and not outcome.counts:
            self._error = outcome
        is_step = outcome.kind is not Kind.EMPTY
        self._left -= is_step or not self._in_steps
        if not self._left and self._expected not in (None, outcome.fingerprint):
            self._warn()
        return Outcome(Kind.EMPTY, job=outcome.job, was_step=is_step)

    def _warn(self) -> None:
        self._listener.notify(
            "The stream has not repeated the rows that the state was saved after, so this epoch "
            "may repeat some and miss others. Pass a seed, or give the dataset state_dict and "
            "load_state_dict."
        )

    def take_if_ready(self) -> Outcome | None:
        return None if self._left > 0 else self._source.take_if_ready()
