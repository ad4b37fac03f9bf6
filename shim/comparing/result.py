"""The result of a comparison, as data, as text and as a table for notebooks."""

import dataclasses
import html
import textwrap
from typing import Any

from shim.reporting.table import CELL_ATTRIBUTES
from shim.stats import HotSpot

_WIDTH = 100
_COLUMNS = ("Loader", "Samples/s", "Gain", "Memory", "Batches")
_LONGEST_BAR_PIXELS = 200


@dataclasses.dataclass
class Row:
    """One way to run the loader.

    Attributes:
        name: How the table names it.
        options: The fields of `Options` that it sets, or None for torch's own loader.
        samples_per_second: The rate in a loop that does nothing else, or None if it has none.
        megabytes: The memory that it adds, with its workers, or None if that is not known.
        equal: Whether its batches and draws were torch's.
        difference: Where they first differed, or why it did not run, or else None.
    """

    name: str
    options: dict[str, Any] | None
    samples_per_second: float | None = None
    megabytes: float | None = None
    equal: bool = False
    difference: str | None = None


@dataclasses.dataclass(repr=False)
class Comparison:
    """What `shim.compare` returns. Only `equal` and `rows` are public.

    Attributes:
        equal: Whether our batches and draws were torch's, with the options that were given.
        rows: torch's loader as written, then ours, and then ours with each further option.
    """

    equal: bool
    rows: list[Row]
    heading: str
    verdict: str
    hot_spots: list[HotSpot]
    advice: list[str]

    def _cells(self, row: Row) -> tuple[str, ...]:
        if row.samples_per_second is None:
            return row.name, "", "", "", "did not run"
        base = self.rows[0].samples_per_second
        decimals = 0 if row.samples_per_second > 9 else 2
        batches = "the same" if row.equal else "different"
        return (
            row.name,
            f"{row.samples_per_second:,.{decimals}f}",
            f"{row.samples_per_second / base:.2f}x" if base else "",
            "" if row.megabytes is None else f"{row.megabytes:,.0f} MB",
            "" if row.options is None and row.equal else batches,
        )

    def _remarks(self) -> list[str]:
        """The verdict covers the first two rows."""
        return [f"{row.name}: {row.difference}." for row in self.rows[2:] if row.difference]

    def __repr__(self) -> str:
        table = [_COLUMNS, *map(self._cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = []
        for name, *numbers, batches in table:
            aligned = map(str.rjust, numbers, widths[1:])
            lines.append("   ".join([name.ljust(widths[0]), *aligned, batches]).rstrip())
        parts = [f"{self.heading}\n{_wrapped([self.verdict])}", "\n".join(lines)]
        parts.append(_wrapped(self._remarks()))
        if self.hot_spots:
            spots = [f"{spot.share:5.0%}  {spot}" for spot in self.hot_spots]
            parts.append("\n".join(["Where the time goes under torch:", *spots]))
        parts.append(_wrapped(self.advice))
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        fastest = max(row.samples_per_second or 0 for row in self.rows) or 1
        rows = [_row("th", _COLUMNS)]
        for row in self.rows:
            rows.append(_row("td", self._cells(row), (row.samples_per_second or 0) / fastest))
        parts = [_paragraph(self.heading), _paragraph(self.verdict), _table(rows)]
        parts += map(_paragraph, self._remarks())
        if self.hot_spots:
            rows = [_row("th", ("Where the time goes under torch", "Share"))]
            rows += [_row("td", (str(s), f"{s.share:.0%}"), s.share) for s in self.hot_spots]
            parts.append(_table(rows))
        parts += map(_paragraph, self.advice)
        return "".join(parts)


def _wrapped(paragraphs: list[str]) -> str:
    """An indented line is code to copy, and a text of several lines is a traceback."""
    lines = [
        text
        if text.startswith(" ") or "\n" in text
        else textwrap.fill(text, _WIDTH, break_on_hyphens=False, break_long_words=False)
        for text in paragraphs
    ]
    return "\n".join(lines)


def _paragraph(text: str) -> str:
    return f"<p {CELL_ATTRIBUTES}>{html.escape(text)}</p>"


def _table(rows: list[str]) -> str:
    return f"<table>{''.join(rows)}</table>"


def _row(tag: str, cells: tuple[str, ...], bar: float = 0.0) -> str:
    elements = [f"<{tag} {CELL_ATTRIBUTES}>{html.escape(cell)}</{tag}>" for cell in cells]
    style = f"background:#4c78a8;height:1em;width:{bar * _LONGEST_BAR_PIXELS:.0f}px"
    return f'<tr>{"".join(elements)}<td><div style="{style}"></div></td></tr>'
