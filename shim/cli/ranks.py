"""Extending `shim run` to the ranks that the script starts itself."""

import dataclasses
import itertools
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from shim.patches import stdlib_children

# These are the interpreter's own switches that take no value.
_SWITCHES = re.compile("-[bBOqsu]+")


@dataclasses.dataclass
class Ranks:
    """Gives the ranks that a script starts the same options as the script has.

    Attributes:
        flags: The flags of this `shim run`.
        target: The words of the command line that name its script or module.
        has_started_any: Whether the script has started a rank.
    """

    flags: list[str]
    target: list[str]
    has_started_any: bool = False

    def follow(self, run_in_a_scope: Callable[..., Any]) -> None:
        """Patch the standard library, so that ranks which start from now on are in a scope too."""
        stdlib_children.rewrite_commands(self._rewrite_command)
        stdlib_children.wrap_targets(run_in_a_scope, self._record_start)

    def _record_start(self) -> None:
        self.has_started_any = True

    def _rewrite_command(self, command: list[str]) -> list[str]:
        """If `command` runs this same script again, return one that does so under `shim run`.

        That is how Lightning starts each further rank. Any other command is returned as it is.
        """
        switches = list(itertools.takewhile(_SWITCHES.fullmatch, command[1:]))
        words = command[1 + len(switches) :]
        if not _names_main_module(words) or command[0] != sys.executable:
            return command
        self._record_start()
        shim_run = ["-m", "shim", "run", *self.flags, *self.target]
        script_arguments = words[2:] if words[0] == "-m" else words[1:]
        return [sys.executable, *switches, *shim_run, *script_arguments]


def _names_main_module(words: list[str]) -> bool:
    """Whether these arguments of `python` start with the script or module that is running now."""
    main = sys.modules["__main__"]
    module_name = getattr(main.__spec__, "name", None)
    if words[:2] == ["-m", module_name]:
        return True
    try:
        return os.path.samefile(words[0], main.__file__ or "")
    except (OSError, IndexError, ValueError):
        return False
