"""What `iter(loader)` returns: outcomes from the engine, placed on the device and counted."""

import dataclasses
import functools
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn, Self

from shim.backends.base import Placer, Transform
from shim.engine.producer import Kind, Outcome, Source
from shim.errors import BatchError, LoadingError
from shim.options import Options
from shim.sampling import generators
from shim.sampling.seeds import EpochSeed, RandomState
from shim.stats import Stats


@dataclasses.dataclass
class Tally:
    """Counts one epoch into the loader's stats, and speaks up about rows that were dropped."""

    stats: Stats
    engine: str
    batch_size: int | None
    must_yield: bool  # An option, not the caller's own drop_last, is what drops rows.
    warning: str | None
    batches: int = 0
    dropped: int = 0

    def drop(self, rows: int) -> None:
        self.dropped += rows
        self.stats.dropped_rows += rows

    def deliver(self, outcome: Outcome) -> None:
        self.batches += 1
        self.stats.batches += 1
        self.stats.rows += outcome.rows
        self.stats.padded_rows += outcome.padded
        if self.dropped and self.warning:
            self._warn()

    def finish(self) -> None:
        if self.dropped and not self.batches and self.must_yield:
            raise BatchError(
                f"The epoch would be empty: its {self.dropped} rows do not fill a batch of "
                f"{self.batch_size}, and a short batch is dropped. Use a smaller batch, or "
                "last_batch='keep' or 'pad'."
            )
        if self.dropped and self.warning:
            self._warn()

    def _warn(self) -> None:
        warning, self.warning = self.warning, None
        if self.stats.dropped_rows == self.dropped:  # Only in the first epoch that drops any.
            warnings.warn(f"for_training=True drops {self.dropped} rows {warning}", stacklevel=4)


class BatchIterator:
    """One epoch. After an error in one batch, the next call goes on with the following batch."""

    def __init__(
        self,
        source: Source,
        placer: Placer,
        options: Options,
        seed: EpochSeed | None,
        tally: Tally,
        length: Callable[[], int],
    ) -> None:
        self._source, self._placer, self._seed, self._tally = source, placer, seed, tally
        self._length = length
        self._transform = options.device_transform
        self._ahead = options.prefetch if placer.overlaps else 0
        self._staged: deque[Outcome] = deque()
        self._position = 0
        self._finished = self._closed = False
        self._random: RandomState | None = None
        if seed is not None and self._transform is not None:
            held = generators.held_by(self._transform, "device_transform")
            self._random = RandomState(held | placer.generators())
        placer.begin_epoch()
        self._note_path()

    def _note_path(self) -> None:
        self._tally.stats.path = f"{self._tally.engine} -> {self._placer.describe()}"

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return self._length()

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A loader's iterator cannot be pickled. Pickle the loader.")

    def __next__(self) -> Any:
        if self._finished:
            raise StopIteration
        if self._closed:
            raise LoadingError(
                "The loader was closed in the middle of this epoch. Start a new loop."
            )
        tally = self._tally
        started = time.perf_counter()
        try:
            outcome = self._next_outcome()
        except StopIteration as error:
            raise LoadingError(
                "The dataset, collate_fn or device_transform raised StopIteration, which would "
                "have cut the epoch short. Look for a bare next() in the traceback above."
            ) from error
        finally:
            tally.stats.wait_seconds += time.perf_counter() - started
        if outcome.kind is Kind.BATCH:
            tally.deliver(outcome)
            return outcome.value
        self._finished = True
        self.close()
        tally.drop(outcome.dropped)
        tally.finish()
        raise StopIteration

    def _next_outcome(self) -> Outcome:
        outcome = self._staged.popleft() if self._staged else self._send(self._source.take())
        if outcome.kind is Kind.END:
            return outcome
        self._source.delivered()
        if outcome.kind is Kind.ERROR:
            try:
                raise outcome.value
            finally:
                outcome.value = None  # Or the traceback's cycle would keep the workers alive.
        outcome.value = self._placer.receive(outcome.value)
        if self._ahead:
            self._stage()
        return outcome

    def _stage(self) -> None:
        """Start the copies of the batches that the workers have ready."""
        staged = self._staged
        while len(staged) < self._ahead and not (staged and staged[-1].kind is not Kind.BATCH):
            try:
                outcome = self._source.take_if_ready()
            except Exception:
                return  # The source raises again at the right place in the order.
            if outcome is None:
                return
            staged.append(self._send(outcome))

    def _send(self, outcome: Outcome) -> Outcome:
        self._position += 1
        if outcome.kind is not Kind.BATCH:
            return outcome
        transform: Transform | None = self._transform
        if self._random is not None and self._seed is not None and transform is not None:
            seed = self._seed.own("device_transform", self._position)
            transform = functools.partial(self._random.call, seed, transform)
        try:
            outcome.value = self._placer.send(outcome.value, transform)
        except Exception as error:
            return Outcome(Kind.ERROR, error)
        return outcome

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._staged.clear()
            self._source.close()
            self._placer.close()
            self._note_path()  # The placer may have had to fall back since the start.

    def __del__(self) -> None:
        if not sys.is_finalizing() and hasattr(self, "_closed"):
            self.close()
