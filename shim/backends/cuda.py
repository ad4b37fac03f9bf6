"""CUDA: copies from the page-locked pool, on a side stream.

Note [Lifetimes on CUDA]
A host batch is held until its copy's event has passed, which keeps its block out of the pool.
The caller's stream waits for that event before using the result. The result was allocated on the
side stream, so `record_stream` keeps it from being reused while the caller's kernels are queued.
We cannot do that for tensors inside an object that we do not walk. After meeting one, the side
stream waits for the caller's before each copy, which is as safe and overlaps less.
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
from shim.backends.placer import Placer, PlacerRequest, Transform
from shim.batches.moving import HOLDS_NO_TENSOR, map_movable, move_object
from shim.batches.walk import map_leaves
from shim.options.backend_names import BackendType

# Unfinished copies beyond this many mean that the link is the limit. More would only hold blocks.
_MAX_IN_FLIGHT = 4
# A copy costs 10 us of host time. Past this many, tensors of up to this size share one.
_SINGLE_COPIES, _SMALL_BYTES = 8, 16 << 10


class GpuBackend(Backend):
    name = backend_type = BackendType.GPU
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
        # CUDA keeps an error for each host thread, and would raise it from the caller's next
        # kernel. In a thread of its own it is harmless.
        codes = [-1]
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
        """No copy is reading it: the placer holds a block until its copies have ended."""
        if address in self._locked and not sys.is_finalizing():
            self._locked.remove(address)
            with torch.cuda.device(self._device):
                torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]


class _Sent(NamedTuple):
    batch: Any
    tensors: list[torch.Tensor]
    ready: torch.cuda.Event


class _Transfer:
    """The copies of one batch, on the current stream."""

    def __init__(self, device: torch.device) -> None:
        self.sources: list[Any] = []  # To be held until the copies have ended.
        self._device = device
        self._copied: list[torch.Tensor] = []
        self._small: dict[torch.dtype, list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return its copy on the device, which may be empty until `finish`."""
        is_small = len(self._copied) >= _SINGLE_COPIES and 0 < tensor.nbytes <= _SMALL_BYTES
        if not is_small or tensor.requires_grad or not tensor.is_contiguous():
            self._copied.append(self._copy(tensor))
            return self._copied[-1]
        # Each has a storage of its own, as it would from a copy of its own.
        target = self._copied[0].new_empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype
        )
        self._small.setdefault(tensor.dtype, []).append((tensor.view(-1), target.view(-1)))
        return target

    def finish(self) -> None:
        for pairs in self._small.values():
            rows, targets = map(list, zip(*pairs, strict=True))
            # On CUDA this is one kernel.
            torch.split_with_sizes_copy(
                self._copy(torch.cat(rows)), list(map(len, rows)), out=targets
            )

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() and not (tensor.is_pinned() and _has_no_gaps(tensor)):
            # pin_memory keeps strides: it would pin every gap, and it refuses an overlap.
            tensor = (tensor if _has_no_gaps(tensor) else tensor.clone()).pin_memory()
        self.sources.append(tensor)
        return tensor.to(self._device, non_blocking=True)


class CudaPlacer(Placer):
    """See Note [Lifetimes on CUDA]."""

    overlaps = True

    def __init__(self, device: torch.device, pin_objects: bool) -> None:
        super().__init__(device)
        self.page_lock = self._page_lock = CudaPageLock(device)
        self._pin_objects = pin_objects
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._in_flight: deque[tuple[torch.cuda.Event, list[Any]]] = deque()
        self._follows_caller = False
        self._pid = os.getpid()

    def for_epoch(self) -> Placer:
        # A device_transform may use tensors that the caller's stream is still computing.
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        return self

    def generators(self) -> dict[str, torch.Generator]:
        return {"cuda": torch.cuda.default_generators[self.device.index]}

    def send(self, batch: object, transform: Transform | None) -> _Sent:
        self._reap(_MAX_IN_FLIGHT - 1)
        caller = torch.cuda.current_stream(self.device)
        if self._follows_caller:
            self._stream.wait_stream(caller)
        transfer = _Transfer(self.device)
        tensors: list[torch.Tensor] = []
        ready = torch.cuda.Event()  # type: ignore[no-untyped-call]
        with torch.cuda.stream(self._stream):
            try:
                batch = map_movable(lambda leaf: self._move(leaf, transfer, caller), batch)
                transfer.finish()
                if transform is not None:
                    batch = transform(batch)
            finally:
                ready.record(self._stream)
                self._in_flight.append((ready, transfer.sources))
        map_leaves(lambda leaf: self._note(leaf, tensors), batch)
        return _Sent(batch, tensors, ready)

    def _move(self, leaf: object, transfer: _Transfer, caller: torch.cuda.Stream) -> Any:
        if type(leaf) is torch.Tensor and leaf.is_cpu and _is_dense(leaf):
            return transfer.add(leaf)
        # This may hold device tensors that the dataset has just made on the caller's stream.
        self._stream.wait_stream(caller)
        transfer.sources.append(leaf)
        if self._pin_objects and not isinstance(leaf, torch.Tensor) and hasattr(leaf, "pin_memory"):
            pinned = leaf.pin_memory()
            leaf = leaf if pinned is None else pinned
        return move_object(leaf, self.device)

    def _note(self, leaf: object, tensors: list[torch.Tensor]) -> Any:
        if type(leaf) is torch.Tensor and _is_dense(leaf):
            if leaf.is_cuda:
                tensors.append(leaf)
        elif not isinstance(leaf, HOLDS_NO_TENSOR):
            self._follows_caller = True
        return leaf

    def receive(self, sent: _Sent) -> Any:
        caller = torch.cuda.current_stream(self.device)
        caller.wait_event(sent.ready)
        for tensor in sent.tensors:
            tensor.record_stream(caller)
        return sent.batch

    def _reap(self, keep: int) -> None:
        in_flight = self._in_flight
        while in_flight:
            copied: Any = in_flight[0][0]
            if len(in_flight) > keep:
                copied.synchronize()
            elif not copied.query():
                return
            in_flight.popleft()

    def close(self) -> None:
        if os.getpid() == self._pid:  # A forked child may collect an iterator, but has no CUDA.
            self._reap(0)

    def describe(self) -> str:
        return f"{self.device} (staged)" if self._page_lock.failed else str(self.device)


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _has_no_gaps(tensor: torch.Tensor) -> bool:
    """Whether it is contiguous, in some order of its axes."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    return tensor.permute(order).is_contiguous()
