"""Starting one worker process, and making sure that it ends."""

import atexit
import contextlib
import gc
import multiprocessing
import multiprocessing.util  # It must register its exit handler first, so that ours runs before it.
import os
import pickle
import signal
import socket
import time
import weakref
from collections.abc import Iterable, Iterator
from multiprocessing import reduction
from typing import Any

from shim.engines.process import exceptions, open_files, parent_death, signals, worker_loop
from shim.engines.process.channel import Channel
from shim.engines.process.messages import ProcessContext, WorkerConfig
from shim.engines.process.status import WorkerStatus
from shim.errors import LoadingError
from shim.fetch import phases
from shim.memory.arena import Arena, unnamed_file
from shim.patches import stdlib_multiprocessing

# An idle worker exits at once unless the user's own clean-up is slow. torch allows it as long.
IDLE_GRACE_SECONDS = 5.0
BUSY_GRACE_SECONDS = 0.25

_live: "weakref.WeakSet[WorkerProcess]" = weakref.WeakSet()


class _InFile:
    """Pickles a worker's config into a file. Under fork, nothing is pickled.

    Through multiprocessing's own pipe, a large dataset blocks the training process for ever if
    the worker dies while reading it.
    """

    def __init__(self, config: WorkerConfig, files: contextlib.ExitStack) -> None:
        self.config = config
        self._files = files

    def __reduce__(self) -> tuple[Any, ...]:
        if os.name != "posix":
            return _InFile, (self.config, None)
        file = self._files.enter_context(open(unnamed_file(0), "w+b"))  # noqa: SIM115
        reduction.dump(self.config, file)
        file.seek(0)
        return _from_file, (reduction.DupFd(file.fileno()),)


def _from_file(handle: Any) -> _InFile:
    with open(handle.detach(), "rb") as file:
        return _InFile(pickle.load(file), contextlib.ExitStack())


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Turn the garbage collector off while a worker starts.

    A fork inherits our garbage. Freeing a CUDA batch in the fork would call CUDA, and crash.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _run(packed: _InFile, index: int, handles: worker_loop.WorkerHandles, collects: bool) -> None:
    gc.freeze()
    if collects:
        gc.enable()
    worker_loop.main(packed.config, index, handles)


class WorkerProcess:
    """The training process's handle on a worker."""

    def __init__(
        self,
        context: ProcessContext,
        config: WorkerConfig,
        index: int,
        arena: Arena | None,
        status: WorkerStatus,
    ) -> None:
        status.slot(index)[0] = phases.NOT_STARTED
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours, blocking=False)
        read_end, self._death_pipe = multiprocessing.Pipe(duplex=False)
        method = context.get_start_method()
        to_reopen = []
        if method == "fork":
            to_reopen = open_files.being_read(config.fetch.dataset, config.fetch.collate_fn)
        handles = worker_loop.WorkerHandles(
            theirs, read_end, arena, status, to_reopen, signals.to_survive()
        )
        files = contextlib.ExitStack()
        arguments = (_InFile(config, files), index, handles, gc.isenabled())
        self._process = context.Process(target=_run, args=arguments, daemon=True)
        _live.add(self)
        with theirs, read_end, files:
            try:
                self._start(method, handles.signals)
            except BaseException as error:
                self.disown()
                if isinstance(error, pickle.PicklingError | AttributeError | TypeError):
                    raise _unpicklable(config, error) from error
                raise
            self.pid: int = self._process.pid
            parent_death.arm(read_end, self.pid)

    def _start(self, method: str, numbers: list[int]) -> None:
        """Start the process with these signal numbers blocked. See Note [Signals in a worker]."""
        process = self._process
        self._has_a_server = method == "forkserver"
        if self._has_a_server:
            process.name = signals.BlockingName(process.name)
            process.name.numbers = numbers
        with signals.blocked_for_a_child(numbers, method), _without_collections():
            try:
                process.start()
            except (EOFError, ConnectionError):
                if not self._has_a_server:
                    raise
                process.start()  # The job's signal has ended the server, and this starts another.
        process.name = str(process.name)
        stdlib_multiprocessing.terminate_by_killing(process)

    @property
    def _has_lost_its_server(self) -> bool:
        """Whether the fork server that started this worker has died.

        A fork server dies of SIGTERM, and multiprocessing then takes its children for dead.
        """
        return self._has_a_server and self._process.exitcode == 255

    def is_alive(self) -> bool:
        if self._process.is_alive():
            return True
        return self._has_lost_its_server and parent_death.is_held(self._death_pipe)

    def has_died(self) -> bool:
        """Whether a worker that was not asked to exit is dead.

        A fork server reports a death only when it next runs, but the worker's pipe closes at once.
        """
        if self._has_a_server and not parent_death.is_held(self._death_pipe):
            return True
        return not self.is_alive()

    def cause_of_death(self) -> str:
        """Describe how the process ended. Call this after `end`."""
        code = self._process.exitcode
        if self._has_lost_its_server:
            return "ended"
        if code is None or code >= 0:
            return f"exited with code {code}"
        known = {each.value: each.name for each in signal.Signals}
        name = known.get(-code, f"signal {-code}")  # Windows has no SIGKILL.
        hint = " (which often means that memory ran out)" if name == "SIGKILL" else ""
        return f"was killed by {name}{hint}"

    def end_by(self, deadline: float) -> None:
        """Wait for the process to exit, and kill it at `deadline`, a `time.monotonic` value."""
        try:
            # One long join would wait on a pipe that the worker's own children may hold open.
            while self.is_alive():
                left = deadline - time.monotonic()
                if left <= 0:
                    break
                wait = time.sleep if self._has_lost_its_server else self._process.join
                wait(min(left, 0.05))
        finally:
            self._kill()
            self._death_pipe.close()
        self._process.join()

    def _kill(self) -> None:
        self._process.kill()
        if self._has_lost_its_server and self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            # The worker must be dead before its blocks are reused. The wait has a limit because a
            # fork of the worker that lives on would make it look alive.
            deadline = time.monotonic() + BUSY_GRACE_SECONDS
            while self.is_alive() and time.monotonic() < deadline:
                time.sleep(0.001)

    def disown(self) -> None:
        """Close this process's connections to the worker, and give up the duty to end it."""
        _live.discard(self)
        self.channel.socket.close()
        self._death_pipe.close()
        stdlib_multiprocessing.disown(self._process)


def _unpicklable(config: WorkerConfig, error: Exception) -> LoadingError:
    parts = {"collate_fn": config.fetch.collate_fn, "worker_init_fn": config.init_fn}
    unpicklable = (name for name, part in parts.items() if not exceptions.can_pickle(part))
    name = next(unpicklable, "dataset")
    return LoadingError(
        f"The {name} cannot be pickled, which this start method needs: {error}. Define it at the "
        "top level of a module, or use multiprocessing_context='fork'."
    )


def end(processes: Iterable[WorkerProcess], grace_seconds: float) -> None:
    """Ask the workers to exit, and kill those that have not after `grace_seconds`."""
    processes = [process for process in processes if process in _live]
    for process in processes:
        process.channel.hang_up()
    deadline = time.monotonic() + grace_seconds
    # The stack runs every callback, so Ctrl-C during one wait does not spare the other workers.
    with contextlib.ExitStack() as stack:
        for process in processes:
            _live.discard(process)
            stack.callback(process.end_by, deadline)


def _after_fork() -> None:
    # A copy of our end of a socket or a parent-death pipe would hide our death from its worker.
    for process in list(_live):
        process.disown()


atexit.register(end, _live, BUSY_GRACE_SECONDS)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
