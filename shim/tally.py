"""Counting one epoch into a loader's stats, and speaking up about rows that are left out."""

import dataclasses
import warnings

from shim.engine.outcome import Outcome
from shim.engine.skipping import Skipped
from shim.errors import BatchError, LoadingError
from shim.stats import Stats


@dataclasses.dataclass
class Tally:
    """Warnings wait for a delivery, so that one turned into an error never breaks the engine."""

    stats: Stats
    engine: str
    batch_size: int | None
    must_yield: bool  # An option, not the caller's own drop_last, is what drops rows.
    drop_warning: str | None
    warned: set[str]  # The loader's, so that nothing is said twice.
    max_skipped: int
    _skipped: int = 0
    _pending: list[str] = dataclasses.field(default_factory=list)
    _batches: int = 0
    _dropped: int = 0

    def drop(self, rows: int, of_any_rank: int | None = None) -> None:
        self.stats.dropped_rows += rows
        self._dropped += rows if of_any_rank is None else of_any_rank
        if rows and self.drop_warning and self.drop_warning not in self.warned:
            self.warned.add(self.drop_warning)
            self.notify(f"for_training=True drops {rows} rows {self.drop_warning}")

    def notify(self, text: str) -> None:
        if text not in self.warned:
            self.warned.add(text)
            self._pending.append(text)

    def restart(self, story: str) -> None:
        self.stats.restarts += 1
        self._pending.append(story)

    def skip(self, skipped: list[Skipped]) -> None:
        for index, cause in skipped:
            if self._skipped == self.max_skipped:
                raise LoadingError(
                    f"More than max_skipped={self.max_skipped} samples have raised in this epoch. "
                    f"The next, at index {index!r}, raised {cause}. Mend the data, or raise "
                    "max_skipped."
                )
            if not self.stats.skipped:
                self.notify(
                    f"The sample at index {index!r} was skipped, as it raised {cause}. "
                    "loader.stats.skipped lists it, and any others."
                )
            self._skipped += 1
            self.stats.skipped.append(index)

    def deliver(self, outcome: Outcome) -> None:
        self._batches += 1
        self.stats.batches += 1
        self.stats.rows += outcome.rows
        self.stats.padded_rows += outcome.padded
        if self._pending:
            self.speak()

    def finish(self) -> None:
        if self._dropped and not self._batches and self.must_yield:
            raise BatchError(
                f"The epoch would be empty: its {self._dropped} rows do not fill a batch of "
                f"{self.batch_size}, and a short batch is dropped. Use a smaller batch, or "
                "last_batch='keep' or 'pad'."
            )
        self.speak()

    def speak(self) -> None:
        while self._pending:
            warnings.warn(self._pending.pop(0), stacklevel=4)
