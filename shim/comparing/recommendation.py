"""Choosing the one line that a comparison's rows recommend."""

import shlex
from typing import Any

from shim.comparing.result import Row

# A smaller gain than this is within the noise of so short a run.
NOTABLE = 1.15


def as_arguments(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


def best_of(rows: list[Row]) -> Row | None:
    """Return the row to adopt. One with more options must be notably faster than one with fewer."""
    best = None
    for row in sorted(rows, key=lambda row: len(row.options or ())):
        if row.samples_per_second and (best is None or is_faster(row, best)):
            best = row
    return best


def is_faster(row: Row, other: Row) -> bool:
    return (row.samples_per_second or 0) > NOTABLE * (other.samples_per_second or 0)


def in_words(rows: list[Row], is_stream: bool, script: list[str] | None) -> list[str]:
    """Return the paragraphs that say what to adopt.

    Args:
        rows: torch's, then ours with the user's own options, and then the others.
        is_stream: Other batches from a stream may have lost or repeated rows.
        script: The words that name the script and its arguments, if the command was used.
    """
    theirs, ours, *others = rows
    if not theirs.samples_per_second:
        return []
    # If no option was given and our batches differ, we must not be recommended at all.
    is_judged = theirs.equal and not ours.options
    if is_judged and not ours.equal:
        return ["Keep torch's loader for now. fast_paths=False takes none of our shortcuts."]
    safe = [row for row in (ours, *others) if row.equal or (row is ours and ours.options)]
    best = best_of(safe)
    chosen = best if best and is_faster(best, theirs) else theirs
    paragraphs = ["No option makes the same batches notably faster."] if safe else []
    if chosen is not theirs:
        paragraphs = [f"For {_gain(chosen, theirs)} the speed{_condition(chosen)}:"]
        paragraphs.append(_line(chosen, script))
    bolder = None if is_stream else best_of([row for row in rows[1:] if row not in safe])
    if bolder and is_faster(bolder, chosen):
        caveat = "If another order or other draws are fine" if theirs.equal else "Unchecked"
        paragraphs.append(f"{caveat}, for {_gain(bolder, theirs)} the speed{_condition(bolder)}:")
        paragraphs.append(_line(bolder, script))
    return paragraphs or ["No option makes this loader notably faster."]


def _gain(row: Row, base: Row) -> str:
    return f"{(row.samples_per_second or 0) / (base.samples_per_second or 1):.1f} times"


def _condition(row: Row) -> str:
    options = row.options or {}
    text = " from the second epoch on" if options.get("cache") or options.get("cache_dir") else ""
    return text + (", if your dataset is thread-safe" if "threads" in options else "")


def _line(row: Row, script: list[str] | None) -> str:
    options = row.options or {}
    if script is None:
        return f"    shim.adopt({', '.join(filter(None, ('loader', as_arguments(options))))})"
    flags = [word for name, value in options.items() for word in _flag(name, value)]
    return f"    python -m shim run {shlex.join([*flags, *script])}"


def _flag(name: str, value: object) -> list[str]:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    return [f"--{flag}", str(value)]
