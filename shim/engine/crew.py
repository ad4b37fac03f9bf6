"""A loader's workers: sending them jobs and blocks, and collecting their replies.

See Note [Worker protocol] and Note [No deadlock].
"""

import contextlib
import dataclasses
import os
import selectors
import sys
from collections import deque
from typing import Any

from shim.engine import failures, parcel, process, wire, worker
from shim.engine.outcome import Kind, Outcome
from shim.engine.pool import Block, Pool
from shim.errors import BufferLimitError, LoadingError
from shim.sampling.plan import Job

# An idle worker exits at once unless the user's own clean-up is slow. torch allows it as long.
_IDLE_GRACE_SECONDS = 5.0
_BUSY_GRACE_SECONDS = 0.25
# poll, unlike epoll, has no kernel object that a fork would share.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


@dataclasses.dataclass(eq=False, slots=True)
class Ticket:
    """A job, from when it is drawn until its outcome is taken."""

    job: Job
    worker: int
    block: Block | None = None
    outgrown: Block | None = None  # Holds part of the batch until the worker has moved it.
    need: int = 0  # The size that the worker is waiting for.
    reply: Any = None
    error: BaseException | None = None
    done: bool = False
    abandoned: bool = False


class Crew:
    """The workers start with the first epoch, and serve one epoch at a time."""

    def __init__(self, contract: worker.Contract, context: Any, pool: Pool, lend_small: bool):
        self.contract = contract
        self.stopped = False
        self._context, self._pool, self._lend_small = context, pool, lend_small
        self._pid = os.getpid()
        self._workers: list[process.WorkerProcess] = []
        self._queues: list[deque[Ticket]] = [deque() for _ in range(contract.count)]
        self._needy: list[Ticket] = []
        self._selector = _Selector()
        self._block_size = 0

    def begin(self, start: worker.EpochStart) -> None:
        if not self._workers:
            for index in range(self.contract.count):
                self._hire(index)
        for index in range(self.contract.count):
            self._send(index, wire.dumps((worker.EPOCH, start)))

    def _hire(self, index: int) -> None:
        hired = process.WorkerProcess(self._context, self.contract, index, self._pool.arena)
        self._workers.append(hired)
        self._selector.register(hired.channel.socket, selectors.EVENT_READ, index)

    def submit(self, ticket: Ticket) -> None:
        if self._block_size and not self._needy:
            ticket.block = self._pool.acquire(self._block_size, ticket.worker)
        try:
            message = wire.dumps((worker.JOB, tuple(ticket.job), _extent(ticket.block)))
        except Exception as error:
            ticket.error = LoadingError(
                f"The sampler's indices cannot be pickled, so no worker can get them: {error}"
            )
            self._finish(ticket)
            return
        self._queues[ticket.worker].append(ticket)
        self._send(ticket.worker, message)

    def _send(self, index: int, message: bytes) -> None:
        channel = self._workers[index].channel
        # A death shows when we read, after any replies that the worker had sent.
        with contextlib.suppress(ConnectionError):
            channel.send(message)
        if channel.unsent:
            self._selector.modify(
                channel.socket, selectors.EVENT_READ | selectors.EVENT_WRITE, index
            )

    def pump(self, seconds: float, urgent: Ticket | None = None) -> None:
        """Exchange messages, waiting up to `seconds` for one. `urgent` must not wait for memory."""
        if self._needy:
            self._serve_needs(urgent)
        events = self._selector.select(seconds)
        for key, mask in events:
            channel = self._workers[key.data].channel
            if mask & selectors.EVENT_WRITE:
                with contextlib.suppress(ConnectionError):
                    channel.flush()
                if not channel.unsent:
                    self._selector.modify(channel.socket, selectors.EVENT_READ, key.data)
            try:
                messages = channel.receive() if mask & selectors.EVENT_READ else []
            except ConnectionError:
                self._on_death(key.data)
            else:
                for message in messages:
                    self._on_message(key.data, wire.loads(message))
        if self._needy:
            self._serve_needs(urgent)
        if seconds and not events:
            # A dead worker's socket stays open if a process that it forked lives on.
            for index, each in enumerate(self._workers):
                if not each.is_alive():
                    self._on_death(index)

    def _on_message(self, index: int, message: tuple[Any, ...]) -> None:
        queue = self._queues[index]
        if message[0] == worker.NEED:
            queue[0].need = message[1]
            self._needy.append(queue[0])
            return
        ticket = queue.popleft()
        if message[0] == worker.FAILED:
            ticket.error = failures.revive(message[1])
        else:
            ticket.reply = message[1:]
        self._finish(ticket)

    def _finish(self, ticket: Ticket) -> None:
        ticket.done = True
        if ticket.abandoned or ticket.error is not None:
            self._release(ticket)
        elif ticket.outgrown is not None:
            self._pool.release(ticket.outgrown)
            ticket.outgrown = None

    def _release(self, ticket: Ticket) -> None:
        for block in (ticket.block, ticket.outgrown):
            if block is not None:
                self._pool.release(block)
        ticket.block = ticket.outgrown = None

    def _serve_needs(self, urgent: Ticket | None) -> None:
        pool = self._pool
        for ticket in list(self._needy):
            block = pool.acquire(ticket.need, ticket.worker)
            if block is not None:
                self._block_size = max(self._block_size, ticket.need)
            elif pool.limit is not None and ticket.need > pool.limit:
                ticket.error = BufferLimitError(
                    f"One batch takes {ticket.need:,} bytes, but max_buffer_bytes is "
                    f"{pool.limit:,}. Raise max_buffer_bytes, or use a smaller batch."
                )
            elif ticket.need <= pool.capacity and not (ticket is urgent or ticket.abandoned):
                continue  # The worker waits for a block, which is how prefetching slows down.
            self._needy.remove(ticket)
            ticket.outgrown, ticket.block = ticket.block, block
            self._send(ticket.worker, wire.dumps((worker.BLOCK, _extent(block))))

    def _on_death(self, index: int) -> None:
        dead = self._workers[index]
        process.end([dead], _BUSY_GRACE_SECONDS)
        raise LoadingError(f"DataLoader worker {index} (pid {dead.pid}) {dead.cause_of_death()}.")

    def open(self, ticket: Ticket) -> Outcome:
        """Turn a finished ticket into its outcome."""
        outcome = self._unpack(ticket)
        outcome.job, outcome.worker = ticket.job, ticket.worker
        return outcome

    def _unpack(self, ticket: Ticket) -> Outcome:
        if ticket.error is not None:
            error, ticket.error = ticket.error, None
            return Outcome(Kind.ERROR, error)
        kind, rows, padded, facts, parts = ticket.reply
        block, ticket.block = ticket.block, None
        lend = block is not None and self._pool.can_lend(block.size)
        memory = None if block is None else self._pool.lend(block)
        try:
            value = parcel.unpack(parts, memory, lend, self._lend_small)
        except Exception as error:
            error.add_note("Raised while unpickling a batch from a DataLoader worker.")
            return Outcome(Kind.ERROR, error)
        return Outcome(Kind(kind), value, rows, padded, facts)

    def abandon(self, ticket: Ticket) -> None:
        ticket.abandoned = True
        if ticket.done:
            self._release(ticket)

    def stop(self) -> None:
        if self.stopped or self._pid != os.getpid():
            return
        self.stopped = True
        busy = any(self._queues)
        process.end(self._workers, _BUSY_GRACE_SECONDS if busy else _IDLE_GRACE_SECONDS)
        self._workers.clear()
        # Only now can nobody be writing to these blocks.
        for queue in self._queues:
            while queue:
                self._release(queue.pop())

    def __del__(self) -> None:
        # At exit, multiprocessing has already ended the workers, as it does all daemons.
        if not sys.is_finalizing():
            self.stop()


def _extent(block: Block | None) -> worker.Extent | None:
    return None if block is None else (block.offset, block.size)
