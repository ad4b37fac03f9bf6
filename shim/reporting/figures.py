"""A loader's figures as the report gives them."""

import dataclasses
import re
from typing import Any

from shim.reporting import advice
from shim.stats import FORMAT_NOTE, CacheUse, HotSpot, Profile, Stats

_NAMED_SPOTS = 3


def as_data(stats: Stats) -> dict[str, Any]:
    """Return a loader's figures as plain data.

    Saved reports hold these, so no key may be removed or change its meaning.
    """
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
        "cache_kinds": {kind: _cache_figures(use) for kind, use in profile.cache_kinds.items()},
        "cache_needed_bytes": _needed_bytes(stats),
        "hot_spots": [dataclasses.asdict(spot) for spot in profile.hot_spots or ()],
        "notes": _notes(stats),
        "advice": advice.for_loader(stats).text if stats.batches else None,
    }


def waiting(stats: Stats) -> str:
    """Return the words that say how long the loop waited for batches."""
    return f"the loop waited {stats.wait_seconds:.2f} s, {advice.wait_share(stats):.0%} of its time"


def lines(stats: Stats) -> list[str]:
    """Return the figures of `as_data` as lines of text for people."""
    data = as_data(stats)
    profile = stats.profile
    counts = _counts(stats)
    if not stats.batches:
        return [counts]
    text = [waiting(stats).capitalize() + "."]
    if spots := time_in_words(data["hot_spots"]):
        text.append(spots)
    text.append(f"advice: {data['advice']}")
    text.append(f"{counts}; {data['rows_per_second']:,.0f} rows/s")
    text.append(_shares_of_work(profile))
    if profile.slowest:
        samples = (f"{index} ({taken * 1000:,.3f} ms)" for taken, index in profile.slowest)
        text.append(f"slowest samples: {', '.join(samples)}")
    return text + [f"{subject}: {note}" for subject, note in data["notes"].items()]


def short_path(path: str) -> str:
    """Leave out why there is no fast path, which only the debug log and `stats.path` need."""
    return re.sub(r", general \(.*\) -> ", ", general -> ", path)


def time_in_words(hot_spots: list[dict[str, Any]]) -> str:
    """Return the sentence that names the largest hot spots, if there are any."""
    largest = [HotSpot(**spot) for spot in hot_spots[:_NAMED_SPOTS]]
    parts = [f"{spot.share:.0%} in {spot}" for spot in largest]
    return f"As written, loading spends {', '.join(parts)}." if parts else ""


def _counts(stats: Stats) -> str:
    """Return the counts of batches and rows, and each other count that is not zero."""
    counts = [f"{stats.batches:,} batches", f"{stats.rows:,} rows"]
    others = {
        "dropped": stats.dropped_rows,
        "padded": stats.padded_rows,
        "skipped": len(stats.skipped),
        "restarts": stats.restarts,
    }
    counts += [f"{count:,} {label}" for label, count in others.items() if count]
    return ", ".join(counts)


def _shares_of_work(profile: Profile) -> str:
    """Return the line that divides the work into loading, collation and transfer."""
    if profile.is_stream:
        loading = "reading"
    elif profile.is_columnar:
        loading = "gathering"
    else:
        loading = "__getitem__"
    seconds_by_part = {
        loading: profile.load_seconds,
        "collation": profile.collate_seconds,
        "transfer": profile.transfer_seconds,
    }
    work = sum(seconds_by_part.values()) or 1.0
    shares = [f"{name} {seconds / work:.0%}" for name, seconds in seconds_by_part.items()]
    line = f"work: {', '.join(shares)}"
    if profile.idle_seconds > work / 10:
        line += f"; {profile.idle_seconds / work:.0%} of it was waiting, as for storage"
    return line


def _cache_figures(use: CacheUse) -> dict[str, float]:
    return {
        "hits": use.hits,
        "misses": use.misses,
        "stored_bytes": use.stored_bytes,
        "saved_seconds": use.saved_seconds,
    }


def _needed_bytes(stats: Stats) -> int | None:
    """Return about how many bytes the cache needs for the whole dataset, if its length is known."""
    profile = stats.profile
    total = sum(profile.cache_kinds.values(), CacheUse())
    if not (profile.dataset_rows and stats.rows and profile.cache_bytes is not None):
        return None
    if stats.rows >= profile.dataset_rows and not total.unstored_bytes:
        return profile.cache_bytes
    wanted_bytes = total.hit_bytes + total.stored_bytes + total.unstored_bytes
    return wanted_bytes * profile.dataset_rows // stats.rows


def _cache_use(stats: Stats) -> str:
    profile = stats.profile
    lookups = profile.cache_hits + profile.cache_misses
    if not lookups:
        return ""
    use = f"{profile.cache_hits:,} hits of {lookups:,}, {profile.cache_bytes:,} bytes held"
    needed = _needed_bytes(stats)
    if needed and needed != profile.cache_bytes:
        use += f", and the whole dataset would need about {needed:,}"
    return use


def _notes(stats: Stats) -> dict[str, str]:
    """Return what else is worth knowing, by subject.

    Unlike the advice, which only names an option, a note may call for an edit to the user's code.
    """
    profile = stats.profile
    notes = dict(profile.notes)
    if not advice.needs_format(stats):
        notes.pop(FORMAT_NOTE, None)
    if profile.cache_bytes is not None:
        use = _cache_use(stats)
        remark = notes.pop("cache", None)
        if use or remark:
            notes["cache"] = "; ".join(filter(None, (use, remark)))
        elif stats.batches:
            notes["cache"] = "it holds nothing, since no call that it keeps was slow enough"
        for kind, used in profile.cache_kinds.items():
            if used.hits or used.misses:
                notes[f"cached {kind}"] = (
                    f"{used.hits:,} hits of {used.hits + used.misses:,}, "
                    f"{used.stored_bytes:,} bytes stored, {used.saved_seconds:,.2f} s saved"
                )
    if advice.has_outliers(stats):
        _, slowest_index = profile.slowest[0]
        notes["outliers"] = (
            f"A few samples cost far more than the rest. Look at index {slowest_index} first."
        )
    if advice.is_oversubscribed(stats):
        if profile.are_pools_capped:
            why = "you have set its size, or it is not BLAS's or OpenCV's"
        else:
            why = "without a seed, its sums must be rounded as in torch's workers"
        notes["thread pools"] = f"each worker runs one of its own. It is not capped, since {why}"
    if profile.worker_growth_bytes:
        notes["memory"] = (
            f"A worker's private memory has grown by {profile.worker_growth_bytes / 1e6:,.0f} MB. "
            "If the dataset holds a big Python list or dict, keep that in a NumPy array or tensor."
        )
    return notes
