"""The program that a worker process runs.

Note [Worker protocol]
The training process sends EPOCH, then JOBs, each with a block if one was free. The worker answers
every job, in order, with DONE, with FAILED, or with BROKEN if it can do no job of this epoch. If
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
from shim.engines.streams.replay import Trail, caught_up, checksum, resume
from shim.errors import LoadingError
from shim.fastpaths.compiler import Columnar
from shim.fetch import phases
from shim.fetch.iterable import StreamReader
from shim.fetch.map import Producer, Recipe
from shim.fetch.stream_state import Place, Snapshot
from shim.memory.allocate import Stacker
from shim.memory.arena import Arena
from shim.memory.packing import SMALL_BATCH, Parcel, Part, Slab
from shim.memory.serialization import dumps
from shim.patches import torch_data
from shim.sampling import epochs, generators
from shim.sampling.plan import PROBE, Job
from shim.sampling.seeds import EpochSeed, mix
from shim.sampling.sharding import Share

EPOCH, JOB, BLOCK, DONE, FAILED, BROKEN, NEED = range(7)

Extent = tuple[int, int]  # A block's offset and size.
# Time for a script to print a traceback and hang up.
_AFTER_A_SIGNAL_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class Contract:
    """What all the workers of a loader are given when they start."""

    recipe: Recipe
    count: int
    base_seed: int
    init_fn: Callable[[int], None] | None
    persistent: bool
    is_tuned: bool = False  # The dataset may have been written for no workers.


class EpochStart(NamedTuple):
    seed: EpochSeed | None
    announce: int | None  # The epoch to pass to the dataset's set_epoch, if any.
    places: list[Place]  # For each worker, where its stream is to start.
    share: Share | None = None  # That of the jobs which led there.


class Links(NamedTuple):
    """A worker's ties to the training process."""

    end: socket.socket
    lifeline: Any
    arena: Arena | None
    board: status.Board
    files: list[open_files.OpenFile]
    signals: list[int]


def main(contract: Contract, index: int, links: Links) -> None:
    signals.survive(links.signals)
    parent_death.hold(links.lifeline)
    links.board.answer_stack_requests()
    open_files.reopen(links.files)
    if links.arena is not None:
        links.arena.forget_inherited()
    torch.set_num_threads(1)
    with contextlib.suppress(ConnectionError), links.end:
        _Worker(contract, index, links).serve()


