"""A loader's figures as the report gives them."""

from typing import Any

from shim.reporting import advice
from shim.stats import Stats


def as_data(stats: Stats) -> dict[str, Any]:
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
        "wait_share": advice.wait_share(stats),
        "getitem_seconds": profile.load_seconds,
        "collate_seconds": profile.collate_seconds,
        "transfer_seconds": profile.transfer_seconds,
        "slowest_samples": [{"index": index, "seconds": taken} for taken, index in profile.slowest],
        "worker_growth_bytes": profile.worker_growth_bytes,
        "idle_seconds": profile.idle_seconds,
        "cache_hits": profile.cache_hits,
        "cache_misses": profile.cache_misses,
        "cache_bytes": profile.cache_bytes or 0,
        "notes": _notes(stats),
        "advice": advice.for_loader(stats).text if stats.batches else None,
    }


def waiting(stats: Stats) -> str:
    return f"the loop waited {stats.wait_seconds:.2f} s, {advice.wait_share(stats):.0%} of its time"


def lines(stats: Stats) -> list[str]:
    """The same figures for people."""
    found, profile = as_data(stats), stats.profile
    counts = [f"{stats.batches:,} batches", f"{stats.rows:,} rows"]
    extras = {"dropped": stats.dropped_rows, "padded": stats.padded_rows}
    extras |= {"skipped": len(stats.skipped), "restarts": stats.restarts}
    counts += [f"{count:,} {label}" for label, count in extras.items() if count]
    text = [", ".join(counts)]
    if not stats.batches:
        return text
    text[0] += f"; {found['rows_per_second']:,.0f} rows/s; {waiting(stats)}"
    reading = "gathering" if profile.is_columnar else "__getitem__"
    parts = {
        "reading" if profile.is_stream else reading: profile.load_seconds,
        "collation": profile.collate_seconds,
        "transfer": profile.transfer_seconds,
    }
    work = sum(parts.values()) or 1.0
    text.append("work: " + ", ".join(f"{name} {part / work:.0%}" for name, part in parts.items()))
    if profile.idle_seconds > work / 10:
        text[-1] += f"; {profile.idle_seconds / work:.0%} of it was waiting, as for storage"
    if profile.slowest:
        samples = (f"{index} ({taken * 1000:,.3f} ms)" for taken, index in profile.slowest)
        text.append(f"slowest samples: {', '.join(samples)}")
    notes = [f"{subject}: {note}" for subject, note in found["notes"].items()]
    return [*text, *notes, f"advice: {found['advice']}"]


def _notes(stats: Stats) -> dict[str, str]:
    """What is worth knowing, by subject. Unlike the advice, it may call for an edit."""
    profile, notes = stats.profile, dict(stats.profile.notes)
    if profile.cache_bytes is not None and (asked := profile.cache_hits + profile.cache_misses):
        use = f"{profile.cache_hits:,} hits of {asked:,}, {profile.cache_bytes:,} bytes held"
        notes["cache"] = "; ".join(filter(None, [use, notes.get("cache")]))
    if advice.has_outliers(stats):
        notes["outliers"] = (
            "A few samples cost far more than the rest. "
            f"Look at index {profile.slowest[0][1]} first."
        )
    if advice.is_oversubscribed(stats):
        why = "you have set its size, or it is not BLAS's or OpenCV's"
        if not profile.are_pools_capped:
            why = "without a seed, its sums must be rounded as in torch's workers"
        notes["thread pools"] = f"each worker runs one of its own. It is not capped, since {why}"
    if profile.worker_growth_bytes:
        notes["memory"] = (
            f"A worker's private memory has grown by {profile.worker_growth_bytes / 1e6:,.0f} MB. "
            "If the dataset holds a big Python list or dict, keep that in a NumPy array or tensor."
        )
    return notes
