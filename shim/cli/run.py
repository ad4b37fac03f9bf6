"""`python -m shim run`: a whole program in one scope, with the report at its exit."""

import contextlib
import dataclasses
import functools
import json
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shim.backends import registry
from shim.cli.ranks import Ranks
from shim.engines.auto import main_guard
from shim.errors import OptionsError
from shim.loader import framework
from shim.options import DataLoaderMode, Options, OptionsWithRole
from shim.patches import stdlib_children
from shim.reporting.report import ScopeReport
from shim.sampling import sharding
from shim.sampling.series import ScopeEpochs
from shim.scopes import on_construct, stack
from shim.scopes.on_construct import ScopedFramework, TakeoverRequest

# A launcher that starts every rank sets one of these first.
_LAUNCHED = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_USE_TORCHRUN = "Start the ranks with `torchrun -m shim run ...`."
_entry: stack.ScopeEntry | None = None


def open_scope(options: Options, path: Path | None, ranks: Ranks) -> Callable[[], None]:
    """Return the function that reports. A bad argument raises now, not after the training."""
    if path is not None:
        is_writable = os.access(path if path.exists() else path.parent, os.W_OK)
        if path.is_dir() or not path.parent.is_dir() or not is_writable:
            raise OptionsError(f"The report cannot be written to {path}. Name another file.")
    if stack.is_disabled():
        return _Run(ScopeReport(), path, ranks).report
    registry.check(options)
    ranks.follow(functools.partial(_in_a_rank, options, path))
    if not any(name in os.environ for name in _LAUNCHED):
        framework.register(_UnseenRanks(ranks))
    return _cover(options, path, ranks).report


def _cover(options: Options, path: Path | None, ranks: Ranks) -> "_Run":
    global _entry
    run = _Run(ScopeReport(), path, ranks)
    if _entry is None:
        on_construct.watch.hold()
        _entry = stack.cover_the_process(OptionsWithRole(options), run.scope_report)
    else:
        # A forked rank has inherited the scope. It starts afresh, as a spawned one does.
        _entry.report = run.scope_report
        _entry.scope_epochs = ScopeEpochs()
    framework.register(run)
    return run


def _in_a_rank(
    options: Options, path: Path | None, target: Callable[..., object], /, *args: Any, **kwargs: Any
) -> None:
    """A process that multiprocessing has started, which runs no exit handler."""
    run = _cover(options, path, Ranks([], [], has_started_any=True))
    stdlib_children.wrap_targets(functools.partial(_in_a_rank, options, path), lambda: None)
    try:
        target(*args, **kwargs)
    finally:
        run.report()


def _refuse_to_run_the_script_twice(options: Options) -> None:
    """A worker is outside the scope, so nothing would stop it from doing the whole training."""
    adds_workers = options.num_workers not in (None, 0, "auto")
    adds_workers |= options.mode is not DataLoaderMode.SYNC
    if adds_workers and main_guard.workers_would_run_the_script(None):
        raise OptionsError(
            "The options ask for workers, and each would run the whole script again. Put its "
            'top-level code under `if __name__ == "__main__":`, or leave the workers out.'
        )


@dataclasses.dataclass
class _UnseenRanks(ScopedFramework):
    """It warns of ranks that something other than the script has started."""

    ranks: Ranks

    def on_construct(self, request: TakeoverRequest) -> None:
        if sharding.this_process().world > 1 and not self.ranks.has_started_any:
            warnings.warn(
                "There are other ranks, which this script has not been seen to start. Unless they "
                "are under `shim run` too, their batches do not follow your options. "
                f"{_USE_TORCHRUN}",
                stacklevel=1,
            )


@dataclasses.dataclass
class _Run(ScopedFramework):
    """The run of the script in one process."""

    scope_report: ScopeReport
    path: Path | None
    ranks: Ranks
    process: sharding.Shard = sharding.SINGLE_PROCESS
    pid: int = dataclasses.field(default_factory=os.getpid)

    def on_construct(self, request: TakeoverRequest) -> None:
        _refuse_to_run_the_script_twice(request.settings.options)
        self.note_rank()

    def note_rank(self) -> None:
        """By the end, the script may have destroyed its process group."""
        if (process := sharding.this_process()).world > 1:
            self.process = process

    def report(self) -> None:
        self.note_rank()
        has_loaders = bool(self.scope_report.as_data()["loaders"])
        # A script that only starts the ranks must not overwrite the first one's report.
        if self.pid == os.getpid() and (has_loaders or not self.ranks.has_started_any):
            _write(self.scope_report, self.path, *self.process)


def _write(report: ScopeReport, path: Path | None, rank: int, world: int) -> None:
    data = report.as_data()
    text = "dataloader-shim: off (SHIM_DISABLE)" if stack.is_disabled() else str(report)
    if not (data["loaders"] or stack.is_disabled()):
        text += f". Other programs that the script runs are outside the scope. {_USE_TORCHRUN}"
    if path is not None:
        path = path.with_suffix(f".rank{rank}{path.suffix}") if rank else path
        try:
            path.write_text(json.dumps(data, indent=1) + "\n")
        except OSError as error:
            text += f"\ndataloader-shim: the report could not be saved: {error}"
    # The script may have sent stderr to a file, and closed that.
    for stream in (sys.stderr, sys.__stderr__):
        if stream is not None:
            with contextlib.suppress(OSError, ValueError):
                # One write, so that the ranks' reports do not run into each other.
                stream.write(f"[rank {rank}] " * (world > 1) + f"{text}\n")
                return
