"""CUDA: copies from the page-locked pool, on a side stream.

Note [Lifetimes on CUDA]
The placer holds a batch's host tensors until the event after their copy has passed. That keeps
their block out of the pool.

The host waits for that event before it delivers the batch, because a user's prefetcher may read the
batch on a stream of its own without waiting for any other stream. With workers the wait is free,
since the copy has long ended. Such a prefetcher joins its stream before it asks for the next batch,
so the placer holds each delivered batch until then.

The batch's device tensors were allocated on the side stream, so `record_stream` is needed to keep
their memory from being reused while the caller's kernels are queued. That cannot be done for the
tensors inside an object that we do not walk. Once the placer has met such an object, the side
stream waits for the caller's stream before each copy, which is as safe but overlaps less.
"""

import contextlib
import os
import sys
import threading
import warnings
from collections import deque
from typing import Any, NamedTuple

import torch

from shim.backends.base import Backend
from shim.backends.cuda_transfer import Transfer, TransferAudit
from shim.backends.placer import Placer, PlacerRequest, Transform
from shim.batches.moving import HOLDS_NO_TENSOR, map_movable, move_object
from shim.batches.walk import map_leaves
from shim.options.backend_names import BackendType


class GpuBackend(Backend):
    name = BackendType.GPU
    backend_type = BackendType.GPU
    device_type = "cuda"

    @classmethod
    def _placer(cls, request: PlacerRequest) -> Placer:
        return CudaPlacer(request.device, pin_objects=request.pin_for is not None)


class CudaPageLock:
    """Registers pool blocks with CUDA. If that fails, batches are staged through pinned memory."""

    def __init__(self, device: torch.device) -> None:
        self.failed = False
        self._device = device
        self._locked: set[int] = set()

    def lock(self, address: int, size: int) -> None:
        if self.failed:
            return
        # CUDA keeps the last error of each host thread, and would raise it from the caller's next
        # kernel. So the call is made in a thread of its own, where a failure is harmless.
        codes = [-1]  # This code stands if the thread cannot start, or raises.
        thread = threading.Thread(target=lambda: codes.append(self._register(address, size)))
        with contextlib.suppress(RuntimeError):  # No thread can start once Python is exiting.
            thread.start()
            thread.join()
        code = codes[-1]
        if code == 0:
            self._locked.add(address)
            return
        self.failed = True
        warnings.warn(
            f"CUDA could not page-lock the batch pool (error {code}). Batches are staged through "
            "pinned memory instead, which costs one more copy.",
            stacklevel=2,
        )

    def _register(self, address: int, size: int) -> int:
        torch.cuda.set_device(self._device)
        return int(torch.cuda.cudart().cudaHostRegister(address, size, 0))  # type: ignore[no-untyped-call]

    def unlock(self, address: int) -> None:
        """Unregister a block. No copy is reading it, as the placer holds it until they all end."""
        if address in self._locked and not sys.is_finalizing():
            self._locked.remove(address)
            with torch.cuda.device(self._device):
                torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]


class _Sent(NamedTuple):
    """A batch on its way to the GPU, its device tensors, and the event that ends its copies."""

    batch: Any
    tensors: list[torch.Tensor]
    ready: torch.cuda.Event


