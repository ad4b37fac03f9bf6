"""The one option that a loader's figures suggest. benchmarks/advice.py shows that each helps."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from shim.memory import limits
from shim.stats import FULL, OUTLIER_SECONDS, Stats

# A loop that waits for less than this share of its time, or this long in all, has nothing to gain.
_NEGLIGIBLE, _NEGLIGIBLE_SECONDS = 0.05, 0.1
# Handing a batch over from a worker costs about a tenth of a millisecond, and starting one 20.
_LIGHT_SECONDS, _WORTH_A_WORKER_SECONDS, _WORTH_A_START_SECONDS = 3e-4, 1e-3, 0.2
# A hit in the cache costs up to a tenth of a millisecond, and storing a sample three times that.
_WORTH_CACHING_SECONDS = 3e-4
_MOST_THREADS = 32


class Advice(NamedTuple):
    text: str
    options: dict[str, object]  # Empty if none would help.


def _to_set(why: str, name: str, value: object) -> Advice:
    flag = f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")
    shown = json.dumps(value) if isinstance(value, str) else value
    return Advice(f"{why}. Set {name}={shown}, or pass {flag}.", {name: value})


def wait_share(stats: Stats) -> float:
    seconds = stats.profile.loop_seconds
    return min(stats.wait_seconds / seconds, 1.0) if seconds else 0.0


def _work(stats: Stats) -> float:
    profile = stats.profile
    return profile.load_seconds + profile.collate_seconds + profile.transfer_seconds


def has_outliers(stats: Stats) -> bool:
    profile = stats.profile
    usual = max(OUTLIER_SECONDS, 50 * profile.load_seconds / max(stats.rows, 1))
    is_far_off = bool(profile.slowest) and profile.slowest[0][0] > usual
    return is_far_off and profile.outlier_seconds > _work(stats) / 10


def is_oversubscribed(stats: Stats) -> bool:
    profile = stats.profile
    has_our_threads = profile.threads > 1 or "threads" in profile.notes
    is_notable = profile.helper_seconds > max(_work(stats) / 5, _NEGLIGIBLE_SECONDS)
    return profile.workers > 1 and is_notable and not has_our_threads


def for_loader(stats: Stats) -> Advice:
    if wait_share(stats) < _NEGLIGIBLE:
        return Advice("Loading keeps up with the loop. There is nothing to gain here.", {})
    if stats.wait_seconds < _NEGLIGIBLE_SECONDS:
        return Advice("The loop has waited too briefly for any change to matter.", {})
    return next(_remedies(stats), None) or Advice(f"{_limit(stats)}, and no option would help.", {})


def _remedies(stats: Stats) -> Iterator[Advice]:
    """Those that apply, the most telling first."""
    profile, work = stats.profile, _work(stats)
    workers, for_a_batch = profile.workers, work / stats.batches
    # A stream's batches depend on its workers, and may even be repeated by them.
    can_tune = not (profile.is_auto or profile.is_stream)
    is_worth_a_worker = for_a_batch >= _WORTH_A_WORKER_SECONDS
    if workers and can_tune and not is_worth_a_worker and stats.wait_seconds > work:
        yield _to_set("These batches are too cheap to be worth a worker", "num_workers", "auto")
    # Some of the wait for a first batch is its own work, which no option saves.
    starting = profile.startup_seconds - profile.epochs * for_a_batch
    is_restarted = workers and profile.epochs > 1 and not profile.is_persistent
    if is_restarted and starting > stats.wait_seconds / 3:
        why = "Much of the wait is for workers to start. If you do not edit the dataset, keep them"
        yield _to_set(why, "persistent_workers", True)
    if is_oversubscribed(stats) and not profile.are_pools_capped:
        yield _to_set("The workers' thread pools compete, and a seed caps them", "seed", 0)
    is_in_turns = workers > 1 and not (profile.is_seeded or profile.is_stream)
    if is_in_turns and profile.can_hand_out and has_outliers(stats):
        yield _to_set("Workers idle behind slow samples, which a seed lets them pass", "seed", 0)
    if profile.idle_seconds > work / 2 and not has_outliers(stats):
        threads = min(stats.rows // stats.batches, _MOST_THREADS)
        if profile.can_use_threads and threads >= 2 * profile.threads:
            why = "Samples mostly wait. If the dataset is thread-safe, they can do so together"
            yield _to_set(why, "threads", threads)
        elif can_tune:
            yield _to_set("Samples mostly wait, which more workers can hide", "num_workers", "auto")
    is_worth_caching = profile.load_seconds > max(work / 2, stats.rows * _WORTH_CACHING_SECONDS)
    if profile.can_cache and profile.epochs > 1 and is_worth_caching:
        if profile.cache_bytes is None:
            yield _to_set("The same samples are loaded in every epoch", "cache", True)
        elif profile.notes.get("cache") == FULL and profile.can_enlarge_cache:
            yield _to_set("The cache is full, and there is memory to spare", "cache", True)
    # Inline, torch's and BLAS's own threads may already be using the other CPUs.
    in_use = max(workers, 1) * (1 + profile.helper_seconds / (work or 1))
    is_heavy = is_worth_a_worker and not profile.is_columnar
    is_long = work > _WORTH_A_START_SECONDS * max(profile.epochs, 1)
    is_in_workers = profile.transfer_seconds < work / 2
    if can_tune and is_heavy and is_long and is_in_workers and in_use + 0.5 < limits.cpus():
        why = "Loading holds the loop up, and there are CPUs to spare"
        yield _to_set(why, "num_workers", "auto")


def _limit(stats: Stats) -> str:
    profile, work = stats.profile, _work(stats)
    if work / stats.batches < _LIGHT_SECONDS:
        return "Batches are cheap, the loop does little with each"
    parts = {
        "Gathering rows" if profile.is_columnar else "Loading samples": profile.load_seconds,
        "Collation": profile.collate_seconds,
        "Moving batches": profile.transfer_seconds,
    }
    name = max(parts, key=parts.__getitem__)
    return f"{name} costs most" if parts[name] > work / 2 else "No one part costs most"
