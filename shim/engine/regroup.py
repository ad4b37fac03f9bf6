"""Joining the workers' partial batches of a stream, so that an epoch has one tail."""

from typing import Any

from shim.engine.producer import Kind, Outcome, Producer, Source


class RegroupedSource:
    """Full batches pass through. Loose rows are collated here, as soon as there are enough.

    Joining rows, not finished batches, is what makes this right for a collate_fn that pads.
    """

    def __init__(self, source: Source, producer: Producer, batch_size: int) -> None:
        self._source, self._producer, self._batch_size = source, producer, batch_size
        self._rows: list[Any] = []
        self._joined = 0

    def take(self) -> Outcome:
        while len(self._rows) < self._batch_size:
            outcome = self._source.take()
            if outcome.kind is Kind.ROWS:
                self._rows += outcome.value
            elif outcome.kind is Kind.END and self._rows:
                break
            else:
                return outcome
        rows, self._rows = self._rows[: self._batch_size], self._rows[self._batch_size :]
        self._joined += 1
        return self._producer.join(rows, self._joined)

    def take_if_ready(self) -> None:
        return None

    def delivered(self) -> None:
        self._source.delivered()

    def close(self) -> None:
        self._rows = []
        self._source.close()
