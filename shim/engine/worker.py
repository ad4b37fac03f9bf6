"""The program that a worker process runs.

Note [Worker protocol]
The training process sends EPOCH, then JOBs, each with a block if one was free. The worker answers
every job, in order, with DONE or FAILED. If the batch does not fit its block, the worker first
sends NEED with the size and waits for BLOCK, which names a larger block, or none: then the bytes
go through the socket. A worker exits when its socket closes.
"""

import contextlib
import dataclasses
import signal
import socket
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shim.engine import failures, wire
from shim.engine.arena import Arena
from shim.engine.channel import Channel
from shim.engine.parcel import SMALL_BATCH, Parcel, Part, Slab
from shim.engine.producer import Producer, Recipe
from shim.engine.reader import producer_for
from shim.engine.stacking import Stacker
from shim.errors import LoadingError
from shim.patches import torch_data
from shim.sampling import epochs
from shim.sampling.plan import Job
from shim.sampling.seeds import EpochSeed

EPOCH, JOB, BLOCK, DONE, FAILED, NEED = range(6)

Extent = tuple[int, int]  # A block's offset and size.


@dataclasses.dataclass(frozen=True)
class Contract:
    """What all the workers of a loader are given when they start."""

    recipe: Recipe
    count: int
    base_seed: int
    init_fn: Callable[[int], None] | None
    persistent: bool


class EpochStart(NamedTuple):
    seed: EpochSeed | None
    announce: int | None  # The epoch to pass to the dataset's set_epoch, if any.
    states: list[bytes | None]  # For each worker, the state that its stream resumes from.


def main(contract: Contract, index: int, end: socket.socket, arena: Arena | None) -> None:
    # Ctrl-C reaches the whole process group, but it is for the training process to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # An inherited handler, such as a trainer's that saves a checkpoint, does not belong here.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    with contextlib.suppress(ConnectionError), end:
        _Worker(contract, index, Channel(end, blocking=True), arena).serve()


class _Worker:
    def __init__(self, contract: Contract, index: int, channel: Channel, arena: Arena | None):
        self._contract, self._index, self._channel, self._arena = contract, index, channel, arena
        self._inbox: deque[Any] = deque()
        self._mapped: dict[int, int] = {}
        self._is_set_up = False
        self._producer: Producer | failures.Failure

    def serve(self) -> None:
        while True:
            while not self._inbox:
                self._read()
            tag, *body = self._inbox.popleft()
            if tag == EPOCH:
                self._producer = self._attempt(self._begin, *body)
            else:
                self._channel.send(wire.dumps(self._reply(*body)))

    def _read(self) -> None:
        self._inbox.extend(map(wire.loads, self._channel.receive()))

    def _attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            return failures.capture(error, f"in DataLoader worker process {self._index}")

    def _begin(self, start: EpochStart) -> Producer:
        contract, recipe, seed = self._contract, self._contract.recipe, start.seed
        if seed is not None or not self._is_set_up:
            base_seed = contract.base_seed if seed is None else seed.own("workers") >> 2
            torch_data.enter_worker(self._index, contract.count, base_seed, recipe.dataset)
        if not self._is_set_up:
            torch_data.route_default_collate(Stacker(like_inline=seed is not None))
            if contract.init_fn is not None:
                contract.init_fn(self._index)
            self._is_set_up = True
        if start.announce is not None:
            for dataset in epochs.dataset_listeners(recipe.dataset):
                dataset.set_epoch(start.announce)
        return producer_for(recipe, seed, self._index, start.states[self._index])

    def _reply(self, job: tuple[Any, ...], extent: Extent | None) -> tuple[Any, ...]:
        reply = self._producer
        if isinstance(reply, Producer):
            reply = self._attempt(self._work, reply, Job(*job), extent)
        return (FAILED, reply) if isinstance(reply, failures.Failure) else (DONE, *reply)

    def _work(self, producer: Producer, job: Job, extent: Extent | None) -> tuple[Any, ...]:
        slab = self._slab(extent)
        outcome = producer.make(job, slab.tensor)
        try:
            parcel = Parcel(outcome.value)
        except Exception as error:
            raise LoadingError(
                f"The batch cannot be pickled, so it cannot leave its worker: {error}. "
                "Return tensors, arrays or other picklable objects, or use num_workers=0."
            ) from error
        parts = self._place(parcel, slab)
        return int(outcome.kind), outcome.rows, outcome.padded, outcome.facts, parts

    def _place(self, parcel: Parcel, slab: Slab) -> list[Part]:
        parts = slab.place(parcel)
        if parts is None and parcel.size > SMALL_BATCH:
            self._channel.send(wire.dumps((NEED, parcel.size)))
            while not (answers := [each for each in self._inbox if each[0] == BLOCK]):
                self._read()
            self._inbox = deque(each for each in self._inbox if each[0] != BLOCK)
            parts = self._slab(answers[0][1]).place(parcel)
        return parts or parcel.as_bytes()

    def _slab(self, extent: Extent | None) -> Slab:
        if extent is None or self._arena is None:
            return Slab(None)
        offset, size = extent
        if self._mapped.get(offset) != size:
            self._mapped[offset] = size
            self._arena.populate(offset, size)
        return Slab(self._arena.view(offset, size))
