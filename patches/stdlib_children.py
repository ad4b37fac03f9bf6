"""The processes that a script starts, with subprocess or multiprocessing. Python >= 3.11."""

import functools
import subprocess
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from shim.patches.hooks import Args, Hook, Kwargs

# A target from one of these packages is a loop that serves a pool or a loader, and never a rank.
_SERVERS = ("concurrent.", "joblib.", "multiprocessing.", "shim.", "torch.utils.", "torchdata.")


def rewrite_commands(rewrite: Callable[[list[str]], list[str]]) -> None:
    """From now on, a command that is a list of strings goes through `rewrite`."""

    def init(wrapped: Callable[..., Any], process: object, args: Args, kwargs: Kwargs) -> Any:
        command = args[0] if args else None
        if type(command) is list and all(isinstance(word, str) for word in command):
            args = (rewrite(command), *args[1:])
        return wrapped(*args, **kwargs)

    Hook(subprocess.Popen, "__init__", init).install()


def wrap_targets(wrapper: Callable[..., Any], on_start: Callable[[], None]) -> None:
    """From now on, a process calls `wrapper(target, *args, **kwargs)` in place of its target."""

    def start(wrapped: Callable[..., Any], process: Any, args: Args, kwargs: Kwargs) -> Any:
        target = getattr(process, "_target", None)
        module = str(getattr(target, "__module__", ""))
        if target is not None and not module.startswith(_SERVERS):
            process._target = functools.partial(wrapper, target)
            on_start()
        return wrapped(*args, **kwargs)

    Hook(BaseProcess, "start", start).install()
