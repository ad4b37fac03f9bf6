"""`python -m shim compare`: running a script up to its first training loop, to race that loader."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from shim.comparing import isolation
from shim.comparing.race import Race, check_seconds
from shim.errors import OptionsError, ShimError
from shim.loader import framework
from shim.options import Options
from shim.patches import stdlib_children, torch_data
from shim.sampling import samplers
from shim.scopes import scope, stack
from shim.scopes.on_construct import ScopedFramework, TakeoverRequest

# These are the exit statuses. argparse also uses the last.
EQUAL = 0
DIFFERENT = 1
NOT_COMPARED = 2
NO_LOOP = (
    "The script has ended with no training loop over a torch DataLoader. For any other loader, "
    "call shim.compare(loader) in the script."
)
_NO_LOADER = "The script has begun to train without a torch DataLoader, so it was ended."


@dataclasses.dataclass
class Request:
    """What the command was asked. `script` has the words that name the script and its arguments."""

    seconds: float
    fields: dict[str, Any]
    script: list[str]


def wait_for_training(request: Request) -> None:
    """From now on, the first training loop ends the process. A bad argument raises now."""
    check_seconds(request.seconds)
    Options(**request.fields)
    isolation.require_fork()
    if stack.is_disabled():
        raise OptionsError("SHIM_DISABLE is set, so no loader would be seen. Unset it.")
    scope.install(backend="cpu")
    watcher = _Watcher(request)
    framework.register(watcher)
    register_optimizer_step_pre_hook(watcher.before_step)
    stdlib_children.wrap_targets(functools.partial(_in_a_rank, request), watcher.note_rank)
    _watchers.append(watcher)


def has_started_ranks() -> bool:
    return any(watcher.has_started_ranks for watcher in _watchers)


def _in_a_rank(
    request: Request, target: Callable[..., object], /, *args: Any, **kwargs: Any
) -> None:
    """A process that the script has started must not train either."""
    wait_for_training(request)
    target(*args, **kwargs)


@dataclasses.dataclass
class _Watcher(ScopedFramework):
    """Picks the training loader. If it lets that one pass, an optimizer's first step shows it."""

    request: Request
    has_started_ranks: bool = False
    _pid: int = dataclasses.field(default_factory=os.getpid)
    _shuffled: weakref.WeakSet[DataLoader[Any]] = dataclasses.field(default_factory=weakref.WeakSet)
    _passed: DataLoader[Any] | None = None

    def note_rank(self) -> None:
        self.has_started_ranks = True

    def on_construct(self, request: TakeoverRequest) -> None:
        if samplers.is_shuffled(torch_data.index_sampler(request.loader)):
            self._shuffled.add(request.loader)

    def before_loop(self, loader: DataLoader[Any]) -> None:
        if self._pid != os.getpid():  # This is a trial, a worker, or a rank with its own watcher.
            return
        if not torch.is_grad_enabled() or any(f.is_evaluating() for f in framework.REGISTERED):
            return
        if self._shuffled and samplers.is_sequential(torch_data.index_sampler(loader)):
            self._passed = loader
            return
        self._compare(loader)

    def before_step(self, *arguments: object) -> None:
        if self._pid != os.getpid():
            return
        if self._passed is None:
            _exit(NOT_COMPARED, _NO_LOADER)
        self._compare(self._passed)

    def _compare(self, loader: DataLoader[Any]) -> NoReturn:
        request = self.request
        try:
            result = Race(loader, request.seconds, request.fields, request.script).run()
        except ShimError as error:
            _exit(NOT_COMPARED, str(error))
        except KeyboardInterrupt:
            _exit(NOT_COMPARED, "It was interrupted.")
        # The script may have sent its own output to a file.
        print(f"\n{result}", file=sys.__stdout__)
        _exit(EQUAL if result.equal else DIFFERENT)


_watchers: list[_Watcher] = []


def _exit(status: int, message: str = "") -> NoReturn:
    """End at once. A `finally` or an exit handler might overwrite a checkpoint with new weights."""
    if message:
        print(f"shim compare: {message}", file=sys.__stderr__)
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(status)
