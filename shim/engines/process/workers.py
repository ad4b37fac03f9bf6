"""A loader's workers: sending them tasks, collecting their replies, and replacing the dead.

See Note [Worker protocol] and Note [No deadlock].
"""

import contextlib
import dataclasses
import os
import pickle
import selectors
import sys
import weakref
from array import array
from collections import deque
from collections.abc import Callable

from shim import interrupts
from shim.engines.base import PendingTask
from shim.engines.process import exceptions, handle
from shim.engines.process.blocks import BlockAllocator
from shim.engines.process.handle import WorkerProcess
from shim.engines.process.messages import (
    NeedBlock,
    ProcessContext,
    RunTask,
    StartEpoch,
    UseBlock,
    WorkerConfig,
)
from shim.engines.process.status import WorkerStatus
from shim.engines.scheduler import Scheduler
from shim.engines.streams.replay import ReplayLog
from shim.errors import LoadingError
from shim.fetch import native_pools, phases
from shim.fetch.result import FetchResult, ResultKind
from shim.fetch.worker_state import WorkerState, advanced, for_next_epoch, has_state_to_save
from shim.memory.serialization import dumps
from shim.sampling.base_seed import BaseSeed

# poll, unlike epoll, has no kernel object that a fork would share.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_READ = selectors.EVENT_READ
_WRITE = selectors.EVENT_WRITE


@dataclasses.dataclass(slots=True)
class _WorkerSlot:
    """One worker's number and tasks, which outlast its process."""

    index: int
    process: WorkerProcess | None = None
    queue: deque[PendingTask] = dataclasses.field(default_factory=deque)
    log: ReplayLog | None = None  # Only a stream has one.
    dataset_state: WorkerState | None = None  # Only a map-style dataset with a state has one.
    has_read: bool = False  # A process that died here had got as far as the dataset.
    death: str = ""  # This says what became of the last process that died here.


