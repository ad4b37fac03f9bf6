"""Lightning's Trainer and Fabric: their device, epoch, reading ahead and checkpoints."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch.utils.data import DataLoader

from shim.backends import current
from shim.engines.streams.inline import Snapshots
from shim.errors import StateError
from shim.loader import adapter, checkpoint
from shim.loader.adapter import FrameworkAdapter, Start
from shim.loader.dataloader import DeviceDataLoader, runtime_of
from shim.loader.spec import length_of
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
        self._read_ahead, self._is_cycling = loop.read_ahead, loop.is_cycling

    def read_ahead(self) -> int:
        return self._read_ahead()

    def before_epoch(self, loader: DataLoader[Any], tracker: PositionTracker) -> Start:
        trainer: Any = self._trainer()
        if self._is_cycling:
            if (saved := tracker.loaded) and lightning.batches_had(trainer):
                # Lightning has just given the sampler its own epoch, in place of this pass's.
                tracker.resume_epoch(saved, runtime_of(loader).spec(loader))
            return Start.NOW
        current.offer_to(trainer)
        state = lightning.take_saved_state(trainer, loader, _has_only_our_state)
        start = _resume(trainer, loader, state) if state else None
        # Lightning makes iterators that it does not train on, of this loader or of one it replaces.
        starts, batch = _starts.setdefault(trainer, {}), self._batch
        key = (
            runtime_of(loader).site,
            tracker.counter.substream,
            lightning.place_of(trainer, loader),
        )
        last_batch, last_epoch = starts.get(key, (None, None))
        if start is None:
            tracker.catch_up(self._epoch, last_epoch if last_batch == batch else None)
        starts[key] = batch, tracker.counter.upcoming
        return start or Start.NOW


def _resume(trainer: Any, loader: DataLoader[Any], state: dict[str, Any]) -> Start | None:
    """Load the state. Return None if the trainer's epoch may still overrule it.

    A loader's passes are not the trainer's epochs. A limit or a shorter loader cuts one short, and
    the shortest of several loaders makes many in an epoch, or sits out the rest of it.
    """
    runtime, is_over = runtime_of(loader), lightning.has_ended_epoch(trainer)
    if trainer.fit_loop.restarting:
        runtime.load_state_dict(loader, state)
    elif runtime.options.seed is None and not checkpoint.unwrapped(state)["stream"]:
        return None  # The next epoch is as it would be without us.
    else:
        try:
            runtime.load_state_dict(loader, state)
        except StateError:
            return None  # A new epoch may have another loader.
    saved = runtime.tracker.loaded
    assert saved is not None
    is_read = saved.batches == length_of(loader)
    if is_over and is_read and not state["is_stream"]:
        runtime.tracker.trust_loaded_order()
        return Start.NOW  # With nothing left, the sampler runs to its end and the next pass begins.
    if is_over:
        runtime.tracker.leave_loaded_pass()
        return Start.WHEN_READ  # By then, Lightning has given the sampler its epoch.
    if lightning.leaves_exhausted_loaders(trainer) and (is_read or not saved.has_begun):
        runtime.tracker.leave_loaded_pass()
        return Start.NEVER
    # In any run, the very first pass starts before Lightning sets the sampler's epoch.
    is_first = not trainer.current_epoch and lightning.batches_had(trainer) == saved.batches
    return Start.WHEN_READ if lightning.cycles(trainer) and not is_first else None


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
