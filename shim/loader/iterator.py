"""What `iter(loader)` returns: results from the engine, placed on the device and counted."""

import functools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shim import interrupts
from shim.backends.placer import Placer, Transform
from shim.engines.base import NOT_READY, Source
from shim.errors import LoadingError
from shim.fetch.result import FetchResult, ResultKind
from shim.loader.epoch import Epoch
from shim.loader.progress import Progress
from shim.loader.resources import Resources
from shim.loader.tracker import PositionTracker
from shim.patches.torch_iterators import LoaderIterator
from shim.patches.torch_profiler import is_recording
from shim.sampling import generators, orders
from shim.sampling.seeds import RandomState

_MADE_BEFORE_THE_LOAD = (
    "This iterator was made before load_state_dict was called, so it goes on from where it was. "
    "Only a new one starts from the loaded state."
)


class BatchIterator(LoaderIterator):
    """One epoch. After an error in one batch, the next call goes on with the following batch."""

    def __init__(
        self, source: Source, resources: Resources, epoch: Epoch[Any], tracker: PositionTracker
    ) -> None:
        spec = epoch.spec
        seed = epoch.seed
        placer = resources.placer.for_epoch()
        self.progress = epoch.new_progress()
        self._source = source
        self._placer = placer
        self._seed = seed
        self._recorder = epoch.recorder
        self._tracker = tracker
        self._on_close = resources.begin_epoch()
        self._length = functools.partial(spec.length, epoch.passes.is_sharded)
        self._transform = spec.options.device_transform
        # How early a batch is ready is a matter of timing, which must not order unseeded draws.
        may_run_early = seed is not None or self._transform is None
        self._ahead = spec.options.prefetch if placer.overlaps and may_run_early else 0
        self._lock = threading.RLock()  # Threads may share an iterator.
        # A result waits here until it is given: a warning that was made an error may come first.
        self._ready: FetchResult | None = None
        self._staged: deque[FetchResult] = deque()
        self._sent = self.progress.reached.batches
        self._is_handing_over = False
        self._closed = False
        self._random: RandomState | None = None
        if seed is not None and self._transform is not None:
            held = generators.reachable(self._transform, "device_transform")
            self._random = RandomState(held | placer.generators())
        self._last_returned: float | None = None
        self._is_order_known = seed is None or spec.is_stream or orders.is_known(spec.sampler)
        self._is_placed = type(placer) is not Placer or self._transform is not None
        self._recorder.on_device(placer.describe())

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        progress = self.progress
        result = None
        try:
            with self._lock:
                if self._ready is None and is_recording():
                    with torch.profiler.record_function("shim: waiting for a batch"):
                        self._prepare()
                elif self._ready is None:
                    self._prepare()
                is_step = self._ready is not None and self._ready.counts
                if is_step and not self._tracker.give_batch(progress):
                    self._recorder.notify(_MADE_BEFORE_THE_LOAD)
                if self._recorder.unsent_warnings:
                    self._recorder.flush_warnings()
                given = progress.reached
                result = self._ready
                self._ready = None
        except BaseException:
            self._ready = self._ready or result
            raise
        # See Note [The position is always whole]. From here on, nothing may be called.
        if result is None:
            raise StopIteration
        if result.counts:
            progress.given = (given, progress.given[0])
        if result.kind is ResultKind.BATCH:
            return result.value
        try:
            raise result.value
        finally:
            result.value = None  # Or the traceback's cycle would keep the workers alive.

    def _prepare(self) -> None:
        """Have the next batch or error ready, or else finish the epoch."""
        recorder = self._recorder
        progress = self.progress
        if progress.is_finished:
            return
        if self._closed or self._is_handing_over:
            what = "The loader was closed" if self._closed else "A batch was lost to an interrupt"
            raise LoadingError(f"{what} in the middle of this epoch. Start a new loop.")
        progress.was_read = True
        started = time.perf_counter()
        try:
            while (result := self._next_result()).kind is ResultKind.EMPTY:
                self._is_handing_over = False
        finally:
            now = time.perf_counter()
            stats = recorder.stats
            stats.wait_seconds += now - started
            if self._last_returned is None:
                stats.profile.epochs += 1
                stats.profile.startup_seconds += now - started
            stats.profile.loop_seconds += now - (self._last_returned or started)
            self._last_returned = now
        if result.kind is ResultKind.END:
            progress.is_finished = True
            self._placer.finish()
            self.close()
            recorder.finish()
            return
        self._ready = result
        self._is_handing_over = False
        if result.kind is ResultKind.BATCH:
            recorder.deliver(result)
            if self._seed is not None and threading.current_thread() is not threading.main_thread():
                self._warn_of_shared_generators()
        elif isinstance(result.value, StopIteration):
            result.value = _stopped_early(result.value)

    def _warn_of_shared_generators(self) -> None:
        is_inline = self._recorder.may_draw and not self._recorder.stats.profile.workers
        if is_inline or self._transform is not None or not self._is_order_known:
            self._recorder.notify(
                "This seeded loader is read from a background thread, where it seeds the global "
                "generators and puts them back. If another thread draws from them meanwhile, "
                "neither is reproducible. Use workers, or read it in the thread that trains."
            )

    def _next_result(self) -> FetchResult:
        is_staged = bool(self._staged)
        result = self._staged.popleft() if is_staged else self._source.take()
        self._is_handing_over = True
        if result.kind is not ResultKind.END:
            result = self._send(result) if self._is_placed and not is_staged else result
            if result.counts or result.task is None:
                self.progress.advance(result)
            self._source.delivered()
        try:
            # A placer must get back all that it was sent, in order.
            if self._is_placed and result.kind is ResultKind.BATCH:
                result.value = self._placer.receive(result.value)
        except Exception as error:
            interrupts.pass_on()
            result.kind = ResultKind.ERROR
            result.value = error
        if result.skipped and (too_many := self._recorder.skip(result.skipped)):
            return FetchResult(ResultKind.ERROR, too_many, counts=False)
        if self._ahead and result.kind is ResultKind.BATCH:
            self._stage()
        return result

    def _stage(self) -> None:
        """Start the copies of the batches that the workers have ready."""
        staged = self._staged
        while len(staged) < self._ahead and not (
            staged and staged[-1].kind is not ResultKind.BATCH
        ):
            try:
                result = self._source.take(wait=False)
            except Exception:
                interrupts.pass_on()
                return  # The source raises again at the right place in the order.
            if result is NOT_READY:
                return
            staged.append(self._send(result))

    def _send(self, result: FetchResult) -> FetchResult:
        self._sent += 1
        if result.kind is not ResultKind.BATCH:
            return result
        started = time.perf_counter()
        transform: Transform | None = self._transform
        if self._random is not None and self._seed is not None and transform is not None:
            position = result.task.position if result.task else self._sent
            seed = self._seed.own("device_transform", position)
            transform = functools.partial(self._random.call, seed, transform)
        try:
            result.value = self._placer.send(result.value, transform)
        except Exception as error:
            interrupts.pass_on()
            result.kind = ResultKind.ERROR
            result.value = error
        result.transfer_seconds += time.perf_counter() - started
        return result

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._tracker.close(self.progress)
            self._staged.clear()
            self._source.close()
            self._placer.close()
            # The placer may have had to fall back since the start.
            self._recorder.on_device(self._placer.describe())
            self._on_close()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting() and hasattr(self, "_closed"):
            self.close()


def _stopped_early(cause: StopIteration) -> LoadingError:
    error = LoadingError(
        "The dataset, collate_fn or device_transform raised StopIteration, which would have cut "
        "the epoch short. Look for a bare next() in the traceback above."
    )
    error.__cause__ = cause
    return error


class RollingIterator(LoaderIterator):
    """The rest of a resumed epoch, or the next epoch if nothing of it turns out to be left."""

    def __init__(
        self,
        rest: Iterator[Any],
        length: Callable[[], int],
        next_epoch: Callable[[], Iterator[Any]] | None,
        progress: Progress | None = None,
    ) -> None:
        self._current = rest
        self._length = length
        self._next_epoch = next_epoch
        self._progress = progress

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        # Not next(): a signal handler may run after that. See Note [The position is always whole].
        if self._progress is not None and self._progress.steps_given:
            self._next_epoch = None  # It holds the loader, which may hold this iterator.
        try:
            return self._current.__next__()
        except StopIteration:
            if self._next_epoch is None:
                raise
        self._current = self._next_epoch()
        self._next_epoch = None
        return self._current.__next__()
