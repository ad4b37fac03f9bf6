"""`shim run` in the ranks that the script starts itself."""

import contextlib
import dataclasses
import itertools
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from shim.patches import stdlib_children

_SWITCHES = re.compile("-[bBOqsu]+")  # Python's own, which take no value.


@dataclasses.dataclass
class Ranks:
    """`flags` are those of this `shim run`, and `target` the words that name its script."""

    flags: list[str]
    target: list[str]
    has_started_any: bool = False

    def follow(self, run_in_a_scope: Callable[..., Any]) -> None:
        stdlib_children.rewrite_commands(self._under_shim)
        stdlib_children.wrap_targets(run_in_a_scope, self._note)

    def _note(self) -> None:
        self.has_started_any = True

    def _under_shim(self, command: list[str]) -> list[str]:
        """Lightning starts each further rank by running the same script again."""
        main = sys.modules["__main__"]
        switches = list(itertools.takewhile(_SWITCHES.fullmatch, command[1:]))
        words = command[1 + len(switches) :]
        is_same = words[:2] == ["-m", getattr(main.__spec__, "name", None)]
        with contextlib.suppress(OSError, IndexError, ValueError):
            is_same = is_same or os.path.samefile(words[0], main.__file__ or "")
        if not is_same or command[0] != sys.executable:
            return command
        self._note()
        ours = ["-m", "shim", "run", *self.flags, *self.target]
        return [sys.executable, *switches, *ours, *words[2 if words[0] == "-m" else 1 :]]
