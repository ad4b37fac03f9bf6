"""The CPU: the caller gets the memory that the batch was collated into."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from shim.backends.base import Backend, device_of
from shim.backends.placer import Placer, PlacerRequest, Transform
from shim.options.backend_names import BackendType
from shim.patches import torch_data
from shim.patches.torch_threads import call_on_one_thread


class CpuBackend(Backend):
    name = BackendType.CPU
    backend_type = BackendType.CPU

    @classmethod
    def _placer(cls, request: PlacerRequest) -> Placer:
        if request.pin_for is None or request.pin_for == "mps":
            return Placer(request.device)
        return PinningPlacer(request.device, request.pin_for, request.has_workers)


class PinningPlacer(Placer):
    """The placer for `pin_memory=True`, whose caller will copy batches to an accelerator itself.

    As in torch, the batches of workers are pinned in a thread, while the loop trains.
    """

    def __init__(self, device: torch.device, accelerator: str, has_workers: bool) -> None:
        super().__init__(device)
        self._accelerator = accelerator
        self.overlaps = has_workers
        self._pid = os.getpid()
        self._thread: ThreadPoolExecutor | None = None

    def for_epoch(self) -> Placer:
        return PinningPlacer(self.device, self._accelerator, self.overlaps)

    def send(self, batch: object, transform: Transform | None) -> tuple[Any, Transform | None]:
        if not self.overlaps:
            return torch_data.pinned(batch), transform
        if self._thread is None:
            # A new thread would pin through the first device, and so take memory on that one.
            device = device_of(self._accelerator, None)
            module = getattr(torch, device.type, None)
            set_device = getattr(module, "set_device", None)
            initializer = None if set_device is None else functools.partial(set_device, device)
            self._thread = ThreadPoolExecutor(
                max_workers=1,
                thread_name_prefix="shim-pin-memory",
                initializer=initializer,
            )
        return self._thread.submit(call_on_one_thread, torch_data.pinned, batch), transform

    def receive(self, sent: tuple[Any, Transform | None]) -> Any:
        batch, transform = sent
        if self.overlaps:
            batch = batch.result()  # `send` gave the future of the pinned batch.
        return super().send(batch, transform)

    def close(self) -> None:
        if self._thread is not None and self._pid == os.getpid():
            self._thread.shutdown(wait=False, cancel_futures=True)
