"""Keeping a worker out of the signals that are meant for the training process.

Note [Signals in a worker]
A terminal or a scheduler signals the whole job. What that means is for the script to decide, and if
it dies, its workers do too. So a worker lives through these signals, and runs none of the script's
handlers. It catches them, as an ignored signal would stay ignored in the programs that a dataset
starts. It has the signals blocked from its start until its own handlers are in place.
"""

import contextlib
import multiprocessing.resource_tracker
import operator
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any


def _numbers(*names: str) -> set[int]:
    return {getattr(signal, name) for name in names if hasattr(signal, name)}


_FOR_THE_JOB = _numbers("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
# A worker inherits no timer, so these come from its dataset, which may count on the handler.
_TIMERS = _numbers("SIGALRM", "SIGVTALRM", "SIGPROF")
_CAN_BLOCK = hasattr(signal, "pthread_sigmask")

# This holds the signals that the worker has lived through, until it has dealt with them.
received: set[int] = set()


def to_survive() -> list[int]:
    """Return the usual signals for a job, and any other that this process has a handler for."""
    handled = {each for each in signal.valid_signals() if callable(signal.getsignal(each))}
    return sorted(map(int, _FOR_THE_JOB | (handled - _TIMERS)))


@contextlib.contextmanager
def blocked_for_a_child(numbers: list[int], start_method: str) -> Iterator[None]:
    """Block these signals for a while, so that a child which starts meanwhile inherits the mask."""
    # A fork server would pass the mask on to the script's other processes. See `BlockingName`.
    if not _CAN_BLOCK or start_method == "forkserver":
        yield
        return
    if start_method == "spawn":
        # Starting the resource tracker unblocks some signals, so that has to happen first.
        multiprocessing.resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Call:
    """Unpickling this makes the call, and gives its result."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class BlockingName(str):
    """A process's name that blocks signals when it is unpickled.

    A fork server's child reads its name first, and then takes seconds to import the script.
    """

    numbers: list[int]

    def __reduce__(self) -> tuple[Any, ...]:
        block = _Call(signal.pthread_sigmask, signal.SIG_BLOCK, self.numbers)
        return operator.getitem, ((str(self), block), 0)


def survive(numbers: list[int]) -> None:
    """In the worker, catch these signals and record them in `received`, then unblock them."""
    worker = os.getpid()

    def record_signal(number: int, frame: object) -> None:
        received.add(number)
        if os.getpid() != worker:  # The dataset has forked.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    # Through the inherited descriptor, the script's event loop would hear of each signal again.
    signal.set_wakeup_fd(-1)
    for number in numbers:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, record_signal)
            if _CAN_BLOCK:
                signal.siginterrupt(number, False)
    if _CAN_BLOCK:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    received.clear()
