"""A loader's workers: sending them tasks, collecting their replies, and replacing the dead.

See Note [Worker protocol] and Note [No deadlock].
"""

import contextlib
import dataclasses
import os
import selectors
import sys
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from shim import interrupts
from shim.engines.process import exceptions, handle, worker_loop
from shim.engines.process.blocks import BlockAllocator, PendingTask
from shim.engines.process.handle import WorkerProcess
from shim.engines.process.status import WorkerStatus
from shim.engines.streams.replay import ReplayLog
from shim.errors import LoadingError
from shim.fetch import phases
from shim.fetch.map import describe_task
from shim.fetch.result import ResultKind
from shim.fetch.stream_state import ReaderState
from shim.memory.serialization import dumps
from shim.sampling.plan import BatchTask
from shim.sampling.seeds import mix

# poll, unlike epoll, has no kernel object that a fork would share.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE


class Shift(NamedTuple):
    """One epoch's terms."""

    start: worker_loop.EpochConfig
    max_restarts: int
    on_restart: Callable[[str], None]


@dataclasses.dataclass(slots=True)
class _WorkerSlot:
    """One worker's place, which outlasts the process."""

    index: int
    process: WorkerProcess | None = None
    queue: deque[PendingTask] = dataclasses.field(default_factory=deque)
    log: ReplayLog = dataclasses.field(
        default_factory=lambda: ReplayLog(ReaderState(), ReaderState())
    )
    has_read: bool = False  # A process that died here had got as far as the dataset.
    lost: str = ""  # What became of the last process that died here.


