"""What a scope has seen, and how it reads as text."""

import dataclasses
import weakref
from collections.abc import Hashable
from typing import Any

from shim.stats import Stats


@dataclasses.dataclass(frozen=True)
class Entry:
    """One loader: its stats if it was taken over, or else the reason why not."""

    name: str
    site: str
    stats: Stats | None = None
    reason: str | None = None

    def __str__(self) -> str:
        heading = f"{self.name} at {self.site}"
        if self.stats is None:
            return f"{heading}: not taken over, because {self.reason}"
        stats = self.stats
        counts = [f"{stats.batches:,} batches", f"{stats.rows:,} rows"]
        extras = {"dropped": stats.dropped_rows, "padded": stats.padded_rows}
        counts += [f"{count:,} {label}" for label, count in extras.items() if count]
        return f"{heading}: {stats.path}; {', '.join(counts)}; waited {stats.wait_seconds:.2f} s"


class Record:
    """The entries of one scope, and those of its loaders that are still worth holding."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._taken: list[weakref.ref[Any]] = []
        # Holding every loader would keep the dataset and workers of each past epoch, in a program
        # that builds a loader for each. The latest from each place is enough to inspect.
        self._latest: dict[Hashable, Any] = {}

    def add(self, entry: Entry, loader: Any, place: Hashable) -> None:
        self.entries.append(entry)
        if entry.stats is not None:
            self._taken.append(weakref.ref(loader))
            self._latest[place] = loader

    @property
    def loaders(self) -> list[Any]:
        return [loader for ref in self._taken if (loader := ref()) is not None]

    def __str__(self) -> str:
        taken, left = len(self._taken), len(self.entries) - len(self._taken)
        heading = f"dataloader-shim: {taken} loader{'s' * (taken != 1)} taken over"
        if left:
            heading += f", {left} not taken over"
        return "\n".join([heading, *(f"  {entry}" for entry in self.entries)])