class WorkerPool:
    """An `Engine`. The workers start with the first epoch, and serve one epoch at a time."""

    def __init__(
        self,
        config: WorkerConfig,
        context: ProcessContext,
        base_seed: BaseSeed,
        blocks: BlockAllocator,
    ) -> None:
        self.config = dataclasses.replace(config, base_seed=base_seed.issue())
        self.collect = blocks.collect
        self.cancel = blocks.cancel
        self.is_stopped = False
        self.is_busy = False
        self.is_persistent = False
        # A persistent pool has one during an epoch.
        self.owner: weakref.ref[Scheduler] | None = None
        self.prefetched: list[PendingTask] = []  # See Note [Warm start].
        self.prefetched_for: object = None
        self.max_restarts = 0
        self._deaths = 0
        self.on_restart: Callable[[str], None]
        self._context = context
        self._base_seed = base_seed
        self._blocks = blocks
        self._pid = os.getpid()
        self._slots = [_WorkerSlot(index) for index in range(config.count)]
        self._selector = _Selector()
        self._status = WorkerStatus(config.count)

    @property
    def is_healthy(self) -> bool:
        return all(slot.process and not slot.process.has_died() for slot in self._slots)

    def start_epoch(self, epoch: StartEpoch) -> None:
        self._cancel_prefetched()
        for slot in self._slots:
            if slot.process is not None and slot.process.has_died():
                self.on_restart(f"{self._reap(slot)}. It has been restarted.{self._what_is_lost()}")
        if epoch.starts and any(slot.death for slot in self._slots):
            # Workers split a stream by keeping their copies of it in step, so all start afresh.
            for slot in self._slots:
                if slot.process is not None:
                    self._reap(slot)
                slot.death = ""
            self.config = dataclasses.replace(self.config, base_seed=self._base_seed.issue())
        self.epoch = epoch
        self._deaths = 0
        if missing := [slot for slot in self._slots if slot.process is None]:
            with self._while_forking():
                for slot in missing:
                    self._start(slot, same_draws=not slot.death)
        for slot in self._slots:
            if epoch.starts:
                start = epoch.starts[slot.index]
                slot.log = ReplayLog(start, start, shard=epoch.shard)
            if epoch.dataset_states:
                slot.dataset_state = epoch.dataset_states[slot.index]
            else:
                slot.dataset_state = for_next_epoch(slot.dataset_state)
            is_new = any(slot is each for each in missing)
            self._send(slot, dumps(self._epoch_for_new_process(slot) if is_new else epoch))

    def _epoch_for_new_process(self, slot: _WorkerSlot) -> StartEpoch:
        """It gets the dataset's state as the last process in this slot left it."""
        if slot.dataset_state is None:
            return self.epoch
        states = tuple(each.dataset_state if each is slot else None for each in self._slots)
        return self.epoch._replace(dataset_states=states)

    def _what_is_lost(self) -> str:
        fetch = self.config.fetch
        if fetch.is_stream or fetch.sends_state or not has_state_to_save(fetch.dataset):
            return ""
        return (
            " The dataset's own state in that worker is lost, so its rows may differ from here on."
            " To keep it, pass a seed and a fixed number of workers."
        )

    def _cancel_prefetched(self) -> None:
        while self.prefetched:
            self.cancel(self.prefetched.pop())

    def _while_forking(self) -> contextlib.AbstractContextManager[None]:
        is_capped = self.config.fetch.caps_pools and self._context.get_start_method() == "fork"
        return native_pools.capped_for_forks() if is_capped else contextlib.nullcontext()

    def _start(self, slot: _WorkerSlot, same_draws: bool) -> None:
        config = self.config
        arena = self._blocks.pool.arena
        if not same_draws:
            config = dataclasses.replace(config, base_seed=self._base_seed.issue())
        slot.process = WorkerProcess(self._context, config, slot.index, arena, self._status)
        self._selector.register(slot.process.channel.socket, _READ, slot)

    def submit(self, pending: PendingTask) -> None:
        slot = self._slots[pending.worker]
        task = pending.task
        if slot.log and not slot.log.reached.active:
            pending.result = FetchResult(ResultKind.END)
            return
        if slot.process is None:
            error = LoadingError(slot.death)
            pending.result = FetchResult(ResultKind.ERROR, error, counts=False, is_fatal=True)
            return
        self._blocks.assign(pending)
        try:
            # Ours is slower, and only needed where there may be tensors.
            pickled = pickle.dumps if type(task.indices) is array else dumps
            block = pending.block.extent if pending.block else None
            message = pickled(RunTask(task, block, self.config.fetch.audits.has_failed))
        except Exception as cause:
            interrupts.pass_on()
            text = f"The sampler's indices cannot be pickled, so no worker can get them: {cause}"
            self._blocks.finish(pending, FetchResult(ResultKind.ERROR, LoadingError(text)))
            return
        slot.queue.append(pending)
        self._send(slot, message)

    def _send(self, slot: _WorkerSlot, message: bytes) -> None:
        assert slot.process is not None
        channel = slot.process.channel
        # A death shows when we read, after any replies that the worker had sent.
        with contextlib.suppress(ConnectionError):
            channel.send(message)
        if channel.unsent:
            self._selector.modify(channel.socket, _READ | _WRITE, slot)

    def poll(self, seconds: float, needed: PendingTask | None) -> None:
        """Exchange messages, waiting up to `seconds` for one. `needed` must not wait for memory."""
        if self._blocks.needs:
            self._give_blocks(needed)
        events = self._selector.select(seconds)
        for key, mask in events:
            self.is_busy = True  # An interrupt now may leave a message half handled.
            self._exchange(key.data, mask)
        if self._blocks.needs:
            self._give_blocks(needed)
        self.is_busy = False
        # A dead worker's socket stays open if a process that it forked lives on.
        for slot in self._slots if seconds and not events else ():
            if slot.process is not None and slot.process.has_died():
                self.is_busy = True
                self._on_death(slot)
                self.is_busy = False

    def _give_blocks(self, needed: PendingTask | None) -> None:
        self.is_busy = True
        for pending in self._blocks.answered(needed):
            message = UseBlock(pending.block.extent if pending.block else None)
            self._send(self._slots[pending.worker], dumps(message))
        self.is_busy = False

    def _exchange(self, slot: _WorkerSlot, mask: int) -> None:
        assert slot.process is not None
        channel = slot.process.channel
        if mask & _WRITE:
            with contextlib.suppress(ConnectionError):
                channel.send(None)
            if not channel.unsent:
                self._selector.modify(channel.socket, _READ, slot)
        try:
            messages = channel.receive() if mask & _READ else []
        except ConnectionError:
            self._on_death(slot)
            return
        for message in messages:
            if isinstance(message, NeedBlock):
                self._blocks.needs[slot.queue[0]] = message.size
                continue
            pending = slot.queue.popleft()
            if message.kind is ResultKind.ERROR:
                message.value = exceptions.unwrap(message.value)
            if slot.log and not pending.is_cancelled:
                slot.log.extend(pending.task, message)
            if self.config.fetch.sends_state:
                slot.dataset_state = advanced(
                    slot.dataset_state, pending.task, message.dataset_state
                )
            self._blocks.finish(pending, message)

    def _on_death(self, slot: _WorkerSlot) -> None:
        undone = [pending for pending in slot.queue if not pending.is_cancelled]
        text = self._reap(slot)
        self._deaths += 1
        if slot.log and not slot.log.reached.active:
            self.on_restart(f"{text}. Its stream had already ended.")
        elif self._deaths > self.max_restarts:
            slot.death = (
                f"{text}. That is death {self._deaths} in this epoch, and max_restarts is "
                f"{self.max_restarts}. If it is always this sample, load it with num_workers=0."
            )
        else:  # See Note [Replaying a stream].
            slot.has_read |= self._status.slot(slot.index)[0] != phases.NOT_STARTED
            with self._while_forking():
                self._start(slot, same_draws=slot.log is not None)
            epoch = self._epoch_for_new_process(slot)
            self._send(slot, dumps(epoch._replace(log=slot.log if slot.has_read else None)))
            outcome = "It has been restarted, and its batches are being redone."
            self.on_restart(f"{text}. {outcome}{self._what_is_lost()}")
        for pending in undone:
            pending.error = None
            self.submit(pending)

    def _reap(self, slot: _WorkerSlot) -> str:
        """Clear up after a dead worker, and say what became of it."""
        dead = slot.process
        assert dead is not None
        self._selector.unregister(dead.channel.socket)
        handle.end([dead], handle.BUSY_GRACE_SECONDS)
        slot.process = None
        slot.death = (  # It begins as torch's does, which programs match.
            f"DataLoader worker (pid(s) {dead.pid}) exited unexpectedly: "
            f"worker {slot.index} {dead.cause_of_death()} while {self._activity(slot)}"
        )
        while slot.queue:
            self._blocks.free(slot.queue.pop())
        return slot.death

    def _activity(self, slot: _WorkerSlot) -> str:
        task = slot.queue[0].task if slot.queue else None
        return self.config.fetch.activity(self._status.slot(slot.index)[0], task)

    def explain_stall(self, worker: int) -> str:
        slot = self._slots[worker]
        if slot.process is None:
            return slot.death
        pid = slot.process.pid
        activity = self._activity(slot)
        return f"Worker {worker} (pid {pid}) is {activity}. {self._status.stack(worker, pid)}"

    def close(self, abort: bool) -> None:
        self.owner = None
        if self.is_stopped or self._pid != os.getpid() or (self.is_persistent and not abort):
            return
        self.is_stopped = True
        self._cancel_prefetched()
        busy = any(slot.queue for slot in self._slots)
        processes = [slot.process for slot in self._slots if slot.process is not None]
        handle.end(processes, handle.BUSY_GRACE_SECONDS if busy else handle.IDLE_GRACE_SECONDS)
        # Only now can nobody be writing to these blocks.
        for slot in self._slots:
            slot.process = None
            while slot.queue:
                self._blocks.free(slot.queue.pop())

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, the workers have been ended already, and this module's names may be gone.
        if not is_exiting() and hasattr(self, "_status"):
            self.close(abort=True)
