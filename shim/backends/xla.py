"""XLA: our loader feeding torch_xla's MpDeviceLoader.

MpDeviceLoader reads its source in a thread, where a dataset's exception is lost and its draws race
with the model's. So batches are made in the caller's thread, and only their tensors pass through.
"""

import importlib
import queue
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shim.backends import ipu
from shim.backends.base import Backend, Device, Folder, require_sdk
from shim.backends.placer import Placer, PlacerRequest, Transform
from shim.batches.moving import map_movable, move_object
from shim.errors import OptionsError, OptionsTypeError
from shim.options.backend_names import BackendType
from shim.patches import torch_xla as xla_patches


class XlaBackend(Backend):
    name = BackendType.XLA
    backend_type = BackendType.XLA
    device_type = "xla"

    def __init__(self, artifact_dir: Folder = None, device: Device = None) -> None:
        self._require()
        super().__init__(artifact_dir, device)

    @classmethod
    def _require(cls) -> None:
        require_sdk("torch_xla", "backend='xla'", "Install the torch_xla that matches your torch.")

    @classmethod
    def _placer(cls, request: PlacerRequest) -> Placer:
        vendor = request.vendor
        if vendor is None or ipu.is_poptorch(vendor, "Options"):
            vendor = {}
        if not isinstance(vendor, Mapping):
            raise OptionsTypeError(f"vendor={vendor!r} is not a dict of MpDeviceLoader's keywords.")
        return XlaPlacer(request.device, vendor)

    @property
    def torch_device(self) -> torch.device:
        device: torch.device = importlib.import_module("torch_xla").device(self._index)
        return device


class _Sent(NamedTuple):
    """A host batch whose tensors are on their way through MpDeviceLoader."""

    batch: Any
    # This maps each tensor's id to its key in the dict that passes through MpDeviceLoader.
    keys: dict[int, Any]
    transform: Transform | None


class XlaPlacer(Placer):
    """Moves the tensors of each batch through an MpDeviceLoader that is built with `keywords`."""

    overlaps = True

    def __init__(self, device: torch.device, keywords: Mapping[str, Any]) -> None:
        super().__init__(device)
        if keywords.get("device_prefetch_size", 1) != 1:
            raise OptionsError(
                "device_prefetch_size makes MpDeviceLoader wait for that many batches at once. "
                "Leave it out of `vendor`, and use the option `prefetch`."
            )
        self._keywords = keywords
        self._feed: queue.SimpleQueue[dict[Any, torch.Tensor] | None] = queue.SimpleQueue()
        self._loader: Any = None
        self._arrivals: Any = None

    def for_epoch(self) -> Placer:
        return XlaPlacer(self.device, self._keywords)

    def send(self, batch: object, transform: Transform | None) -> _Sent:
        if self._loader is None:
            module = importlib.import_module("torch_xla.distributed.parallel_loader")
            keywords = {**self._keywords, "device_prefetch_size": 1}
            source = iter(self._feed.get, None)
            self._loader = module.MpDeviceLoader(source, self.device, **keywords)
            self._arrivals = iter(self._loader)
        # The tensors of a dict batch keep their own keys, because input_sharding may refer to them.
        items = batch.items() if isinstance(batch, Mapping) else ()
        keys = {id(value): key for key, value in items if isinstance(value, torch.Tensor)}
        tensors: dict[Any, torch.Tensor] = {}

        def collect(leaf: object) -> object:
            if isinstance(leaf, torch.Tensor):
                key = keys.setdefault(id(leaf), f"tensor {id(leaf)}")
                tensors[key] = leaf
            return leaf

        sent = _Sent(map_movable(collect, batch), keys, transform)
        self._feed.put(tensors)
        return sent

    def receive(self, sent: _Sent) -> Any:
        moved = next(self._arrivals)  # This also ends the previous step's graph.

        def place(leaf: object) -> Any:
            if isinstance(leaf, torch.Tensor):
                key = sent.keys[id(leaf)]
                return moved[key]
            return move_object(leaf, self.device)

        batch = map_movable(place, sent.batch)
        return super().send(batch, sent.transform)

    def finish(self) -> None:
        if self._loader is not None:
            importlib.import_module("torch_xla").sync()

    def close(self) -> None:
        loader = self._loader
        self._loader = None
        if loader is not None:
            self._feed.put(None)
            xla_patches.close(loader)
