"""The program that a worker process runs.

Note [Worker protocol]
The training process sends EPOCH, then JOBs, each with a block if one was free. The worker answers
every task, in order, with DONE, with FAILED, or with BROKEN if it can do no task of this epoch. If
the batch does not fit its block, the worker first sends NEED with the size and waits for BLOCK,
which names a larger block, or none: then the bytes go through the socket. A worker exits when its
socket closes.
"""

import contextlib
import dataclasses
import pickle
import reprlib
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from multiprocessing import connection
from typing import Any, NamedTuple

import torch

from shim.batches.walk import leaves
from shim.engines.process import exceptions, open_files, parent_death, signals, status
from shim.engines.process.channel import Channel
from shim.engines.process.memory_growth import MemoryMeter
from shim.engines.streams.replay import ReplayLog, checksum, restore_from_log, resume
from shim.errors import LoadingError
from shim.fastpaths.compiler import Columnar
from shim.fetch import phases
from shim.fetch.iterable import IterableFetcher
from shim.fetch.map import FetchConfig, MapFetcher
from shim.fetch.stream_state import ReaderState, Snapshot
from shim.memory.allocate import Stacker
from shim.memory.arena import Arena
from shim.memory.packing import SMALL_BATCH, BlockWriter, BufferRef, SerializedBatch
from shim.memory.serialization import dumps
from shim.patches import torch_data
from shim.sampling import epochs, generators
from shim.sampling.plan import PROBE, BatchTask
from shim.sampling.seeds import EpochSeed, mix
from shim.sampling.sharding import Shard

EPOCH, JOB, BLOCK, DONE, FAILED, BROKEN, NEED = range(7)

Extent = tuple[int, int]  # A block's offset and size.
# Time for a script to print a traceback and hang up.
_AFTER_A_SIGNAL_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class WorkerConfig:
    """What all the workers of a loader are given when they start."""

    config: FetchConfig
    count: int
    base_seed: int
    init_fn: Callable[[int], None] | None
    persistent: bool
    is_tuned: bool = False  # The dataset may have been written for no workers.


class EpochConfig(NamedTuple):
    seed: EpochSeed | None
    worker_epoch: int | None  # The epoch to pass to the dataset's set_epoch, if any.
    places: list[ReaderState]  # For each worker, where its stream is to start.
    shard: Shard | None = None  # That of the tasks which led there.


class WorkerHandles(NamedTuple):
    """A worker's ties to the training process."""

    end: socket.socket
    death_pipe: Any
    arena: Arena | None
    board: status.WorkerStatus
    files: list[open_files.OpenFile]
    signals: list[int]


def main(contract: WorkerConfig, index: int, links: WorkerHandles) -> None:
    signals.survive(links.signals)
    parent_death.hold(links.death_pipe)
    links.board.answer_stack_requests()
    open_files.reopen(links.files)
    if links.arena is not None:
        links.arena.forget_inherited()
    torch.set_num_threads(1)
    with contextlib.suppress(ConnectionError), links.end:
        _Worker(contract, index, links).serve()


