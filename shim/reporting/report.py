"""What a scope has seen, and how it reads as text or data."""

import dataclasses
import textwrap
import weakref
from collections.abc import Hashable
from typing import Any, NoReturn

from shim.errors import DroppedError
from shim.reporting import figures
from shim.reporting.table import ReportText, with_table
from shim.stats import Stats

FORMAT = 1
_KEYS_OF_WAITING = ("batches", "loop_seconds", "wait_seconds", "wait_share")


@dataclasses.dataclass
class LoaderReport:
    """One loader: its stats if it was taken over, or else the reason why not."""

    name: str
    site: str
    stats: Stats | None = None
    reason: str | None = None
    count: int = 1
    waits: Stats = dataclasses.field(default_factory=Stats)  # Of one that was not taken over.

    def text(self) -> ReportText:
        return with_table(str(self), [self.as_data()])

    def __str__(self) -> str:
        heading = f"{self.name} at {self.site}" + f" ({self.count} of them)" * (self.count > 1)
        if self.stats is None:
            text, waits = f"{heading}: not taken over, because {self.reason}", self.waits
            if waits.batches:
                text += f"\n  {waits.batches:,} batches; {figures.waiting(waits)}"
            return text
        return "\n  ".join([f"{heading}: {self.stats.path}", *figures.lines(self.stats)])

    def as_data(self) -> dict[str, Any]:
        about = {"name": self.name, "site": self.site, "count": self.count}
        if self.stats is None:
            found = figures.as_data(self.waits)
            times = {key: found[key] for key in _KEYS_OF_WAITING}
            return about | {"taken_over": False, "reason": self.reason} | times
        return about | {"taken_over": True} | figures.as_data(self.stats)


class DroppedLoader:
    """Stands in for a loader that the program has let go of, with its dataset and workers."""

    def __init__(self, entry: LoaderReport, attributes: dict[str, object]) -> None:
        vars(self).update(attributes, stats=entry.stats)
        self._entry = entry

    def report(self) -> str:
        return self._entry.text()

    def close(self) -> None:
        """Its workers have ended already."""

    terminate = close

    def __getattr__(self, name: str) -> NoReturn:
        raise DroppedError(
            f"This loader has been freed, since the program no longer holds it, so it has no "
            f"{name}. Take it from scope.loaders while it is in use, and keep that."
        )

    def __iter__(self) -> NoReturn:
        self.__getattr__("batches")

    def __repr__(self) -> str:
        return f"<the freed {self._entry.name} from {self._entry.site}>"


@dataclasses.dataclass(eq=False)
class _Row:
    entry: LoaderReport
    loader: weakref.ref[Any] | None


class ScopeReport:
    """The entries of one scope. It keeps no loader alive."""

    def __init__(self) -> None:
        self._rows: list[_Row] = []
        # For the latest loader with each key. A program may build one for each epoch.
        self._stand_ins: dict[Hashable, DroppedLoader] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ScopeReport, ()

    def add(self, entry: LoaderReport, loader: Any, key: Hashable, options: object = None) -> None:
        if entry.stats is None:
            self._rows.append(_Row(entry, None))
            return
        plain: dict[str, object] = {
            k: v for k, v in vars(loader).items() if isinstance(v, int | float | str | None)
        }
        plain |= {"options": options, "combined_batch_size": loader.combined_batch_size}
        self._stand_ins[key] = DroppedLoader(entry, plain)
        for row in self._rows:
            if row.entry.stats is entry.stats:  # A framework's copy stands in for the original.
                row.loader = weakref.ref(loader)
                return
        self._fold()
        self._rows.append(_Row(entry, weakref.ref(loader)))

    def _fold(self) -> None:
        """Sum up loaders that are gone, so that a long run's report does not grow for ever."""
        totals: dict[Hashable, _Row] = {}
        for row in list(self._rows):
            stats = row.entry.stats
            if stats is not None and self._loader_of(row) is None:
                total = totals.setdefault((row.entry.name, row.entry.site, stats.path), row)
                if total is not row and total.entry.stats is not None:
                    total.entry = dataclasses.replace(
                        total.entry,
                        stats=total.entry.stats + stats,
                        count=total.entry.count + row.entry.count,
                    )
                    self._rows.remove(row)

    def _loader_of(self, row: _Row) -> Any:
        if row.loader is not None and (loader := row.loader()) is not None:
            return loader
        stand_ins = self._stand_ins.values()
        return next((each for each in stand_ins if vars(each)["stats"] is row.entry.stats), None)

    @property
    def loaders(self) -> list[Any]:
        return [loader for loader in map(self._loader_of, self._rows) if loader is not None]

    def __str__(self) -> str:
        entries = [row.entry for row in self._rows]
        taken = sum(entry.count for entry in entries if entry.stats is not None)
        heading = f"dataloader-shim: {taken} loader{'s' * (taken != 1)} taken over"
        if left := sum(entry.stats is None for entry in entries):
            heading += f", {left} not taken over"
        return "\n".join([heading, *(textwrap.indent(str(entry), "  ") for entry in entries)])

    def text(self) -> ReportText:
        return with_table(str(self), self.as_data()["loaders"])

    def as_data(self) -> dict[str, Any]:
        """What `--report` saves. docs/report.md describes it."""
        return {"format": FORMAT, "loaders": [row.entry.as_data() for row in self._rows]}
