"""Lightning's Trainer and Fabric: their device, epoch, reading ahead and checkpoints."""

import weakref
from typing import Any

import torch
from torch.utils.data import DataLoader

from shim.backends import current
from shim.engines.streams.inline import Snapshots
from shim.loader import adapter
from shim.loader.adapter import FrameworkAdapter
from shim.loader.dataloader import DeviceDataLoader, runtime_of
from shim.loader.tracker import PositionTracker
from shim.patches import lightning
from shim.sampling import traits
from shim.sampling.traits import Traits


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
        self._read_ahead = loop.read_ahead

    def read_ahead(self) -> int:
        return self._read_ahead()

    def before_epoch(self, loader: DataLoader[Any], tracker: PositionTracker) -> None:
        current.offer_to(trainer := self._trainer())
        if state := lightning.take_saved_state(trainer, loader, _has_only_our_state):
            runtime_of(loader).load_state_dict(loader, state)
        tracker.catch_up(self._epoch)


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
