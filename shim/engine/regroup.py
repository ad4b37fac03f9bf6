"""Stages for streams: joining partial batches into one tail, and replaying to resume."""

from typing import Any

from shim.engine.outcome import Kind, Outcome, Source, Stage
from shim.engine.reader import StreamReader
from shim.engine.streams import StreamBook
from shim.sampling.plan import Job, Listener
from shim.sampling.position import Position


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
            return Outcome(Kind.ERROR, error)
        self._book.count(outcome)
        return outcome

    def close(self) -> None:
        self._rows = []
        super().close()


class ReplayedSource(Stage):
    """Resumes a stream that has no state of its own, by reading past what was delivered."""

    def __init__(self, source: Source, position: Position, listener: Listener) -> None:
        super().__init__(source)
        self._to_skip, self._expected = position.batches, position.last_indices
        self._listener = listener

    def take(self) -> Outcome:
        while self._to_skip:
            outcome = self._source.take()
            self._to_skip = 0 if outcome.kind is Kind.END else self._to_skip - 1
            if not self._to_skip and self._expected not in (None, outcome.fingerprint):
                self._listener.notify(
                    "The stream has not repeated the rows that the state was saved after, so this "
                    "epoch may repeat some and miss others. Pass a seed, or give the dataset "
                    "state_dict and load_state_dict."
                )
            if outcome.kind is Kind.END:
                return outcome
        return self._source.take()

    def take_if_ready(self) -> Outcome | None:
        return None if self._to_skip else self._source.take_if_ready()
