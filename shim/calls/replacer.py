"""Choosing which calls to replace while a loader fetches. See Note [Rebinding] and Note [Trials].

Any call that we know is looked for in a loader's first batches, and now and then after those. In
between, only the calls that it was seen to make are rebound.
"""

import importlib
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from shim import native
from shim.calls.base import Call, Wrapper
from shim.calls.trials import Tally, this_thread
from shim.patches import rebinding

T = TypeVar("T")
# Each file is imported only once the program has imported its library.
_FILES = {"torch": "torch", "PIL.Image": "pillow", "torchvision.transforms": "torchvision"}
# New calls are looked for in this many first batches, and then once in this many.
LOOK_PERIOD = 64
# Reaching a handler takes about the first of these times, and rebinding for a batch the second.
_CALL_SECONDS = 1.2e-6
_BATCH_SECONDS = 2.5e-6
# A call is no longer rebound once its costs exceed its savings by this share of the loading time.
_MAX_LOSS = 0.003


def known_calls() -> list[Call | Wrapper]:
    """Return the calls of the libraries that the program has imported so far."""
    if not native.IS_BUILT:
        return []
    files = [file for library, file in _FILES.items() if library in sys.modules]
    modules = [importlib.import_module(f"{__package__}.{file}") for file in files]
    return [call for module in modules for call in module.CALLS]


class _Replaced:
    """One call that a loader may replace."""

    def __init__(self, call: Call | Wrapper, target: rebinding.Target) -> None:
        self.name = call.path.removesuffix(".__call__").removesuffix(".forward")
        self.target = target
        self.is_dropped = False
        self.passed_at: int | None = None  # The position of the last batch whose audit passed.
        if isinstance(call, Call):
            self.tally = Tally(call.plan, call.draws_from)
            self.handler: Callable[..., Any] = self.tally.handle
        else:
            self.tally = Tally()
            self.handler = call.handler_for(self.tally)


class Replacer:
    """The replaced calls of one loader, in one process. It lasts from epoch to epoch."""

    def __init__(self) -> None:
        self._replaced: dict[Call | Wrapper, _Replaced] = {}
        self._in_use: list[_Replaced] = []
        self._handled: rebinding.Handled | None = None
        self._modules = 0  # This many modules had been imported when calls were last added.
        self._batches = 0
        self._seconds = 0.0
        # The fetcher takes these two texts, for a warning and for the report.
        self.difference = ""
        self.note: str | None = None
        self._last_note = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return Replacer, ()

    def start_epoch(self) -> None:
        self._last_note = ""
        for each in self._in_use:
            each.passed_at = None
            each.tally.start_epoch()

    def call(self, position: int, function: Callable[..., T], *args: Any) -> T:
        """Call `function`, which makes the batch at `position`, with the calls replaced."""
        this_thread.is_a_fetcher = True
        self._batches += 1
        if self._batches <= LOOK_PERIOD or self._batches % LOOK_PERIOD == 0:
            return self._call_and_look(position, function, *args)
        if self._handled is None:
            return function(*args)
        started = perf_counter()
        try:
            return self._handled.call(function, *args)
        finally:
            self._seconds += perf_counter() - started
            self._collect_audits(position)

    def _call_and_look(self, position: int, function: Callable[..., T], *args: Any) -> T:
        self._add_calls_of_new_libraries()
        wanted = [each for each in self._replaced.values() if not each.is_dropped]
        started = perf_counter()
        try:
            return _handled(wanted).call(function, *args)
        finally:
            self._seconds += perf_counter() - started
            self._in_use = [each for each in wanted if each.tally.calls]
            self._collect_audits(position)
            self._drop_losers()
            self._handled = _handled(self._in_use) if self._in_use else None

    def _add_calls_of_new_libraries(self) -> None:
        if self._modules == len(sys.modules):
            return
        for call in known_calls():
            target = None if call in self._replaced else rebinding.find(call.module, call.path)
            if target is not None:
                self._replaced[call] = _Replaced(call, target)
        self._modules = len(sys.modules)

    def _drop_losers(self) -> None:
        for each in self._in_use:
            tally = each.tally
            cost = tally.calls * _CALL_SECONDS + self._batches * _BATCH_SECONDS
            loss = cost - tally.saved_seconds
            each.is_dropped = loss > _MAX_LOSS * self._seconds and not tally.is_undecided
        self._in_use = [each for each in self._in_use if not each.is_dropped]

    def _collect_audits(self, position: int) -> None:
        for each in self._in_use:
            if each.tally.has_differed:
                self.difference = _describe_difference(each, position)
            elif each.tally.has_passed:
                each.tally.has_passed = False
                each.passed_at = position
                self._update_note()

    def _update_note(self) -> None:
        names = [each.name for each in self._in_use if each.tally.saved_seconds]
        note = ", ".join(dict.fromkeys(names))
        if note and note != self._last_note:
            self._last_note = note
            self.note = note


def _handled(replaced: list[_Replaced]) -> rebinding.Handled:
    return rebinding.Handled({each.target: each.handler for each in replaced})


def _describe_difference(replaced: _Replaced, position: int) -> str:
    found = f"Our replacement of {replaced.name} showed it, in batch {position} of this epoch."
    if not any(trial.uses for trial in replaced.tally.trials.values()):
        return f"{found} No result of it had been used."
    since = "late in the last epoch"
    if replaced.passed_at is not None:
        since = f"batch {replaced.passed_at}"
    return (
        f"{found} Batches from {since} up to that one may have been wrong, and earlier ones if "
        "only some results differ."
    )
