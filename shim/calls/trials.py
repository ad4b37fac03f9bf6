"""Auditing a replacement, and letting the clock choose between it and the library's function.

Note [Trials]
Each kind of argument of each call has a trial. A comparison makes the result both ways, delivers
the library's, and gives a point to the quicker way. Every use is compared until the replacement
leads. After that, comparisons take a small share of its own time, and each epoch begins with one.
A replacement that falls behind is dropped for that kind.
"""

import collections
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, cast

from shim import interrupts
from shim.calls.base import CallFailed, Plan, describe
from shim.patches import rebinding
from shim.sampling import generators

_AUDIT_SHARE = 0.015
# No way leads by more than this. So one slow moment decides nothing, but a lasting change does.
_MAX_LEAD = 3
# A replacement that has not led in this many comparisons in a row is no better than the library.
_MAX_UNDECIDED = 6
# The first run of a call that is quicker than this is mostly cache misses, so it is timed again.
_QUICK_SECONDS = 1e-4
_REPEATS = 2
# A call or a comparison that takes longer than this is never repeated outside the budget.
_CHEAP_SECONDS = 0.02

# The replacer marks its own thread here. The threads that load samples for it have no mark.
this_thread = threading.local()


@dataclasses.dataclass(slots=True)
class Trial:
    """What is known about one kind of argument."""

    uses_left: int = 0  # The next comparison comes after this many uses.
    uses: int = 0
    lead: int = 0  # This is the replacement's points, less the library's.
    comparisons: int = 0
    undecided: int = 0  # It has not led in this many of the latest comparisons.
    is_dropped: bool = False
    saved_seconds: float = 0.0  # The latest comparison found that a use saves this much.
    audit_seconds: float = 0.0

    def score(self, our_seconds: float, their_seconds: float, audit_seconds: float) -> None:
        """Count a comparison, and decide when the next one is due."""
        point = 1 if our_seconds < their_seconds else -1
        self.lead = min(self.lead + point, _MAX_LEAD)
        self.comparisons += 1
        self.audit_seconds = audit_seconds
        self.undecided = 0 if self.lead > 0 else self.undecided + 1
        self.is_dropped = self.lead == -_MAX_LEAD or self.undecided == _MAX_UNDECIDED
        if point > 0:
            self.saved_seconds = their_seconds - our_seconds
        if self.lead > 0:
            self.uses_left = int(audit_seconds / (_AUDIT_SHARE * min(our_seconds, their_seconds)))


class _Attempt(NamedTuple):
    result: Any
    seconds: float
    description: object