class _Worker:
    def __init__(self, contract: WorkerConfig, index: int, links: WorkerHandles) -> None:
        self._contract, self._index, self._arena = contract, index, links.arena
        self._channel = Channel(links.end, blocking=True)
        self._step = links.board.cell(index)
        self._inbox: deque[Any] = deque()
        self._is_set_up = False
        self._checksum = self._batches = 0
        self._meter = MemoryMeter()
        self._fetcher: MapFetcher | exceptions.ExceptionWrapper

    def serve(self) -> None:
        while True:
            self._step[0] = phases.IDLE
            while not self._inbox:
                self._read()
            tag, *body = self._inbox.popleft()
            if tag == EPOCH:
                self._fetcher = self._attempt(self._begin, *body)
            else:
                self._send(self._reply(*body))

    def _send(self, message: tuple[Any, ...]) -> None:
        buffers: list[pickle.PickleBuffer] = []
        self._channel.send(dumps(message, buffers), buffers)

    def _read(self) -> None:
        self._inbox.extend(self._channel.receive())

    def _attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            return exceptions.wrap(error, f"in DataLoader worker process {self._index}")

    def _begin(self, start: EpochConfig, replay: ReplayLog | None) -> MapFetcher:
        contract, config, seed = self._contract, self._contract.config, start.seed
        self._step[0] = phases.STARTING
        if seed is not None or not self._is_set_up:
            base_seed = contract.base_seed if seed is None else seed.own("workers") >> 2
            torch_data.enter_worker(self._index, contract.count, base_seed, config.dataset)
        if not self._is_set_up:
            torch_data.route_default_collate(Stacker(config.promote_dtypes))
            if contract.is_tuned:
                self._reseed_held_generators(seed)
            if contract.init_fn is not None:
                config = self._call_init_fn(contract.init_fn, config)
            self._is_set_up = True
        if start.worker_epoch is not None:
            for dataset in epochs.dataset_targets(config.dataset):
                dataset.set_epoch(start.worker_epoch)

        if not config.is_stream:
            return MapFetcher(config, seed, self._index, self._step)

        def open_at(snapshot: Snapshot | None) -> IterableFetcher:
            reader = IterableFetcher(config, seed, self._index, self._step)
            reader.open(snapshot)
            return reader

        place = start.places[self._index] if replay is None else replay.place
        self._checksum = place.checksum
        if replay is not None:
            return restore_from_log(replay, config, open_at, seed is not None)
        reader = open_at(place.snapshot)
        resume(reader, place, start.shard)
        return reader

    def _reseed_held_generators(self, seed: EpochSeed | None) -> None:
        """Otherwise every worker, in every epoch, would make the same draws."""
        contract, config = self._contract, self._contract.config
        held = generators.reachable((config.dataset, config.collate_fn), "", in_code=True)
        for path, generator in held.items():
            parts = seed.parts if seed else ()
            generators.reseed(generator, mix(contract.base_seed, self._index, path, *parts))

    def _call_init_fn(self, init_fn: Callable[[int], None], config: FetchConfig) -> FetchConfig:
        before = Columnar(config.dataset, config.collate_fn, config.batch_size)
        init_fn(self._index)
        if before.is_stale():
            config = dataclasses.replace(config, fallback_reason="worker_init_fn edits the dataset")
            self._contract = dataclasses.replace(self._contract, config=config)
        return config

    def _reply(self, task: tuple[Any, ...], extent: Extent | None) -> tuple[Any, ...]:
        if isinstance(self._fetcher, exceptions.ExceptionWrapper):
            return BROKEN, self._fetcher, False
        work = (self._work, self._fetcher, BatchTask(*task), extent)
        reply = self._attempt(*work)
        if not signals.received.isdisjoint((signal.SIGINT, signal.SIGTERM)):
            self._after_a_signal()
            # It may have ended a program that the dataset was running, through no fault of a row.
            if (
                isinstance(reply, exceptions.ExceptionWrapper)
                and not self._contract.config.is_stream
            ):
                reply = self._attempt(*work)
        if isinstance(reply, exceptions.ExceptionWrapper):
            return FAILED, reply, self._fetcher.error_counts
        return DONE, *reply

    def _after_a_signal(self) -> None:
        """The script may be ending. Start no more of the dataset's programs, to outlive it."""
        signals.received.clear()
        deadline = time.monotonic() + _AFTER_A_SIGNAL_SECONDS
        while connection.wait([self._channel.socket], deadline - time.monotonic()):
            self._read()

    def _work(self, fetcher: MapFetcher, task: BatchTask, extent: Extent | None) -> tuple[Any, ...]:
        writer = self._writer(extent)
        made = fetcher.make(task, writer.tensor)
        self._step[0], made_at = phases.SENDING, time.perf_counter()
        try:
            serialized = SerializedBatch(made.value)
        except Exception as error:
            raise LoadingError(
                f"{_culprit(made.value)} in {fetcher.describe(task)} cannot be pickled, so it "
                f"cannot leave its worker: {error}. Return tensors, arrays or other picklable "
                "objects, or use num_workers=0."
            ) from error
        if made.info is not None and task.position != PROBE:
            made.info.checksum = self._checksum = checksum(self._checksum, serialized)
            if isinstance(fetcher, IterableFetcher) and fetcher.takes_snapshots:
                made.info.snapshot = fetcher.snapshot_if_due(task.position + 1, self._checksum)
        parts = writer.place(serialized)
        placed_at = time.perf_counter()
        parts = parts or self._place_elsewhere(serialized)
        if self._contract.config.is_page_locked:
            parts = serialized.for_a_locked_block(parts, made.value)
        # The first batches bring in what a worker needs, which is not growth.
        self._batches += 1
        if placed_at > self._meter.due and self._batches > 1 and (grown := self._meter.growth()):
            made.told().worker_growth_bytes = grown
        return (
            *(parts, int(made.kind), made.rows, made.padded, made.info, made.skipped),
            *(made.load_seconds, made.collate_seconds, placed_at - made_at, made.diagnostics),
        )

    def _place_elsewhere(self, serialized: SerializedBatch) -> list[BufferRef]:
        parts = None
        if serialized.size > SMALL_BATCH:
            self._send((NEED, serialized.size))
            while not (answers := [each for each in self._inbox if each[0] == BLOCK]):
                self._read()
            self._inbox = deque(each for each in self._inbox if each[0] != BLOCK)
            parts = self._writer(answers[0][1]).place(serialized)
        return parts or serialized.as_bytes()

    def _writer(self, extent: Extent | None) -> BlockWriter:
        if extent is None or self._arena is None:
            return BlockWriter(None)
        try:
            return BlockWriter(self._arena.view(*extent))
        except OSError:  # No address space is left.
            return BlockWriter(None)


def _culprit(batch: Any) -> str:
    culprit = next((leaf for leaf in leaves(batch) if not exceptions.can_pickle(leaf)), batch)
    return f"The {type(culprit).__qualname__} {reprlib.repr(culprit)}"
