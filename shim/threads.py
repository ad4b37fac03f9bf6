"""A pool of threads in which the reads of one batch wait for storage at the same time."""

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
# After an error, calls that have begun get this long to end, so that none of them is still running
# when the training loop goes on.
_GRACE_SECONDS = 5.0


class Threads:
    """A pool of at most `most` daemon threads, which start when they are first needed.

    It is not a ThreadPoolExecutor, because an executor's threads are joined at exit, where one
    stuck read would hang the program. The threads last from batch to batch, since a dataset may
    keep a connection for each thread.
    """

    def __init__(self, most: int) -> None:
        self._max_threads = most
        self._reset()

    def _reset(self) -> None:
        """Begin again with an empty queue and no threads."""
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._thread_count = 0
        self._pid = os.getpid()
        self._stop_threads = weakref.finalize(self, self._calls.put, None)

    def start(self, function: Callable[[T], R], items: Iterable[T]) -> "list[futures.Future[R]]":
        """Queue a call of `function` for each item, and return the futures in the same order."""
        if self._pid != os.getpid():
            self._reset()  # A forked process has none of its parent's threads.
        calls: list[Call] = [
            (futures.Future(), function, item, contextvars.copy_context()) for item in items
        ]
        while self._thread_count < min(self._max_threads, len(calls)):
            threading.Thread(target=_serve, args=[self._calls], name="shim", daemon=True).start()
            self._thread_count += 1
        for call in calls:
            self._calls.put(call)
        return [call[0] for call in calls]

    def abandon(self, started: "list[futures.Future[Any]]", cause: BaseException) -> None:
        """Cancel the calls that have not begun, and give the running ones some time to end.

        If `cause` is not an ordinary exception, as after Ctrl-C, this does not wait for them.
        """
        running = [future for future in started if not future.cancel()]
        timeout = _GRACE_SECONDS if isinstance(cause, Exception) else 0.0
        if futures.wait(running, timeout).not_done:
            self.close()  # The threads that run those calls may never be free again.

    def close(self) -> None:
        """Tell the threads to end. A later `start` makes new ones."""
        self._stop_threads()
        self._reset()


def _serve(calls: "queue.SimpleQueue[Call | None]") -> None:
    while _run_call(calls.get()):
        pass
    calls.put(None)  # Pass the signal to stop on to the next thread.


def _run_call(call: Call | None) -> bool:
    """Run one call, unless it was cancelled. Return False for None, the signal to stop."""
    if call is None:
        return False
    future, function, item, context = call
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(context.run(function, item))
        except BaseException as error:
            future.set_exception(error)
    return True
