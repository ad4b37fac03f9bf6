"""Choosing the one option that a loader's figures suggest.

benchmarks/advice.py shows that each piece of advice helps.
"""

import json
from collections.abc import Iterator
from typing import NamedTuple

from shim.memory import limits
from shim.stats import AFFINITY_NOTE, FORMAT_NOTE, FULL, OUTLIER_SECONDS, Stats

# A loop has nothing to gain if it waits for less than this share of its time, or for less than this
# many seconds in all.
_NEGLIGIBLE_SHARE = 0.05
_NEGLIGIBLE_SECONDS = 0.1
# Handing a batch over from a worker costs about a tenth of a millisecond. These two bounds on the
# work for one batch follow from that.
_CHEAP_BATCH_SECONDS = 3e-4
_WORTH_A_WORKER_SECONDS = 1e-3
# Starting a worker costs about 20 milliseconds, so an epoch needs this much work to be worth it.
_WORTH_A_START_SECONDS = 0.2
# A hit in the cache costs up to a tenth of a millisecond, and storing a sample three times that.
_WORTH_CACHING_SECONDS = 3e-4
_MOST_THREADS = 32
# Remembered calls are worth a cache if they take this much of the work.
_WORTH_REMEMBERING_SHARE = 0.25
# Without a seed, each of these options changes which random numbers the samples draw.
_CHANGE_DRAWS = ("num_workers", "threads")


class Advice(NamedTuple):
    text: str
    options: dict[str, object]  # The options to set. This is empty if none would help.


def _advise_setting(why: str, name: str, value: object) -> Advice:
    """Return the advice to set an option, either in code or with a flag of `shim run`."""
    flag = f"--{name.replace('_', '-')}"
    if value is not True:
        flag += f" {value}"
    shown = json.dumps(value) if isinstance(value, str) else value
    return Advice(f"{why}. Set {name}={shown}, or pass {flag}.", {name: value})


def wait_share(stats: Stats) -> float:
    """Return the share of the loop's time that it spent waiting for batches."""
    seconds = stats.profile.loop_seconds
    return min(stats.wait_seconds / seconds, 1.0) if seconds else 0.0


def _work_seconds(stats: Stats) -> float:
    """Return the time spent on making and moving batches, summed over all the processes."""
    profile = stats.profile
    return profile.load_seconds + profile.collate_seconds + profile.transfer_seconds


def has_outliers(stats: Stats) -> bool:
    """Whether a few samples are far slower than the rest, and take a notable part of the work."""
    profile = stats.profile
    if not profile.slowest:
        return False
    worst_seconds, _ = profile.slowest[0]
    threshold = max(OUTLIER_SECONDS, 50 * profile.load_seconds / max(stats.rows, 1))
    return worst_seconds > threshold and profile.outlier_seconds > _work_seconds(stats) / 10


def is_oversubscribed(stats: Stats) -> bool:
    """Whether several workers each run a busy thread pool that is not one of ours."""
    profile = stats.profile
    has_our_threads = profile.threads > 1 or "threads" in profile.notes
    is_notable = profile.helper_seconds > max(_work_seconds(stats) / 5, _NEGLIGIBLE_SECONDS)
    return profile.workers > 1 and is_notable and not has_our_threads


def needs_format(stats: Stats) -> bool:
    """Whether Arrow's matrices are turned into lists, at a cost that could matter."""
    profile = stats.profile
    is_slow = profile.load_seconds > max(
        stats.rows * _WORTH_CACHING_SECONDS, _work_seconds(stats) / 4
    )
    return FORMAT_NOTE in profile.notes and is_slow and not profile.is_columnar


def for_loader(stats: Stats) -> Advice:
    """Return the advice for a loader that has delivered at least one batch."""
    if wait_share(stats) < _NEGLIGIBLE_SHARE:
        return Advice("Loading keeps up with the loop. There is nothing to gain here.", {})
    if stats.wait_seconds < _NEGLIGIBLE_SECONDS:
        return Advice("The loop has waited too briefly for any change to matter.", {})
    remedy = next(_remedies(stats), None)
    if remedy is not None:
        return Advice(remedy.text + _side_effect(stats, remedy), remedy.options)
    return Advice(f"{_bottleneck(stats)}, and no option would help.", {})


def _side_effect(stats: Stats, advice: Advice) -> str:
    """Return the sentence that says how the advice would change the batches, if it would."""
    profile = stats.profile
    if "seed" in advice.options:
        return " A seed gives another order and other draws than you have now."
    if "persistent_workers" in advice.options and not profile.is_seeded:
        return " Without a seed, that changes the order and the draws of later epochs."
    if not profile.may_draw or advice.options.keys().isdisjoint(_CHANGE_DRAWS):
        return ""
    if "threads" in advice.options:
        return " Any random draws of your samples would then differ from run to run."
    return "" if profile.is_seeded else " Without a seed, that changes any random draws."