class CudaPlacer(Placer):
    """Copies batches to one GPU on a side stream. See Note [Lifetimes on CUDA]."""

    overlaps = True

    def __init__(self, device: torch.device, pin_objects: bool) -> None:
        super().__init__(device)
        self._page_lock = CudaPageLock(device)
        self.page_lock = self._page_lock
        self._pin_objects = pin_objects
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._audit = TransferAudit()
        # For each batch whose copies may not have ended, this has their event and their sources.
        self._in_flight: deque[tuple[torch.cuda.Event, list[object]]] = deque()
        self._delivered: _Sent | None = None
        self._waits_for_caller = False
        self._pid = os.getpid()

    def for_epoch(self) -> Placer:
        # A device_transform may use tensors that the caller's stream is still computing.
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        return self

    def generators(self) -> dict[str, torch.Generator]:
        return {"cuda": torch.cuda.default_generators[self.device.index]}

    def send(self, batch: object, transform: Transform | None) -> _Sent:
        self._release_sources()
        caller = torch.cuda.current_stream(self.device)
        if self._waits_for_caller:
            self._stream.wait_stream(caller)
        transfer = Transfer(self.device)
        with torch.cuda.stream(self._stream):
            try:
                batch = self._copy(batch, transfer, caller, transform is not None)
                if transform is not None:
                    batch = transform(batch)
            finally:
                ready = self._stream.record_event()
                self._in_flight.append((ready, transfer.sources))
        tensors: list[torch.Tensor] = []
        map_leaves(lambda leaf: self._collect_tensor(leaf, tensors), batch)
        return _Sent(batch, tensors, ready)

    def _copy(
        self, batch: object, transfer: Transfer, caller: torch.cuda.Stream, is_transformed: bool
    ) -> Any:
        """Start the copies of one batch on the current stream, and return the moved batch."""

        def move(leaf: object) -> Any:
            if type(leaf) is torch.Tensor and leaf.is_cpu and _is_dense(leaf):
                if uses_plain_copies:
                    # A clone is in ordinary memory, so its copy does not depend on our page locks.
                    return leaf.clone().to(self.device)
                return transfer.add(leaf)
            is_placed = isinstance(leaf, torch.Tensor) and not leaf.is_cpu
            if is_transformed or not is_placed:
                # The leaf may hold device tensors that the dataset is still computing on the
                # caller's stream.
                self._stream.wait_stream(caller)
                transfer.sources.append(leaf)
            return leaf if is_placed else self._move_object(leaf)

        uses_plain_copies = self._audit.has_failed
        moved = map_movable(move, batch)
        if not transfer.pairs:
            return moved
        transfer.finish()
        self._audit.check(transfer, self._stream)
        if self._audit.has_failed:
            # The audit has just failed on this batch, so repair it with plain copies.
            for source, target in transfer.pairs:
                target.detach().copy_(source.detach().clone())
        return moved

    def _move_object(self, leaf: Any) -> Any:
        if self._pin_objects and not isinstance(leaf, torch.Tensor) and hasattr(leaf, "pin_memory"):
            pinned = leaf.pin_memory()
            if pinned is not None:
                leaf = pinned
        return move_object(leaf, self.device)

    def _collect_tensor(self, leaf: object, tensors: list[torch.Tensor]) -> object:
        """Append `leaf` to `tensors` if it is on the GPU. Notice a leaf that may hide tensors."""
        if type(leaf) is torch.Tensor and _is_dense(leaf):
            if leaf.is_cuda:
                tensors.append(leaf)
        elif not isinstance(leaf, HOLDS_NO_TENSOR):
            self._waits_for_caller = True
        return leaf

    def receive(self, sent: _Sent) -> Any:
        sent.ready.synchronize()
        caller = torch.cuda.current_stream(self.device)
        for tensor in sent.tensors:
            tensor.record_stream(caller)
        self._delivered = sent
        return sent.batch

    def _release_sources(self) -> None:
        """Let go of the host tensors whose copies have ended."""
        while self._in_flight and self._in_flight[0][0].query():  # type: ignore[no-untyped-call]
            self._in_flight.popleft()

    def finish(self) -> None:
        self._delivered = None

    def close(self) -> None:
        # A forked child may garbage-collect an iterator, but it cannot use CUDA.
        while self._in_flight and os.getpid() == self._pid:
            self._in_flight[0][0].synchronize()
            self._in_flight.popleft()

    def describe(self) -> str:
        if self._audit.has_failed:
            return f"{self.device} (plain copies, after a failed audit)"
        if self._page_lock.failed:
            return f"{self.device} (staged)"
        return str(self.device)


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
