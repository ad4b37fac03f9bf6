"""What `iter(loader)` returns: outcomes from the engine, placed on the device and counted."""

import functools
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch

from shim.backends.placer import Placer, Transform
from shim.engine.outcome import Kind, Outcome, Source
from shim.errors import LoadingError
from shim.layout import Layout
from shim.patches.torch_profiler import is_recording
from shim.sampling import generators
from shim.sampling.position import Progress
from shim.sampling.seeds import EpochSeed, RandomState
from shim.tally import Tally


class BatchIterator:
    """One epoch. After an error in one batch, the next call goes on with the following batch."""

    def __init__(
        self,
        source: Source,
        placer: Placer,
        layout: Layout,
        seed: EpochSeed | None,
        tally: Tally,
        progress: Progress,
        length: Callable[[], int],
    ) -> None:
        self._source, self._placer, self._seed, self._tally = source, placer, seed, tally
        self._progress, self._length, self._is_stream = progress, length, layout.is_stream
        options = layout.options
        self._transform = options.device_transform
        # How early a batch is ready is a matter of timing, which must not order unseeded draws.
        may_run_early = seed is not None or self._transform is None
        self._ahead = options.prefetch if placer.overlaps and may_run_early else 0
        # A batch waits here while its warnings are given, since one may have been made an error.
        self._announced: list[Any] = []
        self._staged: deque[Outcome] = deque()
        self._sent = progress.start.batches
        self._finished = self._closed = self._is_handing_over = False
        self._random: RandomState | None = None
        if seed is not None and self._transform is not None:
            held = generators.held_by(self._transform, "device_transform")
            self._random = RandomState(held | placer.generators())
        self._last_returned: float | None = None
        self._is_placed = type(placer) is not Placer or self._transform is not None
        tally.on_device(placer.describe())

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return self._length()

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A loader's iterator cannot be pickled. Pickle the loader.")

    def __next__(self) -> Any:
        if is_recording():
            with torch.profiler.record_function("shim: waiting for a batch"):
                return self._next()
        return self._next()

    def _next(self) -> Any:
        if self._finished:
            raise StopIteration
        if self._closed or self._is_handing_over:
            what = "The loader was closed" if self._closed else "A batch was lost to an interrupt"
            raise LoadingError(f"{what} in the middle of this epoch. Start a new loop.")
        if self._announced:
            return self._announced.pop()
        tally, self._progress.was_read = self._tally, True
        started = time.perf_counter()
        try:
            while (outcome := self._next_outcome()).kind is Kind.EMPTY:
                self._is_handing_over = False
        except StopIteration as error:
            self._is_handing_over = False
            raise LoadingError(
                "The dataset, collate_fn or device_transform raised StopIteration, which would "
                "have cut the epoch short. Look for a bare next() in the traceback above."
            ) from error
        except Exception:
            self._is_handing_over = False
            raise
        finally:
            now, stats = time.perf_counter(), tally.stats
            stats.wait_seconds += now - started
            if self._last_returned is None:
                stats.profile.epochs += 1
                stats.profile.startup_seconds += now - started
            stats.profile.loop_seconds += now - (self._last_returned or started)
            self._last_returned = now
        self._is_handing_over = False
        if outcome.kind is Kind.BATCH:
            self._announced.append(outcome.value)
            tally.deliver(outcome)
            return self._announced.pop()
        self._finished = self._progress.finished = True
        self._placer.finish()
        self.close()
        tally.finish()
        raise StopIteration

    def _next_outcome(self) -> Outcome:
        is_staged = bool(self._staged)
        outcome = self._staged.popleft() if is_staged else self._source.take()
        self._is_handing_over = True
        outcome = outcome if is_staged else self._send(outcome)
        if outcome.kind is not Kind.END:
            self._progress.advance(
                None if self._is_stream else outcome.job, outcome.mark, outcome.fingerprint
            )
            self._source.delivered()
        if outcome.kind is Kind.BATCH:  # A placer must get back all that it was sent, in order.
            outcome.value = self._placer.receive(outcome.value)
        if outcome.skipped:
            self._tally.skip(outcome.skipped)
        if outcome.kind is Kind.ERROR:
            try:
                self._tally.speak()
                raise outcome.value
            finally:
                outcome.value = None  # Or the traceback's cycle would keep the workers alive.
        if self._ahead and outcome.kind is Kind.BATCH:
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
        self._sent += 1
        if outcome.kind is not Kind.BATCH or not self._is_placed:
            return outcome
        started = time.perf_counter()
        transform: Transform | None = self._transform
        if self._random is not None and self._seed is not None and transform is not None:
            position = self._sent if self._is_stream or not outcome.job else outcome.job.position
            seed = self._seed.own("device_transform", position)
            transform = functools.partial(self._random.call, seed, transform)
        try:
            outcome.value = self._placer.send(outcome.value, transform)
        except Exception as error:
            outcome.kind, outcome.value = Kind.ERROR, error
        outcome.transfer_seconds += time.perf_counter() - started
        return outcome

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._staged.clear()
            self._source.close()
            self._placer.close()
            # The placer may have had to fall back since the start.
            self._tally.on_device(self._placer.describe())

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting() and hasattr(self, "_closed"):
            self.close()


class RollingIterator:
    """The rest of a resumed epoch, or the next epoch if nothing of it turns out to be left."""

    def __init__(self, rest: BatchIterator, next_epoch: Callable[[], Iterator[Any]]) -> None:
        self._current: Iterator[Any] = rest
        self._next_epoch: Callable[[], Iterator[Any]] | None = next_epoch
        self._length = rest.__len__

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        next_epoch, self._next_epoch = self._next_epoch, None
        try:
            return next(self._current)
        except StopIteration:
            if next_epoch is None:
                raise
        self._current = next_epoch()
        return next(self._current)
