"""The processes that a script starts, with subprocess or multiprocessing. Python >= 3.11."""

import functools
import subprocess
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from shim.patches.hooks import Hook

# Their targets are loops that serve a pool or a loader, and never a rank.
_SERVERS = ("concurrent.", "joblib.", "multiprocessing.", "shim.", "torch.utils.", "torchdata.")


def rewrite_commands(rewrite: Callable[[list[str]], list[str]]) -> None:
    """From now on, a command that is a list of strings goes through `rewrite`."""

    def init(wrapped: Callable[..., Any], process: object, args: Any, kwargs: Any) -> Any:
        if args and type(args[0]) is list and all(isinstance(word, str) for word in args[0]):
            args = rewrite(args[0]), *args[1:]
        return wrapped(*args, **kwargs)

    Hook(subprocess.Popen, "__init__", init).install()


def wrap_targets(wrapper: Callable[..., Any], on_start: Callable[[], None]) -> None:
    """From now on, a process calls `wrapper(target, *args, **kwargs)` in place of its target."""

    def start(wrapped: Callable[..., Any], process: Any, args: Any, kwargs: Any) -> Any:
        target = getattr(process, "_target", None)
        if target is not None and not str(getattr(target, "__module__", "")).startswith(_SERVERS):
            process._target = functools.partial(wrapper, target)
            on_start()
        return wrapped(*args, **kwargs)

    Hook(BaseProcess, "start", start).install()
