"""Seeing which files Python code opens, or looks for. Python 3.11 to 3.14."""

import builtins
import os
from collections.abc import Callable
from typing import Any, TypeVar

from shim.patches import rebinding
from shim.patches.hooks import Args, Hook, Kwargs, SharedHooks

T = TypeVar("T")
# `pathlib`, `glob` and `os.path` call these through their modules.
_TARGETS = (("io", "open"), ("os", "stat"), ("os", "listdir"), ("os", "scandir"))


class FileWatch:
    """Gives `listener` the path of each file that is read or looked at, in any thread."""

    def __init__(self, listener: Callable[[Any], object]) -> None:
        self._listener = listener
        # Code reaches the built-in `open` by its bare name, so that one has to be rebound for all.
        self._hooks = SharedHooks(Hook(builtins, "open", self._on_open))
        targets = (rebinding.find(module, name) for module, name in _TARGETS)
        self._handled = rebinding.Handled({each: self._handle for each in targets if each})

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return self._hooks.call(lambda: self._handled.call(function, *args))

    def _on_open(self, wrapped: Callable[..., Any], _: object, args: Args, kwargs: Kwargs) -> Any:
        return self._handle(wrapped, *args, **kwargs)

    def _handle(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        path = args[0] if args else kwargs.get("file", kwargs.get("path", "."))
        mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
        is_read = not isinstance(mode, str) or "r" in mode or "+" in mode
        if is_read and isinstance(path, str | bytes | os.PathLike):
            self._listener(path)
        return original(*args, **kwargs)
