"""`DataExecutor`: a number of steps, across epochs."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from shim.batches.walk import map_leaves
from shim.errors import BatchError, OptionsError
from shim.loader import is_ours, runtime_of
from shim.options import flag, integer
from shim.sampling.partition import this_process
from shim.steps import closures

_REDRAW_SECONDS = 0.2
_LOG_SECONDS = 10.0  # When stderr is a file.


class DataExecutor:
    """Yields `num_steps` batches, starting new epochs as needed. The default is one epoch."""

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

    def __iter__(self) -> Iterator[Any]:
        run = self._run = closures.Run(self._writer)
        self._samples, self._elapsed, self._waited = 0, 0.0, 0.0
        started, batches = time.perf_counter(), self._batches()
        closures.runs.set((*(each for each in closures.runs.get() if not each.is_over), run))
        try:
            for run.iteration in range(self._steps):
                run.is_checkpoint_step = self.is_checkpoint_step
                asked = time.perf_counter()
                batch, rows = next(batches)
                self._waited += time.perf_counter() - asked
                yield batch
                # A checkpoint reads the model, so it cannot wait for a later step.
                run.flush(everything=run.is_checkpoint_step)
                self._samples, self._elapsed = self._samples + rows, time.perf_counter() - started
                self._draw()
        finally:
            try:
                run.flush(everything=True)
            finally:
                run.is_over = True
                self._draw(is_last=True)

    def _batches(self) -> Iterator[tuple[Any, int]]:
        stats = runtime_of(self._loader).stats if is_ours(self._loader) else None
        while True:
            before, is_empty = stats.rows if stats else 0, True
            for batch in self._loader:
                rows = (stats.rows - before if stats else 0) or _rows(batch)
                before, is_empty = stats.rows if stats else 0, False
                yield batch, rows
            if is_empty:
                raise BatchError(
                    f"The loader gave no batch for step {self.iteration} of {self._steps}. It is "
                    "empty, or it is an iterator that cannot start again."
                )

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


def _length(loader: Any) -> int:
    try:
        length = len(loader)
    except TypeError:
        raise OptionsError("The loader has no length. Pass num_steps.") from None
    if not length:
        raise BatchError("The loader is empty, so there is no step to run.")
    return length


def _rows(batch: Any) -> int:
    leaves: list[Any] = []
    map_leaves(leaves.append, batch)
    return next((len(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.dim()), 1)
