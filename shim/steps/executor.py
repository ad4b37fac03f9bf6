"""`DataExecutor`: a number of steps, across epochs."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch

from shim.batches.walk import leaves
from shim.errors import BatchError, OptionsError
from shim.loader.dataloader import DeviceDataLoader, is_ours, runtime_of
from shim.options import flag, integer
from shim.sampling import epochs
from shim.sampling.sharding import this_process
from shim.steps import closures

# The progress bar is drawn this often on a terminal, and less often when stderr is a file.
_REDRAW_SECONDS = 0.2
_LOG_SECONDS = 10.0
_BAR_WIDTH = 20


class DataExecutor:
    """Yields a number of batches, starting new epochs as needed.

    Closures that a `break` or an exception leaves queued run when the loop's iterator is dropped.
    Inside `with executor:` they run at the end of the block, where their errors can be raised.

    Args:
        loader: Any iterable of batches that can be started again.
        num_steps: How many batches to yield. The default is `len(loader)`, which is one epoch.
        checkpoint_steps: The number of steps from one checkpoint step to the next. The final step
            is a checkpoint step too. With None or 0, no step is one.
        writer: The `SummaryWriter` that `summarize_scalar` and `summarize_tensor` write to.
        progress: Whether to show a progress bar on stderr.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        num_steps: int | None = None,
        checkpoint_steps: int | None = None,
        writer: closures.Writer | None = None,
        *,
        progress: bool = False,
    ) -> None:
        self._loader = loader
        self._writer = writer
        self._steps = _length(loader) if num_steps is None else integer("num_steps", num_steps, 1)
        self._checkpoint_steps = integer("checkpoint_steps", checkpoint_steps or 0, 0)
        self._shows_progress = flag("progress", progress)
        self._run = closures.Run()
        # Inside a `with` block, this has the loops that were started there. Otherwise it is None.
        self._loops_to_close: list[_Loop] | None = None
        self._batches: Iterator[Any] | None = None
        self._rows_in_step = 0
        self._samples = 0
        self._started_at = 0.0
        self._elapsed = 0.0
        self._waited = 0.0
        self._drawn_at = 0.0

    def __len__(self) -> int:
        return self._steps

    @property
    def iteration(self) -> int:
        """The number of the current step, counted from 0."""
        return self._run.iteration

    @property
    def is_final_step(self) -> bool:
        """Whether the current step is the last one."""
        return self.iteration + 1 == self._steps

    @property
    def is_checkpoint_step(self) -> bool:
        """Whether this is a `checkpoint_steps`-th step or the final one, if that option is set."""
        if not self._checkpoint_steps:
            return False
        return self.is_final_step or (self.iteration + 1) % self._checkpoint_steps == 0

    @property
    def samples_per_second(self) -> float:
        """The rate of samples over the steps that have ended."""
        return self._samples / self._elapsed if self._elapsed else 0.0

    @property
    def wait_seconds(self) -> float:
        """The time that the latest loop has spent waiting for the loader."""
        return self._waited

    def __enter__(self) -> Self:
        self._loops_to_close = []
        return self

    def __exit__(self, *exception: object) -> None:
        """Run the closures that a `break` has left queued. Here their errors can be raised."""
        loops = self._loops_to_close or []
        self._loops_to_close = None
        for loop in loops:
            loop.close()

    def __iter__(self) -> Iterator[Any]:
        self._run = closures.Run(self._writer, is_over=True)
        self._samples = 0
        self._elapsed = 0.0
        self._waited = 0.0
        loop = _Loop(self._step, self._end_step, self._run, self._steps)
        self._started_at = time.perf_counter()
        self._batches = None
        if self._loops_to_close is not None:
            self._loops_to_close.append(loop)
        return loop

    def _step(self) -> Any:
        """Begin a step, and return its batch."""
        self._run.is_checkpoint_step = self.is_checkpoint_step
        stats = runtime_of(self._loader).stats if is_ours(self._loader) else None
        rows_before = 0 if stats is None else stats.rows
        asked_at = time.perf_counter()
        batch = self._next_batch()
        self._waited += time.perf_counter() - asked_at
        counted_rows = 0 if stats is None else stats.rows - rows_before
        self._rows_in_step = counted_rows or _estimate_rows(batch)
        return batch

    def _next_batch(self) -> Any:
        if self._batches is None:
            self._batches = iter(self._loader)
        # It is no error if this first pass is empty, since it may be the rest of a resumed epoch.
        with contextlib.suppress(StopIteration):
            return next(self._batches)
        _advance_epoch(self._loader)
        self._batches = iter(self._loader)
        with contextlib.suppress(StopIteration):
            return next(self._batches)
        raise BatchError(
            f"The loader gave no batch for step {self.iteration} of {self._steps}. It is empty, or "
            "it is an iterator that cannot start again."
        )

    def _end_step(self, is_last: bool) -> None:
        self._samples += self._rows_in_step
        self._elapsed = time.perf_counter() - self._started_at
        self._draw_progress(is_last)
        if is_last:
            self._batches = None  # Dropping the loader's iterator lets its workers end.

    def _draw_progress(self, is_last: bool) -> None:
        if not self._shows_progress or this_process().rank:
            return
        is_terminal = sys.stderr.isatty()
        interval = _REDRAW_SECONDS if is_terminal else _LOG_SECONDS
        now = time.perf_counter()
        if not is_last and now - self._drawn_at < interval:
            return
        self._drawn_at = now
        done = self.iteration + 1
        bar = "#" * (_BAR_WIDTH * done // self._steps)
        wait_share = min(self._waited / (self._elapsed or 1), 1)
        line = (
            f"[{bar:<{_BAR_WIDTH}}] {done}/{self._steps}  "
            f"{self.samples_per_second:,.0f} samples/s  {wait_share:4.0%} waiting for data"
        )
        end = "\r" if is_terminal and not is_last else "\n"
        print(line, end=end, file=sys.stderr)


class _Loop:
    """One loop over an executor. If the loader raises, the caller may ask for that step again."""

    def __init__(
        self,
        step: Callable[[], Any],
        end_step: Callable[[bool], None],
        run: closures.Run,
        count: int,
    ) -> None:
        self._step = step
        self._end_step = end_step
        self._run = run
        self._count = count
        self._next = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        run = self._run
        self._finish_step(is_last=self._next == self._count)
        if self._next == self._count:
            raise StopIteration
        run.iteration = self._next
        try:
            batch = self._step()
        except BaseException:
            run.flush(everything=True)
            raise
        self._next += 1
        run.is_over = False
        # Make this run the innermost one, and forget the runs that are over.
        others = (other for other in closures.runs.get() if not other.is_over and other is not run)
        closures.runs.set((*others, run))
        return batch

    def _finish_step(self, is_last: bool) -> None:
        run = self._run
        if not run.is_over:
            try:
                # A checkpoint reads the model, so it cannot wait for a later step.
                run.flush(everything=is_last or run.is_checkpoint_step)
            finally:
                run.is_over = True
                self._end_step(is_last)

    def close(self) -> None:
        self._next = self._count
        self._finish_step(is_last=True)

    def __del__(self) -> None:
        # Closures still run at exit, unless Python has begun to empty the modules.
        if sys is not None:
            self.close()


def _advance_epoch(loader: Any) -> None:
    """The executor owns the loop over epochs, so it is for it to call `set_epoch`."""
    if is_ours(loader):
        DeviceDataLoader.set_epoch(loader, runtime_of(loader).tracker.next_epoch)
        return
    targets = epochs.epoch_targets(loader, None)  # It holds a batch_sampler, or else a sampler.
    for sampler, epoch in zip(targets, epochs.target_epochs(targets), strict=True):
        if epoch is not None and not hasattr(loader, "set_epoch"):
            sampler.set_epoch(epoch + 1)


def _length(loader: Any) -> int:
    try:
        length = len(loader)
    except TypeError:
        raise OptionsError("The loader has no length. Pass num_steps.") from None
    if not length:
        raise BatchError("The loader is empty, so there is no step to run.")
    return length


def _estimate_rows(batch: object) -> int:
    """Return the length of the first tensor in `batch` that is not a scalar, or else 1."""
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor) and leaf.dim():
            return len(leaf)
    return 1