class Tally:
    """The trials of one call, for one loader in one process."""

    def __init__(
        self,
        plan: Callable[..., Plan | None] = lambda *args, **kwargs: None,
        draws_from: Sequence[Any] = (),
    ) -> None:
        self._plan = plan
        self._draws_from = draws_from
        self.trials: dict[Hashable, Trial] = collections.defaultdict(Trial)
        self.calls = 0
        self.has_differed = False
        self.has_passed = False  # The replacer clears this once it has seen it.

    def _kept(self) -> list[Trial]:
        # The list is made in one step, since another thread may add a trial.
        return [trial for trial in list(self.trials.values()) if not trial.is_dropped]

    @property
    def saved_seconds(self) -> float:
        """The time that the trials which go on have saved, or would have without comparisons."""
        return sum((trial.uses + trial.comparisons) * trial.saved_seconds for trial in self._kept())

    @property
    def is_undecided(self) -> bool:
        return any(trial.undecided for trial in self._kept())

    def start_epoch(self) -> None:
        """Have the most used kind compared at its next use."""
        busiest = max(self._kept(), key=lambda trial: trial.uses, default=None)
        if busiest is not None and busiest.audit_seconds < _CHEAP_SECONDS:
            busiest.uses_left = 0

    def handle(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make one call. This is the hottest code, so it repeats the first lines of `run`."""
        self.calls += 1
        failure = None
        try:
            plan = self._plan(*args, **kwargs)
            if plan is not None:
                kind, make = plan
                trial = self.trials[kind]
                if trial.uses_left > 0:
                    trial.uses_left -= 1
                    trial.uses += 1
                    return make()
        except CallFailed as failed:
            failure = failed.error
        except Exception:
            interrupts.pass_on()
            plan = None
        if failure is not None:
            raise failure
        if plan is None or trial.is_dropped:
            return original(*args, **kwargs)

        def plan_and_make() -> Any:  # The clock must count the planning too.
            _, make = cast(Plan, self._plan(*args, **kwargs))
            return make()

        theirs = functools.partial(original, *args, **kwargs)
        return self.run(kind, plan_and_make, theirs, self._draws_from)

    def run(
        self,
        kind: Hashable,
        ours: Callable[[], Any],
        theirs: Callable[[], Any],
        drawn_from: Sequence[Any] = (),
    ) -> Any:
        """Return the result of either way. `drawn_from` has the generators that they both use."""
        trial = self.trials[kind]
        # A comparison undoes draws, which it must not do to those of samples in other threads.
        is_helper_thread = drawn_from and not hasattr(this_thread, "is_a_fetcher")
        if trial.is_dropped or self.has_differed or is_helper_thread:
            return theirs()
        if trial.uses_left > 0:
            trial.uses_left -= 1
            trial.uses += 1
            return ours()
        return self._compare(trial, _Ways(ours, theirs, drawn_from))

    @rebinding.unhandled
    def _compare(self, trial: Trial, ways: "_Ways") -> Any:
        started = perf_counter()
        our_seconds = math.inf
        their_seconds = math.inf
        for repeat in range(_REPEATS + 1):
            try:
                # The way that runs second finds the data in the CPU's cache, so they take turns.
                ours, theirs = ways.attempt_both((trial.comparisons + repeat) % 2 == 0)
            except Exception:
                trial.is_dropped = True  # The library refuses these arguments, so we must too.
                raise
            if ours is None:
                break
            if ours.description != theirs.description:
                return self._after_a_mismatch(trial, ways, ours, theirs)
            self.has_passed = True
            our_seconds = min(our_seconds, ours.seconds)
            their_seconds = min(their_seconds, theirs.seconds)
            # A loss may come from work that is done only once, such as building a table.
            is_clear_win = their_seconds > max(our_seconds, _QUICK_SECONDS)
            if is_clear_win or their_seconds > _CHEAP_SECONDS:
                break
        if ours is None:
            trial.score(math.inf, theirs.seconds, perf_counter() - started)
            trial.uses_left = 0  # Only a result that has passed may earn uses.
        else:
            trial.score(our_seconds, their_seconds, perf_counter() - started)
        return theirs.result

    def _after_a_mismatch(
        self, trial: Trial, ways: "_Ways", ours: _Attempt, theirs: _Attempt
    ) -> Any:
        """Stop using the replacement, and return the library's result."""
        trial.is_dropped = True
        ours_again, theirs_again = ways.attempt_both(is_ours_first=True)
        # If another thread draws from the same generators, no two runs need be alike.
        may_race = ways.drawn_from and threading.active_count() > 1
        is_repeatable = (
            ours_again is not None
            and ours_again.description == ours.description
            and theirs_again.description == theirs.description
        )
        if is_repeatable or not may_race:
            self.has_differed = True
            for each in list(self.trials.values()):
                each.uses_left = 0
        return theirs_again.result


class _Ways:
    """The two ways to make one result. Each attempt starts from the same generators' states."""

    def __init__(
        self, ours: Callable[[], Any], theirs: Callable[[], Any], drawn_from: Sequence[Any]
    ) -> None:
        self._ours = ours
        self._theirs = theirs
        self.drawn_from = drawn_from
        self._snapshots = list(map(generators.snapshot, drawn_from))

    def attempt_both(self, is_ours_first: bool) -> tuple[_Attempt | None, _Attempt]:
        """Return our attempt, or None if it raised, and the library's."""
        if not is_ours_first:
            theirs = self._attempt(self._theirs)
            ours = self._attempt_ours()
            if ours is not None:
                return ours, theirs
            return None, self._attempt(self._theirs)  # Ours may have written to a given `out`.
        return self._attempt_ours(), self._attempt(self._theirs)

    def _attempt_ours(self) -> _Attempt | None:
        try:
            return self._attempt(self._ours)
        except Exception:
            interrupts.pass_on()
            return None

    def _attempt(self, way: Callable[[], Any]) -> _Attempt:
        for restore in self._snapshots:
            restore()
        started = perf_counter()
        result = way()
        seconds = perf_counter() - started
        return _Attempt(result, seconds, (describe(result), generators.marks(self.drawn_from)))