class _Worker:
    def __init__(self, contract: Contract, index: int, links: Links) -> None:
        self._contract, self._index, self._arena = contract, index, links.arena
        self._channel = Channel(links.end, blocking=True)
        self._step = links.board.cell(index)
        self._inbox: deque[Any] = deque()
        self._is_set_up = False
        self._checksum = self._batches = 0
        self._meter = MemoryMeter()
        self._producer: Producer | exceptions.Failure

    def serve(self) -> None:
        while True:
            self._step[0] = phases.IDLE
            while not self._inbox:
                self._read()
            tag, *body = self._inbox.popleft()
            if tag == EPOCH:
                self._producer = self._attempt(self._begin, *body)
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
            return exceptions.capture(error, f"in DataLoader worker process {self._index}")

    def _begin(self, start: EpochStart, replay: Trail | None) -> Producer:
        contract, recipe, seed = self._contract, self._contract.recipe, start.seed
        self._step[0] = phases.STARTING
        if seed is not None or not self._is_set_up:
            base_seed = contract.base_seed if seed is None else seed.own("workers") >> 2
            torch_data.enter_worker(self._index, contract.count, base_seed, recipe.dataset)
        if not self._is_set_up:
            torch_data.route_default_collate(Stacker(recipe.like_inline))
            if contract.is_tuned:
                self._reseed_held_generators(seed)
            if contract.init_fn is not None:
                recipe = self._call_init_fn(contract.init_fn, recipe)
            self._is_set_up = True
        if start.announce is not None:
            for dataset in epochs.dataset_listeners(recipe.dataset):
                dataset.set_epoch(start.announce)

        if not recipe.is_stream:
            return Producer(recipe, seed, self._index, self._step)

        def open_at(snapshot: Snapshot | None) -> StreamReader:
            reader = StreamReader(recipe, seed, self._index, self._step)
            reader.open(snapshot)
            return reader

        place = start.places[self._index] if replay is None else replay.place
        self._checksum = place.checksum
        if replay is not None:
            return caught_up(replay, recipe, open_at, seed is not None)
        reader = open_at(place.snapshot)
        resume(reader, place, start.share)
        return reader

    def _reseed_held_generators(self, seed: EpochSeed | None) -> None:
        """Otherwise every worker, in every epoch, would make the same draws."""
        contract, recipe = self._contract, self._contract.recipe
        held = generators.held_by((recipe.dataset, recipe.collate_fn), "", in_code=True)
        for path, generator in held.items():
            parts = seed.parts if seed else ()
            generators.reseed(generator, mix(contract.base_seed, self._index, path, *parts))

    def _call_init_fn(self, init_fn: Callable[[int], None], recipe: Recipe) -> Recipe:
        before = Columnar(recipe.dataset, recipe.collate_fn, recipe.batch_size)
        init_fn(self._index)
        if before.is_stale():
            recipe = dataclasses.replace(recipe, why_general="worker_init_fn edits the dataset")
            self._contract = dataclasses.replace(self._contract, recipe=recipe)
        return recipe

    def _reply(self, job: tuple[Any, ...], extent: Extent | None) -> tuple[Any, ...]:
        if isinstance(self._producer, exceptions.Failure):
            return BROKEN, self._producer, False
        work = (self._work, self._producer, Job(*job), extent)
        reply = self._attempt(*work)
        if not signals.received.isdisjoint((signal.SIGINT, signal.SIGTERM)):
            self._after_a_signal()
            # It may have ended a program that the dataset was running, through no fault of a row.
            if isinstance(reply, exceptions.Failure) and not self._contract.recipe.is_stream:
                reply = self._attempt(*work)
        if isinstance(reply, exceptions.Failure):
            return FAILED, reply, self._producer.error_counts
        return DONE, *reply

    def _after_a_signal(self) -> None:
        """The script may be ending. Start no more of the dataset's programs, to outlive it."""
        signals.received.clear()
        deadline = time.monotonic() + _AFTER_A_SIGNAL_SECONDS
        while connection.wait([self._channel.socket], deadline - time.monotonic()):
            self._read()

    def _work(self, producer: Producer, job: Job, extent: Extent | None) -> tuple[Any, ...]:
        slab = self._slab(extent)
        made = producer.make(job, slab.tensor)
        self._step[0], made_at = phases.SENDING, time.perf_counter()
        try:
            parcel = Parcel(made.value)
        except Exception as error:
            raise LoadingError(
                f"{_culprit(made.value)} in {producer.describe(job)} cannot be pickled, so it "
                f"cannot leave its worker: {error}. Return tensors, arrays or other picklable "
                "objects, or use num_workers=0."
            ) from error
        if made.facts is not None and job.position != PROBE:
            made.facts.checksum = self._checksum = checksum(self._checksum, parcel)
            if isinstance(producer, StreamReader) and producer.takes_snapshots:
                made.facts.snapshot = producer.snapshot_if_due(job.position + 1, self._checksum)
        parts = slab.place(parcel)
        placed_at = time.perf_counter()
        parts = parts or self._place_elsewhere(parcel)
        if self._contract.recipe.is_page_locked:
            parts = parcel.for_a_locked_block(parts, made.value)
        # The first batches bring in what a worker needs, which is not growth.
        self._batches += 1
        if placed_at > self._meter.due and self._batches > 1 and (grown := self._meter.growth()):
            made.told().worker_growth_bytes = grown
        return (
            *(parts, int(made.kind), made.rows, made.padded, made.facts, made.skipped),
            *(made.load_seconds, made.collate_seconds, placed_at - made_at, made.news),
        )

    def _place_elsewhere(self, parcel: Parcel) -> list[Part]:
        parts = None
        if parcel.size > SMALL_BATCH:
            self._send((NEED, parcel.size))
            while not (answers := [each for each in self._inbox if each[0] == BLOCK]):
                self._read()
            self._inbox = deque(each for each in self._inbox if each[0] != BLOCK)
            parts = self._slab(answers[0][1]).place(parcel)
        return parts or parcel.as_bytes()

    def _slab(self, extent: Extent | None) -> Slab:
        if extent is None or self._arena is None:
            return Slab(None)
        try:
            return Slab(self._arena.view(*extent))
        except OSError:  # No address space is left.
            return Slab(None)


def _culprit(batch: Any) -> str:
    culprit = next((leaf for leaf in leaves(batch) if not exceptions.can_pickle(leaf)), batch)
    return f"The {type(culprit).__qualname__} {reprlib.repr(culprit)}"
