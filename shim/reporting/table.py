"""The report as a table, for notebooks."""

import html
from typing import Any

from shim.reporting import figures

_COLUMNS = ("Loader", "Path", "Batches", "Rows", "Rows/s", "Waited", "Advice and notes")
# The classes keep MathJax from taking text between dollar signs for a formula.
CELL_ATTRIBUTES = (
    'class="tex2jax_ignore mathjax_ignore" style="text-align:left;white-space:pre-line"'
)


class ReportText(str):
    """A report's text, which Jupyter shows as a table."""

    loaders: list[dict[str, Any]]  # These are the entries as the JSON report has them.

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def _repr_html_(self) -> str:
        rows = [_row("th", _COLUMNS)]
        rows += [_row("td", _cells(loader)) for loader in self.loaders]
        return f"<table>{''.join(rows)}</table>"


def with_table(text: str, loaders: list[dict[str, Any]]) -> ReportText:
    """Return `text` as a string that a notebook shows as a table of `loaders`."""
    report = ReportText(text)
    report.loaders = loaders
    return report


def _cells(loader: dict[str, Any]) -> tuple[str, ...]:
    """Return the text of each of the table's columns for one loader."""
    extras = {name: loader.get(f"{name}_rows") for name in ("dropped", "padded", "skipped")}
    remarks = [figures.time_in_words(loader.get("hot_spots", [])), loader.get("advice")]
    remarks += [f"{count:,} rows {name}" for name, count in extras.items() if count]
    remarks += [f"{subject}: {note}" for subject, note in loader.get("notes", {}).items()]
    numbers = [
        f"{loader[key]:,.0f}" if key in loader else ""
        for key in ("batches", "rows", "rows_per_second")
    ]
    return (
        f"{loader['name']} at {loader['site']}",
        figures.short_path(loader.get("path", "")) or f"not taken over, because {loader['reason']}",
        *numbers,
        f"{loader['wait_seconds']:.2f} s, {loader['wait_share']:.0%}",
        "\n".join(filter(None, remarks)),
    )


def _row(tag: str, cells: tuple[str, ...]) -> str:
    elements = [f"<{tag} {CELL_ATTRIBUTES}>{html.escape(cell)}</{tag}>" for cell in cells]
    return f"<tr>{''.join(elements)}</tr>"
