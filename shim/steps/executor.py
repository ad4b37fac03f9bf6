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

_REDRAW_SECONDS = 0.2
_LOG_SECONDS = 10.0  # When stderr is a file.


class DataExecutor:
    """Yields a number of batches, starting new epochs as needed.

    Args:
        loader: Any iterable of batches that can be started again.
        num_steps: How many to yield. The default is one epoch.
        checkpoint_steps: Each so many steps, and the last, is a checkpoint step.
        writer: The `SummaryWriter` that `summarize_scalar` and `summarize_tensor` write to.
        progress: Whether to show a progress bar on stderr.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        num_steps: int | None = None,
        checkpoint_steps: int | None = None,
        writer: Any = None,
        *,
        progress: bool = False,
    ) -> None:
        self._loader, self._writer = loader, writer
        self._steps = _length(loader) if num_steps is None else integer("num_steps", num_steps, 1)
        self._every = integer("checkpoint_steps", checkpoint_steps or 0, 0)
        self._shows_progress = flag("progress", progress)
        self._run = closures.Run()
        self._held: list[_Loop] | None = None  # The loops of a `with` block.
        self._batches: Iterator[Any] | None = None
        self._rows, self._started = 0, 0.0
        self._samples, self._elapsed, self._waited, self._drawn_at = 0, 0.0, 0.0, 0.0

    def __len__(self) -> int:
        return self._steps

    @property
    def iteration(self) -> int:
        """The current step, from 0."""
        return self._run.iteration

    @property
    def is_final_step(self) -> bool:
        return self.iteration + 1 == self._steps

    @property
    def is_checkpoint_step(self) -> bool:
        """True on every `checkpoint_steps`-th step and on the final one, if that is set."""
        return bool(self._every) and (self.is_final_step or (self.iteration + 1) % self._every == 0)

    @property
    def samples_per_second(self) -> float:
        """Over the steps that have ended."""
        return self._samples / self._elapsed if self._elapsed else 0.0

    @property
    def wait_seconds(self) -> float:
        """Time spent waiting for the loader."""
        return self._waited

    def __enter__(self) -> Self:
        self._held = []
        return self

    def __exit__(self, *exception: object) -> None:
        """Run the calls that a `break` has left, here where their errors can be raised."""
        held, self._held = self._held or [], None
        for loop in held:
            loop.close()

    def __iter__(self) -> Iterator[Any]:
        self._run = closures.Run(self._writer, is_over=True)
        self._samples, self._elapsed, self._waited = 0, 0.0, 0.0
        steps = _Loop(self._step, self._end_step, self._run, self._steps)
        self._started, self._batches = time.perf_counter(), None
        if self._held is not None:
            self._held.append(steps)
        return steps

    def _step(self) -> Any:
        self._run.is_checkpoint_step = self.is_checkpoint_step
        stats = runtime_of(self._loader).stats if is_ours(self._loader) else None
        before, asked = stats.rows if stats else 0, time.perf_counter()
        batch = self._next_batch()
        self._waited += time.perf_counter() - asked
        self._rows = (stats.rows - before if stats else 0) or _rows(batch)
        return batch

    def _next_batch(self) -> Any:
        # The first pass may be the empty rest of a resumed epoch.
        self._batches = iter(self._loader) if self._batches is None else self._batches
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
        self._samples, self._elapsed = (
            self._samples + self._rows,
            time.perf_counter() - self._started,
        )
        self._draw(is_last)
        if is_last:
            self._batches = None  # Its workers can go.

    def _draw(self, is_last: bool = False) -> None:
        if not self._shows_progress or this_process().rank:
            return
        live, now = sys.stderr.isatty(), time.perf_counter()
        if is_last or now - self._drawn_at >= (_REDRAW_SECONDS if live else _LOG_SECONDS):
            self._drawn_at, done = now, self.iteration + 1
            bar, share = "#" * (20 * done // self._steps), self._waited / (self._elapsed or 1)
            line = f"[{bar:<20}] {done}/{self._steps}  {self.samples_per_second:,.0f} samples/s"
            end = "\r" if live and not is_last else "\n"
            print(f"{line}  {min(share, 1):4.0%} waiting for data", end=end, file=sys.stderr)


class _Loop:
    """One loop over an executor. If the loader raises, the caller may ask for that step again."""

    def __init__(
        self,
        step: Callable[[], Any],
        end_step: Callable[[bool], None],
        run: closures.Run,
        count: int,
    ) -> None:
        self._step, self._end_step, self._run, self._count = step, end_step, run, count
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
        self._next, run.is_over = self._next + 1, False
        closures.runs.set(
            (*(r for r in closures.runs.get() if not r.is_over and r is not run), run)
        )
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


def _rows(batch: object) -> int:
    tensors = (leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor) and leaf.dim())
    return len(next(tensors, [None]))
