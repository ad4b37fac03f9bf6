"""Measuring how much of a batch's time the cache could save, without caching anything."""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from shim import interrupts
from shim.caching import store
from shim.calls.remembered.memo import Reader
from shim.calls.remembered.rememberer import imported_readers
from shim.patches import rebinding

T = TypeVar("T")


class ReaderTimer:
    """Adds up the time of the calls that the cache would remember."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._key_seconds = 0.0
        self._total_seconds = 0.0
        self._is_in_a_call = False  # One reader may call another.

    @property
    def share(self) -> float:
        return self.seconds / ((self._total_seconds - self._key_seconds) or 1.0)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        handlers = {
            target: functools.partial(self._handle, reader) for target, reader in imported_readers()
        }
        started = perf_counter()
        try:
            return rebinding.Handled(handlers).call(function, *args)
        finally:
            self._total_seconds += perf_counter() - started

    def _handle(
        self, reader: Reader, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_in_a_call or not self._has_key(reader, args, kwargs):
            return original(*args, **kwargs)
        started = perf_counter()
        self._is_in_a_call = True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_in_a_call = False
            seconds = perf_counter() - started
            if store.is_worth_keeping(seconds / 2, 0):  # A hit must be clearly quicker.
                self.seconds += seconds

    def _has_key(self, reader: Reader, args: Any, kwargs: Any) -> bool:
        started = perf_counter()
        try:
            return reader.key(*args, **kwargs) is not None
        except Exception:
            interrupts.pass_on()
            return False
        finally:
            self._key_seconds += perf_counter() - started