def _remedies(stats: Stats) -> Iterator[Advice]:
    """Yield each piece of advice that applies, starting with the one that matters most."""
    profile = stats.profile
    workers = profile.workers
    work = _work_seconds(stats)
    work_per_batch = work / stats.batches
    # A stream's batches depend on its workers, and may even be repeated by them.
    can_tune_workers = not (profile.is_auto or profile.is_stream)

    if AFFINITY_NOTE in profile.notes:
        yield Advice(f"Give the workers their CPUs back. See the note on {AFFINITY_NOTE}.", {})
    if needs_format(stats):
        yield Advice(f'Try with_format("numpy"). See the note on {FORMAT_NOTE}.', {})

    is_worth_a_worker = work_per_batch >= _WORTH_A_WORKER_SECONDS
    if workers and can_tune_workers and not is_worth_a_worker and stats.wait_seconds > work:
        why = "These batches are too cheap to be worth a worker"
        yield _advise_setting(why, "num_workers", "auto")

    # Some of the wait for a first batch is that batch's own work, which no option saves.
    starting_seconds = profile.startup_seconds - profile.epochs * work_per_batch
    restarts_workers = workers > 0 and profile.epochs > 1 and not profile.is_persistent
    if restarts_workers and starting_seconds > stats.wait_seconds / 3:
        why = "Much of the wait is for workers to start"
        yield _advise_setting(why, "persistent_workers", True)

    if is_oversubscribed(stats) and not profile.are_pools_capped:
        why = "The workers' thread pools compete, and a seed caps them"
        yield _advise_setting(why, "seed", 0)

    is_round_robin = workers > 1 and not (profile.is_seeded or profile.is_stream)
    if is_round_robin and profile.can_hand_out and has_outliers(stats):
        why = "Workers idle behind slow samples, which a seed lets them pass"
        yield _advise_setting(why, "seed", 0)

    if profile.idle_seconds > work / 2 and not has_outliers(stats):
        threads = min(stats.rows // stats.batches, _MOST_THREADS)
        if profile.can_use_threads and threads >= 2 * profile.threads:
            why = "Samples mostly wait. If the dataset is thread-safe, they can do so together"
            yield _advise_setting(why, "threads", threads)
        elif can_tune_workers:
            why = "Samples mostly wait, which more workers can hide"
            yield _advise_setting(why, "num_workers", "auto")

    is_worth_caching = profile.load_seconds > max(work / 2, stats.rows * _WORTH_CACHING_SECONDS)
    is_worth_remembering = profile.reading_share > _WORTH_REMEMBERING_SHARE
    if profile.epochs > 1 and is_worth_remembering and profile.cache_bytes is None:
        why = f"{profile.reading_share:.0%} of the work reads or tokenizes the same data again"
        yield _advise_setting(why, "cache", True)
    if profile.can_cache and profile.epochs > 1 and is_worth_caching:
        if profile.cache_bytes is None:
            yield _advise_setting("The same samples are loaded in every epoch", "cache", True)
        elif profile.notes.get("cache") == FULL and profile.can_enlarge_cache:
            yield _advise_setting("The cache is full, and there is memory to spare", "cache", True)

    # Without workers, torch's and BLAS's own threads may already be using the other CPUs.
    cpus_per_process = 1 + profile.helper_seconds / (work or 1)
    cpus_in_use = max(workers, 1) * cpus_per_process
    has_heavy_batches = is_worth_a_worker and not profile.is_columnar
    has_long_epochs = work > _WORTH_A_START_SECONDS * max(profile.epochs, 1)
    is_mostly_loading = profile.transfer_seconds < work / 2
    would_workers_help = has_heavy_batches and has_long_epochs and is_mostly_loading
    if can_tune_workers and would_workers_help and cpus_in_use + 0.5 < limits.cpus():
        if profile.idle_cpus is None:
            why = "Loading holds the loop up, and more workers may help if CPUs are idle"
            yield _advise_setting(why, "num_workers", "auto")
        elif profile.idle_cpus > 0.5:
            why = "Loading holds the loop up, and there are CPUs to spare"
            yield _advise_setting(why, "num_workers", "auto")
        else:
            yield Advice("Every CPU is busy, so more workers would not help.", {})


def _bottleneck(stats: Stats) -> str:
    """Return the words that say which part of the work costs most."""
    profile = stats.profile
    work = _work_seconds(stats)
    if work / stats.batches < _CHEAP_BATCH_SECONDS:
        return "Batches are cheap, the loop does little with each"
    loading = "Gathering rows" if profile.is_columnar else "Loading samples"
    seconds_by_part = {
        loading: profile.load_seconds,
        "Collation": profile.collate_seconds,
        "Moving batches": profile.transfer_seconds,
    }
    costliest = max(seconds_by_part, key=seconds_by_part.__getitem__)
    if seconds_by_part[costliest] > work / 2:
        return f"{costliest} costs most"
    return "No one part costs most"
