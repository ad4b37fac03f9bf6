"""Running a function in a fork, so that nothing that it does to the user's objects lasts."""

import contextlib
import multiprocessing
import os
import random
import signal
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

import torch

from shim.engines.process import open_files
from shim.errors import LoadingError, TargetError
from shim.patches import stdlib_multiprocessing
from shim.scopes import stack

T = TypeVar("T")


def require_fork() -> None:
    if "fork" not in multiprocessing.get_all_start_methods():
        raise TargetError("compare runs your loader in forks, which this system cannot make.")


def in_a_fork(function: Callable[[], T], holder: object, seconds: float | None) -> T:
    """Return the result of `function`, or raise a `LoadingError` that says why there is none.

    Args:
        function: It finds the generators as they are now, and may start processes of its own.
        holder: The fork gets its own offset in each file that this holds open.
        seconds: The fork is ended after this long, unless that is None.
    """
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    arguments = function, sender, open_files.being_read(holder), random.getstate()
    process = context.Process(target=_main, args=arguments)
    with receiver, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        with sender:
            process.start()
        try:
            result, failure = _answer(receiver, process, seconds)
        finally:
            _end(process)
    if failure:
        raise LoadingError(failure)
    return result  # type: ignore[return-value]


def _answer(
    receiver: Connection, process: multiprocessing.process.BaseProcess, seconds: float | None
) -> tuple[object, str]:
    """The fork's workers inherit the pipe, so its death must be looked for apart."""
    waited = 0.0
    while not receiver.poll(0.1):
        waited += 0.1
        if not process.is_alive() and not receiver.poll():
            break
        if seconds is not None and waited > seconds:
            return None, f"it had not finished after {seconds:.0f} s"
    else:
        with contextlib.suppress(EOFError):
            return receiver.recv()  # type: ignore[no-any-return]
    process.join()
    return None, f"its process ended with exit code {process.exitcode}"


def _end(process: multiprocessing.process.BaseProcess) -> None:
    assert process.pid is not None
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def _main(
    function: Callable[[], object],
    sender: Connection,
    files: list[open_files.OpenFile],
    random_state: tuple[object, ...],
) -> None:
    os.setpgid(0, 0)  # The workers that it starts are ended together with it.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It is no longer in the terminal's foreground.
    open_files.reopen(files)
    stack.leave_all()
    stdlib_multiprocessing.forget_fork_server()
    torch.set_num_threads(1)  # The threads of its pool are gone, and it would wait for them.
    warnings.simplefilter("ignore")
    random.setstate(random_state)  # Python reseeds this generator in every fork.
    try:
        answer = function(), ""
    except BaseException as error:
        answer = None, "".join(traceback.format_exception(error)).rstrip()
    sender.send(answer)
