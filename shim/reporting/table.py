"""The report as a table, for notebooks."""

import html
from typing import Any

_COLUMNS = ("Loader", "Path", "Batches", "Rows", "Rows/s", "Waited", "Notes and advice")


class ReportText(str):
    """A report's text, which Jupyter shows as a table."""

    loaders: list[dict[str, Any]]  # As in the JSON form.

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def _repr_html_(self) -> str:
        rows = [_row("th", _COLUMNS), *(_row("td", _cells(each)) for each in self.loaders)]
        return f"<table>{''.join(rows)}</table>"


def with_table(text: str, loaders: list[dict[str, Any]]) -> ReportText:
    report = ReportText(text)
    report.loaders = loaders
    return report


def _cells(loader: dict[str, Any]) -> tuple[str, ...]:
    extras = {name: loader.get(f"{name}_rows") for name in ("dropped", "padded", "skipped")}
    remarks = [f"{count:,} rows {name}" for name, count in extras.items() if count]
    remarks += [f"{subject}: {note}" for subject, note in loader.get("notes", {}).items()]
    return (
        f"{loader['name']} at {loader['site']}",
        loader.get("path") or f"not taken over, because {loader['reason']}",
        *(
            f"{loader[key]:,.0f}" if key in loader else ""
            for key in ("batches", "rows", "rows_per_second")
        ),
        f"{loader['wait_seconds']:.2f} s, {loader['wait_share']:.0%}",
        "\n".join([*remarks, loader.get("advice") or ""]),
    )


def _row(tag: str, cells: tuple[str, ...]) -> str:
    # MathJax would take text between dollar signs for a formula.
    attributes = (
        'class="tex2jax_ignore mathjax_ignore" style="text-align:left;white-space:pre-line"'
    )
    return (
        f"<tr>{''.join(f'<{tag} {attributes}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"
    )
