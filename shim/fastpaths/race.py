"""Letting the clock decide whether a fast path is worth having, and worth looking for."""

import collections
import statistics
from collections.abc import Callable
from time import perf_counter

SLOWER = "your own code makes these batches faster than a fast path does"
# A path is raced after this many batches. By then its costs of starting up are behind it.
RACE_AFTER_BATCHES = 256
_ROUNDS = 7
# A path that is this many times as fast in a round needs no further round.
_CLEAR_WIN = 2.0
# Looking for a path that has been refused takes at most this share of the program's time.
SEARCH_SHARE = 0.005


class RaceRecord:
    """What the clock has shown about one loader's paths, in one process."""

    def __init__(self) -> None:
        self.batches: collections.Counter[str] = collections.Counter()  # The keys are signatures.
        self.slower: set[str] = set()
        self._refusal = ""
        self._search_due = 0.0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return RaceRecord, ()

    def note_search(self, started: float, refusal: str) -> None:
        """Record a search for a path. `refusal` says why there is none, or else is empty."""
        now = perf_counter()
        # The first search also imports and warms up much, so it says little about the next.
        is_repeated = bool(refusal and self._refusal)
        self._search_due = now + (now - started) / SEARCH_SHARE if is_repeated else 0.0
        self._refusal = refusal

    def recent_refusal(self) -> str:
        """Return the last search's refusal, if it is too soon to search again."""
        return self._refusal if perf_counter() < self._search_due else ""


def is_slower(path: Callable[[], object], users_code: Callable[[], object]) -> bool:
    """Make one batch both ways, a few times in turn, and return whether the path loses."""
    ratios = []
    for _ in range(_ROUNDS):
        ratios.append(_seconds(users_code) / _seconds(path))
        if min(ratios) > _CLEAR_WIN and len(ratios) > 1:
            break
    return statistics.median(ratios) < 1


def _seconds(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    return perf_counter() - started