class WorkerPool:
    """The workers start with the first epoch, and serve one epoch at a time."""

    def __init__(
        self, contract: worker_loop.WorkerConfig, context: Any, stores: BlockAllocator
    ) -> None:
        self.contract, self.stores = contract, stores
        self.stopped = False
        self.is_handling = False  # An interrupt at this point may leave a message half handled.
        self._context = context
        self._pid = os.getpid()
        self._posts = [_WorkerSlot(index) for index in range(contract.count)]
        self._selector = _Selector()
        self._board = WorkerStatus(contract.count)
        self._replaced = self._deaths = 0
        self._shift: Shift
        self._ahead: list[PendingTask] = []
        self._guess: bytes | None = None

    def start_ahead(self, shift: Shift, tickets: list[PendingTask]) -> None:
        """Begin an epoch that nobody has asked for yet. See Note [Head start]."""
        self.begin(shift)
        self._ahead, self._guess = tickets, _snapshot([ticket.task for ticket in tickets])
        for ticket in tickets:
            self.submit(ticket)

    def claim(self, shift: Shift, tasks: list[BatchTask]) -> list[PendingTask] | None:
        """Return the tasks of `start_ahead`, if they are just these tasks and all is well."""
        tickets = self._ahead
        if not tickets or shift.start != self._shift.start:
            return None
        if self._guess is None or self._guess != _snapshot(tasks):
            return None
        if not all(post.process and post.process.is_alive() for post in self._posts):
            return None
        self._shift = shift
        self.pump(0)
        if any(ticket.error for ticket in tickets):
            return None  # The cause may have passed since.
        self._ahead = []
        return tickets

    def _drop_ahead(self) -> None:
        while self._ahead:
            self.stores.abandon(self._ahead.pop())

    def begin(self, shift: Shift) -> None:
        self._drop_ahead()
        for post in self._posts:
            if post.process is not None and not post.process.is_alive():
                shift.on_restart(f"{self._bury(post)}. It has been restarted.")
        if self.contract.config.is_stream and any(post.lost for post in self._posts):
            # Workers split a stream by keeping their copies of it in step, so all start afresh.
            for post in self._posts:
                if post.process is not None:
                    self._bury(post)
                post.lost = ""
            self.contract = self._with_new_draws()
        self._shift, self._deaths = shift, 0
        for post in self._posts:
            if post.process is None:
                self._hire(post, same_draws=not post.lost)
            place = shift.start.places[post.index]
            post.log = ReplayLog(place, place, shard=shift.start.shard)
            self._send(post, (worker_loop.EPOCH, shift.start, None))

    def _with_new_draws(self) -> worker_loop.WorkerConfig:
        """Unseeded, a successor with the same seed would repeat the dead worker's draws."""
        self._replaced += 1
        base_seed = mix(self.contract.base_seed, "restart", self._replaced) >> 2
        return dataclasses.replace(self.contract, base_seed=base_seed)

    def _hire(self, post: _WorkerSlot, same_draws: bool) -> None:
        contract = self.contract if same_draws else self._with_new_draws()
        arena = self.stores.pool.arena
        post.process = WorkerProcess(self._context, contract, post.index, arena, self._board)
        self._selector.register(post.process.channel.socket, _READ, post)

    def submit(self, ticket: PendingTask) -> None:
        post = self._posts[ticket.worker]
        if not post.log.place.active:
            ticket.reply, ticket.done = ([dumps(None)], ResultKind.END), True
            return
        if post.process is None:
            ticket.error, ticket.is_fatal, ticket.done = LoadingError(post.lost), True, True
            return
        self.stores.assign(ticket)
        try:
            message = dumps((worker_loop.JOB, tuple(ticket.task), ticket.extent))
        except Exception as error:
            interrupts.pass_on()
            ticket.error = LoadingError(
                f"The sampler's indices cannot be pickled, so no worker can get them: {error}"
            )
            self.stores.finish(ticket)
            return
        post.queue.append(ticket)
        self._send(post, message)

    def _send(self, post: _WorkerSlot, message: bytes | tuple[Any, ...]) -> None:
        assert post.process is not None
        channel = post.process.channel
        # A death shows when we read, after any replies that the worker had sent.
        with contextlib.suppress(ConnectionError):
            channel.send(message if isinstance(message, bytes) else dumps(message))
        if channel.unsent:
            self._selector.modify(channel.socket, _READ | _WRITE, post)

    def pump(self, seconds: float, urgent: PendingTask | None = None) -> None:
        """Exchange messages, waiting up to `seconds` for one. `urgent` must not wait for memory."""
        if self.stores.needs:
            self._handle([], urgent)
        if events := self._selector.select(seconds):
            self._handle(events, urgent)
        elif seconds:
            # A dead worker's socket stays open if a process that it forked lives on.
            for post in self._posts:
                if post.process is not None and not post.process.is_alive():
                    self.is_handling = True
                    self._on_death(post)
                    self.is_handling = False

    def _handle(
        self, events: list[tuple[selectors.SelectorKey, int]], urgent: PendingTask | None
    ) -> None:
        self.is_handling = True
        for key, mask in events:
            self._exchange(key.data, mask)
        if self.stores.needs:
            for ticket in self.stores.answered(urgent):
                self._send(self._posts[ticket.worker], (worker_loop.BLOCK, ticket.extent))
        self.is_handling = False

    def _exchange(self, post: _WorkerSlot, mask: int) -> None:
        assert post.process is not None
        channel = post.process.channel
        if mask & _WRITE:
            with contextlib.suppress(ConnectionError):
                channel.flush()
            if not channel.unsent:
                self._selector.modify(channel.socket, _READ, post)
        try:
            messages = channel.receive() if mask & _READ else []
        except ConnectionError:
            self._on_death(post)
            return
        for message in messages:
            self._on_message(post, message)

    def _on_message(self, post: _WorkerSlot, message: tuple[Any, ...]) -> None:
        if message[0] == worker_loop.NEED:
            self.stores.needs[post.queue[0]] = message[1]
            return
        ticket = post.queue.popleft()
        kind, info = ResultKind.ERROR, None
        if message[0] == worker_loop.DONE:
            ticket.reply = message[1:]
            kind, info = message[2], message[5]
        else:
            ticket.error, ticket.is_fatal = (
                exceptions.unwrap(message[1]),
                message[0] == worker_loop.BROKEN,
            )
            ticket.counts = message[2]
        if self.contract.config.is_stream and not ticket.abandoned:
            post.log.extend(ticket.task, ResultKind(kind), info)
        self.stores.finish(ticket)

    def _on_death(self, post: _WorkerSlot) -> None:
        undone = [ticket for ticket in post.queue if not ticket.abandoned]
        message, shift = self._bury(post), self._shift
        self._deaths += 1
        if not post.log.place.active:
            shift.on_restart(f"{message}. Its stream had already ended.")
        elif self._deaths > shift.max_restarts:
            post.lost = (
                f"{message}. That is death {self._deaths} in this epoch, and max_restarts is "
                f"{shift.max_restarts}. If it is always this sample, load it with num_workers=0."
            )
        else:
            self._restart(post)
            shift.on_restart(f"{message}. It has been restarted, and its batches are being redone.")
        for ticket in undone:
            ticket.error = None
            self.submit(ticket)

    def _bury(self, post: _WorkerSlot) -> str:
        """Clear up after a dead worker, and say what became of it."""
        dead = post.process
        assert dead is not None
        self._selector.unregister(dead.channel.socket)
        handle.end([dead], handle.BUSY_GRACE_SECONDS)
        message = (  # It begins as torch's does, which programs match.
            f"DataLoader worker (pid(s) {dead.pid}) exited unexpectedly: "
            f"worker {post.index} {dead.cause_of_death()}"
        )
        post.process, post.lost = None, f"{message} while {self._activity(post)}"
        while post.queue:
            self.stores.free(post.queue.pop())
        return post.lost

    def _restart(self, post: _WorkerSlot) -> None:
        """See Note [Replaying a stream]."""
        is_stream = self.contract.config.is_stream
        has_read = is_stream and (
            post.has_read or self._board.cell(post.index)[0] != phases.NOT_STARTED
        )
        post.has_read = has_read
        self._hire(post, same_draws=is_stream)
        self._send(post, (worker_loop.EPOCH, self._shift.start, post.log if has_read else None))

    def _activity(self, post: _WorkerSlot) -> str:
        if not post.queue:
            return self._board.activity(post.index, None, "a batch")
        config, task = self.contract.config, post.queue[0].task
        indices = task.indices if config.batched and not config.is_stream else None
        return self._board.activity(post.index, indices, describe_task(config, task))

    def explain_stall(self, index: int) -> str:
        post = self._posts[index]
        if post.process is None:
            return post.lost
        pid = post.process.pid
        return (
            f"Worker {index} (pid {pid}) is {self._activity(post)}. {self._board.stack(index, pid)}"
        )

    def stop(self) -> None:
        if self.stopped or self._pid != os.getpid():
            return
        self.stopped = True
        self._drop_ahead()
        busy = any(post.queue for post in self._posts)
        processes = [post.process for post in self._posts if post.process is not None]
        handle.end(processes, handle.BUSY_GRACE_SECONDS if busy else handle.IDLE_GRACE_SECONDS)
        # Only now can nobody be writing to these blocks.
        for post in self._posts:
            post.process = None
            while post.queue:
                self.stores.free(post.queue.pop())

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, the workers have been ended already, and this module's names may be gone.
        if not is_exiting() and hasattr(self, "_board"):
            self.stop()


def _snapshot(tasks: list[BatchTask]) -> bytes | None:
    """Indices may be the sampler's own arrays, which it can refill in place."""
    try:
        return b"".join([dumps(tuple(task)) for task in tasks])
    except Exception:
        interrupts.pass_on()
        return None
