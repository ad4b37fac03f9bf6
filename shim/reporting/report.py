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
    """The report's entry for one loader: its stats if it was taken over, or else why it was not."""

    name: str
    site: str
    stats: Stats | None = None
    reason: str | None = None
    count: int = 1  # An entry may sum up several loaders that the program has dropped.
    # For a loader that was not taken over, this has the time that the loop waited for it.
    waits: Stats = dataclasses.field(default_factory=Stats)

    def text(self) -> ReportText:
        return with_table(str(self), [self.as_data()])

    def __str__(self) -> str:
        heading = f"{self.name} at {self.site}"
        if self.count > 1:
            heading += f" ({self.count} of them)"
        if self.stats is None:
            text = f"{heading}: not taken over, because {self.reason}"
            if self.waits.batches:
                text += f"\n  {self.waits.batches:,} batches; {figures.waiting(self.waits)}"
            return text
        return "\n  ".join(
            [f"{heading}: {figures.short_path(self.stats.path)}", *figures.lines(self.stats)]
        )

    def as_data(self) -> dict[str, Any]:
        about = {"name": self.name, "site": self.site, "count": self.count}
        if self.stats is None:
            found = figures.as_data(self.waits)
            times = {key: found[key] for key in _KEYS_OF_WAITING}
            return about | {"taken_over": False, "reason": self.reason} | times
        return about | {"taken_over": True} | figures.as_data(self.stats)


class DroppedLoader:
    """Stands in for a loader that the program has dropped.

    It keeps the loader's statistics and plain attributes, but not its dataset or its workers.
    """

    def __init__(self, entry: LoaderReport, attributes: dict[str, object]) -> None:
        vars(self).update(attributes, stats=entry.stats)
        self._entry = entry

    def report(self) -> str:
        return self._entry.text()

    def close(self) -> None:
        """Do nothing, since the loader's workers have already ended."""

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
    """An entry of a scope's report, and a reference to its loader if that was taken over."""

    entry: LoaderReport
    loader: weakref.ref[Any] | None


class ScopeReport:
    """The entries of one scope. It keeps no loader alive."""

    def __init__(self) -> None:
        self._rows: list[_Row] = []
        # Only the latest loader with each key has a stand-in, because a program may build a new
        # loader for each epoch.
        self._stand_ins: dict[Hashable, DroppedLoader] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ScopeReport, ()

    def add(self, entry: LoaderReport, loader: Any, key: Hashable, options: object = None) -> None:
        """Add a loader's entry to the report.

        Args:
            entry: What the report says about the loader.
            loader: The loader, to which only a weak reference is kept.
            key: The loader's stand-in replaces that of an earlier loader with the same key.
            options: The `options` attribute of the stand-in.
        """
        if entry.stats is None:
            self._rows.append(_Row(entry, None))
            return
        attributes: dict[str, object] = {
            name: value
            for name, value in vars(loader).items()
            if isinstance(value, int | float | str | None)
        }
        attributes["options"] = options
        attributes["combined_batch_size"] = loader.combined_batch_size
        self._stand_ins[key] = DroppedLoader(entry, attributes)
        for row in self._rows:
            if row.entry.stats is entry.stats:  # A framework's copy replaces the original.
                row.loader = weakref.ref(loader)
                return
        self._merge_dropped_loaders()
        self._rows.append(_Row(entry, weakref.ref(loader)))

    def _merge_dropped_loaders(self) -> None:
        """Sum up loaders that are gone, so that a long run's report does not grow for ever."""
        totals: dict[Hashable, _Row] = {}
        for row in list(self._rows):
            entry = row.entry
            if entry.stats is None or self._loader_of(row) is not None:
                continue
            key = (entry.name, entry.site, entry.stats.path)
            total = totals.setdefault(key, row)
            if total is not row and total.entry.stats is not None:
                total.entry = dataclasses.replace(
                    total.entry,
                    stats=total.entry.stats + entry.stats,
                    count=total.entry.count + entry.count,
                )
                self._rows.remove(row)

    def _loader_of(self, row: _Row) -> Any:
        """Return the row's loader if it is alive, or else its stand-in, or else None."""
        if row.loader is not None:
            loader = row.loader()
            if loader is not None:
                return loader
        for stand_in in self._stand_ins.values():
            if vars(stand_in)["stats"] is row.entry.stats:
                return stand_in
        return None

    @property
    def loaders(self) -> list[Any]:
        return [loader for loader in map(self._loader_of, self._rows) if loader is not None]

    def __str__(self) -> str:
        entries = [row.entry for row in self._rows]
        taken = sum(entry.count for entry in entries if entry.stats is not None)
        left_alone = sum(entry.stats is None for entry in entries)
        noun = "loader" if taken == 1 else "loaders"
        heading = f"dataloader-shim: {taken} {noun} taken over"
        if left_alone:
            heading += f", {left_alone} not taken over"
        indented = [textwrap.indent(str(entry), "  ") for entry in entries]
        return "\n".join([heading, *indented])

    def text(self) -> ReportText:
        return with_table(str(self), self.as_data()["loaders"])

    def as_data(self) -> dict[str, Any]:
        """Return the data that `--report` saves. docs/formats.md describes it."""
        return {"format": FORMAT, "loaders": [row.entry.as_data() for row in self._rows]}
