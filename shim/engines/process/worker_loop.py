"""The program that a worker process runs. See Note [Worker protocol]."""

import contextlib
import dataclasses
import os
import pickle
import reprlib
import signal
import socket
import time
from collections import deque
from multiprocessing import connection
from typing import NamedTuple

import torch

from shim.batches.walk import leaves
from shim.engines.process import exceptions, open_files, parent_death, signals
from shim.engines.process.channel import Channel
from shim.engines.process.memory_growth import MemoryMeter
from shim.engines.process.messages import (
    Extent,
    NeedBlock,
    RunTask,
    StartEpoch,
    UseBlock,
    WorkerConfig,
)
from shim.engines.process.status import WorkerStatus
from shim.engines.streams.replay import checksum, restore_from_log, resume
from shim.errors import LoadingError
from shim.fetch import phases
from shim.fetch.base import Fetcher
from shim.fetch.iterable import IterableFetcher
from shim.fetch.map import MapFetcher
from shim.fetch.native_pools import WorkerCap
from shim.fetch.result import FetchResult, ResultKind
from shim.fetch.stream_state import Snapshot
from shim.fetch.worker_state import WorkerState
from shim.memory.allocate import Stacker
from shim.memory.arena import Arena
from shim.memory.packing import SMALL_BATCH, BlockWriter, BufferRef, SerializedBatch
from shim.memory.serialization import dumps
from shim.patches import torch_data
from shim.sampling import epochs, generators
from shim.sampling.base_seed import BaseSeed
from shim.sampling.plan import PROBE, BatchTask
from shim.sampling.seeds import EpochSeed, mix

# Time for a script to print a traceback and hang up.
_AFTER_A_SIGNAL_SECONDS = 0.5


class WorkerHandles(NamedTuple):
    """A worker's ties to the training process."""

    end: socket.socket
    death_pipe: connection.Connection
    arena: Arena | None
    status: WorkerStatus
    files: list[open_files.OpenFile]
    signals: list[int]


def main(config: WorkerConfig, index: int, handles: WorkerHandles) -> None:
    signals.survive(handles.signals)
    parent_death.hold(handles.death_pipe)
    handles.status.answer_stack_requests()
    open_files.reopen(handles.files)
    if handles.arena is not None:
        handles.arena.forget_inherited()
    torch.set_num_threads(1)
    with contextlib.suppress(ConnectionError), handles.end:
        _Worker(config, index, handles).serve()


