"""What a loader has done so far."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Stats:
    """Totals over every epoch of one loader."""

    batches: int = 0
    rows: int = 0  # Real rows: padding is counted in padded_rows alone.
    dropped_rows: int = 0
    padded_rows: int = 0
    skipped: list[Any] = field(default_factory=list)  # The indices of samples that raised.
    restarts: int = 0
    wait_seconds: float = 0.0
    path: str = "not started"

    def __add__(self, other: "Stats") -> "Stats":
        mine = {name: value for name, value in vars(self).items() if name != "path"}
        return Stats(**{name: mine[name] + vars(other)[name] for name in mine}, path=self.path)
