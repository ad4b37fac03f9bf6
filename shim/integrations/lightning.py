"""Lightning's Trainer and Fabric: their device, epoch, reading ahead and checkpoints."""

import contextlib
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch.utils.data import DataLoader

from shim.backends import current
from shim.engines.streams.inline import Snapshots
from shim.errors import StateError
from shim.loader import adapter
from shim.loader.adapter import FrameworkAdapter
from shim.loader.dataloader import DeviceDataLoader, runtime_of
from shim.loader.tracker import PositionTracker
from shim.patches import lightning
from shim.sampling import traits
from shim.sampling.traits import Traits

# For each trainer and loader: the trainer's batch and our epoch when its latest loop began.
_starts: weakref.WeakKeyDictionary[Any, dict[Hashable, tuple[int, int]]] = (
    weakref.WeakKeyDictionary()
)


class LightningAdapter(FrameworkAdapter):
    def __init__(self, device: torch.device | None) -> None:
        self._device = device

    def device(self) -> torch.device | None:
        return self._device


class FitLoopAdapter(LightningAdapter):
    """For a training loader."""

    snapshots = Snapshots.IF_DUE

    def __init__(self, device: torch.device | None, loop: lightning.FitLoopInfo) -> None:
        super().__init__(device)
        self._trainer, self._epoch = weakref.ref(loop.trainer), loop.epoch
        self._batch: int = loop.trainer.fit_loop.total_batch_idx
        self._read_ahead = loop.read_ahead

    def read_ahead(self) -> int:
        return self._read_ahead()

    def before_epoch(self, loader: DataLoader[Any], tracker: PositionTracker) -> None:
        trainer: Any = self._trainer()
        current.offer_to(trainer)
        state = lightning.take_saved_state(trainer, loader, _has_only_our_state)
        if state and trainer.fit_loop.restarting:
            runtime_of(loader).load_state_dict(loader, state)
        elif state and state["stream"]:  # Its epoch is over, but the next pass may go on from it.
            with contextlib.suppress(StateError):  # A new epoch may have another loader.
                runtime_of(loader).load_state_dict(loader, state)
        # Lightning makes iterators that it does not train on, of this loader or of one it replaces.
        starts, batch = _starts.setdefault(trainer, {}), self._batch
        key = runtime_of(loader).site, tracker.counter.substream
        last_batch, last_epoch = starts.get(key, (None, None))
        tracker.catch_up(self._epoch, last_epoch if last_batch == batch else None)
        starts[key] = batch, tracker.counter.upcoming


def _has_only_our_state(loader: object) -> bool:
    return getattr(type(loader), "state_dict", None) is DeviceDataLoader.state_dict


def _detect() -> FrameworkAdapter | None:
    if (caller := lightning.caller()) is None:
        return None
    device, loop = caller
    return LightningAdapter(device) if loop is None else FitLoopAdapter(device, loop)


adapter.DETECTORS.append(_detect)
adapter.SEEDING_PACKAGES |= {"lightning", "lightning_fabric"}
for _package in ("lightning.fabric", "lightning_fabric"):
    _name = f"{_package}.utilities.distributed.DistributedSamplerWrapper"
    traits.KNOWN[_name] = Traits(is_distributed=True)
