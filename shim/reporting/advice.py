"""A loader's figures as the report gives them, and the advice that follows from them."""

from typing import Any

from shim.memory import limits
from shim.stats import OUTLIER_SECONDS, Stats

# A loop that waits for less than this share of its time, or this long in all, has nothing to gain.
_NEGLIGIBLE, _NEGLIGIBLE_SECONDS = 0.05, 0.1
_AUTO = 'Set the shim option num_workers="auto".'


def figures(stats: Stats) -> dict[str, Any]:
    """Saved reports hold these, so no key may go or change its meaning."""
    profile = stats.profile
    seconds = profile.loop_seconds
    return {
        "path": stats.path,
        "batches": stats.batches,
        "rows": stats.rows,
        "dropped_rows": stats.dropped_rows,
        "padded_rows": stats.padded_rows,
        "skipped_rows": len(stats.skipped),
        "restarts": stats.restarts,
        "loop_seconds": seconds,
        "wait_seconds": stats.wait_seconds,
        "rows_per_second": stats.rows / seconds if seconds else 0.0,
        "wait_share": _wait_share(stats),
        "getitem_seconds": profile.load_seconds,
        "collate_seconds": profile.collate_seconds,
        "transfer_seconds": profile.transfer_seconds,
        "slowest_samples": [{"index": index, "seconds": taken} for taken, index in profile.slowest],
        "worker_growth_bytes": profile.worker_growth_bytes,
        "advice": advice(stats),
    }


def _wait_share(stats: Stats) -> float:
    seconds = stats.profile.loop_seconds
    return min(stats.wait_seconds / seconds, 1.0) if seconds else 0.0


def lines(stats: Stats) -> list[str]:
    """The same figures for people."""
    found, profile = figures(stats), stats.profile
    counts = [f"{stats.batches:,} batches", f"{stats.rows:,} rows"]
    extras = {"dropped": stats.dropped_rows, "padded": stats.padded_rows}
    extras |= {"skipped": len(stats.skipped), "restarts": stats.restarts}
    counts += [f"{count:,} {label}" for label, count in extras.items() if count]
    text = [", ".join(counts)]
    if not stats.batches:
        return text
    text[0] += (
        f"; {found['rows_per_second']:,.0f} rows/s; the loop waited {stats.wait_seconds:.2f} s, "
        f"{found['wait_share']:.0%} of its time"
    )
    reading = "gathering" if profile.is_columnar else "__getitem__"
    parts = {
        "reading" if profile.is_stream else reading: profile.load_seconds,
        "collation": profile.collate_seconds,
        "transfer": profile.transfer_seconds,
    }
    work = sum(parts.values()) or 1.0
    text.append("work: " + ", ".join(f"{name} {part / work:.0%}" for name, part in parts.items()))
    if profile.slowest:
        samples = (f"{index} ({taken * 1000:,.3f} ms)" for taken, index in profile.slowest)
        text.append(f"slowest samples: {', '.join(samples)}")
    return [*text, f"advice: {found['advice']}"]


def advice(stats: Stats) -> str | None:
    profile = stats.profile
    if not stats.batches:
        return None
    if profile.worker_growth_bytes:
        return (
            f"A worker's private memory has grown by {profile.worker_growth_bytes / 1e6:,.0f} MB. "
            "If the dataset holds a big Python list or dict, keep that in a NumPy array or tensor."
        )
    if stats.restarts:
        return "Workers have died. Their warnings name the cause, and the sample being loaded."
    if _wait_share(stats) < _NEGLIGIBLE:
        return "Loading keeps up with the loop. There is nothing to gain here."
    if stats.wait_seconds < _NEGLIGIBLE_SECONDS:
        return "The loop has waited too briefly for any change to matter."
    return _against_waiting(stats)


def _against_waiting(stats: Stats) -> str:
    profile = stats.profile
    load, collate, transfer = (
        profile.load_seconds,
        profile.collate_seconds,
        profile.transfer_seconds,
    )
    work, workers = load + collate + transfer, profile.workers
    if profile.slowest:
        taken, index = profile.slowest[0]
        if (
            taken > max(OUTLIER_SECONDS, 50 * load / max(stats.rows, 1))
            and profile.outlier_seconds > work / 10
        ):
            return f"A few samples cost far more than the rest. Look at index {index} first."
    is_mostly_startup = profile.startup_seconds > stats.wait_seconds / 2
    if workers and is_mostly_startup and profile.epochs > 1 and not profile.is_persistent:
        return (
            "Most of the wait is for workers to start. "
            "Give the DataLoader num_workers and persistent_workers=True, and shim a seed."
        )
    # Handing a batch over from a worker costs about a tenth of a millisecond.
    is_light = work / stats.batches < 3e-4
    if is_light and workers and not (profile.is_auto or profile.is_stream):
        return f"These batches are too cheap to be worth a worker. {_AUTO}"
    if is_light:
        return "Batches are cheap, and the loop does little with each. Larger ones would be faster."
    if transfer > work / 2:
        return "Moving batches costs most. Load a narrow dtype, and widen it in a device_transform."
    if workers < limits.cpus() and not profile.is_auto:
        more = "Use more workers." if profile.is_stream else _AUTO
        return f"Loading holds the loop up, and there are CPUs to spare. {more}"
    if profile.is_columnar:
        return "Rows are already gathered by column. Narrower dtypes would mean less to copy."
    if max(load, collate) < work / 2:
        return "No one part costs most. Larger batches would spread the fixed cost of each."
    if collate > load:
        return "Collation costs most. Return tensors from the dataset, or simplify collate_fn."
    return "Loading samples is the limit. Cache that work, or move it to a device_transform."