class _Worker:
    def __init__(self, config: WorkerConfig, index: int, handles: WorkerHandles) -> None:
        self._config = config
        self._index = index
        self._arena = handles.arena
        self._channel = Channel(handles.end, blocking=True)
        self._phase = handles.status.slot(index)
        self._inbox: deque[StartEpoch | RunTask] = deque()
        self._blocks: list[UseBlock] = []
        self._is_set_up = False
        self._checksum = 0
        self._batches = 0
        self._meter = MemoryMeter()
        self._pools = WorkerCap() if config.fetch.caps_pools else None
        self._fetcher: Fetcher | FetchResult  # The second answers each task if there is no first.

    def serve(self) -> None:
        while True:
            self._phase[0] = phases.IDLE
            while not self._inbox:
                self._read()
            if self._pools is not None:
                self._pools.cap_new_pools()
            if isinstance(message := self._inbox.popleft(), RunTask):
                self._send(self._run(message))
                continue
            try:
                self._fetcher = self._start_epoch(message)
            except Exception as error:
                self._fetcher = self._failure(error, counts=False)
                self._fetcher.is_fatal = True

    def _send(self, message: FetchResult | NeedBlock) -> None:
        buffers: list[pickle.PickleBuffer] = []
        self._channel.send(dumps(message, buffers), buffers)

    def _read(self) -> None:
        for message in self._channel.receive():
            (self._blocks if isinstance(message, UseBlock) else self._inbox).append(message)

    def _failure(self, error: Exception, counts: bool) -> FetchResult:
        wrapped = exceptions.wrap(error, f"in DataLoader worker process {self._index}")
        return FetchResult(ResultKind.ERROR, wrapped, counts=counts)

    def _start_epoch(self, epoch: StartEpoch) -> Fetcher:
        config = self._config
        seed = epoch.seed
        self._phase[0] = phases.STARTING
        if seed is not None or not self._is_set_up:
            base_seed = config.base_seed if seed is None else BaseSeed.of_seeded(seed)
            torch_data.enter_worker(self._index, config.count, base_seed, config.fetch.dataset)
        if not self._is_set_up:
            self._set_up(seed)
        fetch = self._config.fetch
        state = epoch.dataset_states[self._index] if epoch.dataset_states else None
        if state is not None and not state.is_of_this_epoch:
            self._set_epoch(state.epoch if state.since else None)
            self._restore_dataset(state, seed)
        self._set_epoch(epoch.worker_epoch)
        if state is not None and state.is_of_this_epoch:
            self._restore_dataset(state, seed)
        if epoch.starts is None:
            return MapFetcher(fetch, seed, self._index, self._phase, epoch.cache_version)
        fetch = dataclasses.replace(fetch, seeds_stages=epoch.seeds_stages)

        def open_at(snapshot: Snapshot | None) -> IterableFetcher:
            reader = IterableFetcher(fetch, seed, self._index, self._phase)
            reader.open(snapshot)
            return reader

        start = epoch.starts[self._index] if epoch.log is None else epoch.log.reached
        self._checksum = start.checksum
        if epoch.log is not None:
            return restore_from_log(epoch.log, fetch, open_at, seed is not None)
        reader = open_at(start.snapshot)
        resume(reader, start, epoch.shard)
        return reader

    def _set_epoch(self, number: int | None) -> None:
        if number is not None:
            for dataset in epochs.dataset_targets(self._config.fetch.dataset):
                dataset.set_epoch(number)

    def _restore_dataset(self, state: WorkerState, seed: EpochSeed | None) -> None:
        """See Note [A worker's state of the dataset]."""
        fetch = dataclasses.replace(self._config.fetch, sends_state=False, cache=None)
        fetch.dataset.load_state_dict(pickle.loads(state.snapshot))
        if not state.since:
            return
        if seed is not None:
            seed = seed._replace(epoch=state.epoch)
        fetcher = MapFetcher(fetch, seed, self._index, self._phase)
        with contextlib.closing(fetcher), generators.preserved(generators.GLOBALS):
            for task in state.since:
                with contextlib.suppress(Exception):  # The loop has had that error already.
                    fetcher.fetch(task)

    def _set_up(self, seed: EpochSeed | None) -> None:
        config = self._config
        fetch = self._config.fetch
        torch_data.route_default_collate(Stacker(fetch.promote_dtypes))
        if config.is_tuned:  # Otherwise every worker, in every epoch, would make the same draws.
            held = generators.reachable((fetch.dataset, fetch.collate_fn), "", in_code=True)
            for path, generator in held.items():
                parts = seed.parts if seed else ()
                generators.reseed(generator, mix(config.base_seed, self._index, path, *parts))
        if config.init_fn is not None:
            config.init_fn(self._index)
        self._is_set_up = True

    def _run(self, message: RunTask, may_retry: bool = True) -> FetchResult:
        if isinstance(fetcher := self._fetcher, FetchResult):
            return fetcher
        if message.has_audit_failed:
            self._config.fetch.audits.has_failed = True
        try:
            result = self._fetch(fetcher, message.task, message.block)
        except Exception as error:
            result = self._failure(error, fetcher.error_counts)
        if may_retry and not signals.received.isdisjoint((signal.SIGINT, signal.SIGTERM)):
            self._after_a_signal()
            # It may have ended a program that the dataset was running, through no fault of a row.
            if result.kind is ResultKind.ERROR and fetcher.can_reread:
                return self._run(message, may_retry=False)
        return result

    def _after_a_signal(self) -> None:
        """The script may be ending. Start no more of the dataset's programs, to outlive it."""
        signals.received.clear()
        deadline = time.monotonic() + _AFTER_A_SIGNAL_SECONDS
        while connection.wait([self._channel.socket], deadline - time.monotonic()):
            self._read()

    def _fetch(self, fetcher: Fetcher, task: BatchTask, block: Extent | None) -> FetchResult:
        writer = self._writer(block)
        fetch = self._config.fetch
        result = fetcher.fetch(task, writer.tensor)
        self._phase[0] = phases.SENDING
        fetched_at = time.perf_counter()
        batch = result.value
        try:
            serialized = SerializedBatch(batch)
        except Exception as error:
            raise LoadingError(
                f"{_unpicklable_part(batch)} in {fetch.describe(task)} cannot be pickled, so it "
                f"cannot leave its worker: {error}. Return tensors, arrays or other picklable "
                "objects, or use num_workers=0."
            ) from error
        if result.info is not None and task.position != PROBE:
            self._checksum = checksum(self._checksum, serialized)
            result.info.checksum = self._checksum
            if isinstance(fetcher, IterableFetcher) and fetcher.takes_snapshots:
                result.info.snapshot = fetcher.snapshot_if_due(task.position + 1, self._checksum)
                result.info.state_errors = tuple(fetcher.state_errors)
        parts = writer.write(serialized)
        written_at = time.perf_counter()
        parts = parts or self._write_elsewhere(serialized)
        result.value = (
            serialized.for_a_locked_block(parts, batch) if fetch.is_page_locked else parts
        )
        result.nbytes = serialized.size
        result.transfer_seconds = written_at - fetched_at
        # The first batches bring in what a worker needs, which is not growth.
        self._batches += 1
        if written_at > self._meter.due and self._batches > 1 and (grown := self._meter.growth()):
            result.diagnostics = result.diagnostics or {}
            result.diagnostics["worker_growth_bytes"] = grown
        if self._batches == 1 and (cpu := _only_cpu()) is not None:
            result.diagnostics = result.diagnostics or {}
            result.diagnostics["only_cpu"] = self._index, cpu
        return result

    def _write_elsewhere(self, serialized: SerializedBatch) -> list[BufferRef]:
        parts = None
        if serialized.size > SMALL_BATCH:
            self._send(NeedBlock(serialized.size))
            while not self._blocks:
                self._read()
            parts = self._writer(self._blocks.pop().block).write(serialized)
        return parts or serialized.as_bytes()

    def _writer(self, extent: Extent | None) -> BlockWriter:
        if extent is None or self._arena is None:
            return BlockWriter(None)
        try:
            return BlockWriter(self._arena.view(*extent))
        except OSError:  # No address space is left.
            return BlockWriter(None)


def _only_cpu() -> int | None:
    """Return the CPU that this process is pinned to, on a host that has others."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    return allowed.pop() if len(allowed) == 1 < (os.cpu_count() or 1) else None


def _unpicklable_part(batch: object) -> str:
    part = next((leaf for leaf in leaves(batch) if not exceptions.can_pickle(leaf)), batch)
    return f"The {type(part).__qualname__} {reprlib.repr(part)}"
