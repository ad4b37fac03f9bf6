"""Threads that do the waiting for one batch."""

import contextvars
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
Call = tuple["futures.Future[Any]", Callable[[Any], Any], object, contextvars.Context]
# After an error, calls that have begun get this long to end, so that none runs beside the loop.
_SETTLE_SECONDS = 5.0


class Threads:
    """Not an executor, whose threads are joined at exit: one stuck read would hang the program.

    They last from batch to batch, since a dataset may keep a connection for each thread.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._count, self._pid = 0, os.getpid()
        self._dismiss = weakref.finalize(self, self._calls.put, None)

    def start(self, function: Callable[[T], R], items: Iterable[T]) -> "list[futures.Future[R]]":
        if self._pid != os.getpid():
            self._start_afresh()
        calls: list[Call] = [
            (futures.Future(), function, item, contextvars.copy_context()) for item in items
        ]
        while self._count < min(self._most, len(calls)):
            threading.Thread(target=_serve, args=[self._calls], name="shim", daemon=True).start()
            self._count += 1
        for call in calls:
            self._calls.put(call)
        return [call[0] for call in calls]

    def abandon(self, started: "list[futures.Future[Any]]", cause: BaseException) -> None:
        """Begin no more of these. Ctrl-C does not wait for the others."""
        running = [future for future in started if not future.cancel()]
        if futures.wait(running, _SETTLE_SECONDS * isinstance(cause, Exception)).not_done:
            self.close()  # They may never be free again.

    def close(self) -> None:
        self._dismiss()
        self._start_afresh()


def _serve(calls: "queue.SimpleQueue[Call | None]") -> None:
    while _do(calls.get()):
        pass
    calls.put(None)  # For the next thread.


def _do(call: Call | None) -> bool:
    if call is None:
        return False
    future, function, item, context = call
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(context.run(function, item))
        except BaseException as error:
            future.set_exception(error)
    return True
