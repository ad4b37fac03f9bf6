"""Lightning's Trainer and Fabric: their device, epoch, reading ahead and checkpoints."""

import dataclasses
import weakref
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from shim.backends import current
from shim.engines.streams.inline import Snapshots
from shim.errors import StateError
from shim.loader import checkpoint, framework, resume
from shim.loader.adapter import NO_CHANGE, Decision, FrameworkAdapter, Outlook, Start
from shim.loader.dataloader import DeviceDataLoader, runtime_of
from shim.loader.spec import length_of
from shim.patches import lightning
from shim.sampling.position import Position
from shim.sampling.traits import Traits


class _LoopStart(NamedTuple):
    """The trainer's batch and our epoch when a loader's latest loop began."""

    batch: int
    epoch: int


# The keys are trainers, and within each the keys stand for its loaders.
_starts: weakref.WeakKeyDictionary[Any, dict[Hashable, _LoopStart]] = weakref.WeakKeyDictionary()


class LightningAdapter(FrameworkAdapter):
    def __init__(self, device: torch.device | None) -> None:
        self._device = device

    def device(self) -> torch.device | None:
        return self._device


class FitLoopAdapter(LightningAdapter):
    """The adapter of a training loader."""

    snapshots = Snapshots.IF_DUE

    def __init__(self, device: torch.device | None, loop: lightning.FitLoopInfo) -> None:
        super().__init__(device)
        self._trainer = weakref.ref(loop.trainer)
        self._epoch = loop.epoch
        self._batch: int = loop.trainer.fit_loop.total_batch_idx
        self._read_ahead = loop.read_ahead
        self._is_cycling = loop.is_cycling

    def read_ahead(self) -> int:
        return self._read_ahead()

    def before_epoch(self, loader: DataLoader[Any], outlook: Outlook) -> Decision:
        trainer: Any = self._trainer()
        if self._is_cycling:
            if outlook.resume is not None and lightning.batches_had(trainer):
                # Lightning has just given the sampler its own epoch, in place of this pass's.
                return Decision(resume=outlook.resume)
            return NO_CHANGE
        current.offer_to(trainer)
        saved = _saved_position(trainer, loader)
        decision = None
        if saved is not None:
            outlook = Outlook(saved.epoch, saved)
            decision = _for_a_pass_of_its_own(trainer, loader, saved)

        runtime = runtime_of(loader)
        substream = runtime.numbering.substream if saved is None else saved.substream
        key = (runtime.site, substream, lightning.place_of(trainer, loader))
        starts = _starts.setdefault(trainer, {})
        if decision is None:
            decision = Decision(saved, self._epoch_to_start(outlook, starts.get(key)))
        epoch = outlook.epoch if decision.epoch is None else decision.epoch
        starts[key] = _LoopStart(self._batch, epoch)
        return decision

    def _epoch_to_start(self, outlook: Outlook, last: _LoopStart | None) -> int | None:
        """It is no earlier than the trainer's. Return None to go on with a resume."""
        if outlook.resume is not None and outlook.resume.epoch >= self._epoch:
            return None
        # Lightning makes iterators that it does not train on, of this loader or of one it replaces.
        if last is not None and last.batch == self._batch:
            return max(last.epoch, self._epoch)
        return max(outlook.epoch, self._epoch)


def _saved_position(trainer: Any, loader: DataLoader[Any]) -> Position | None:
    """Return the loader's position in the checkpoint that is being resumed, if it is of use."""
    state = lightning.take_saved_state(trainer, loader, _has_only_our_state)
    if not state:
        return None
    spec = runtime_of(loader).spec(loader)
    if trainer.fit_loop.restarting:
        return resume.position_in(state, spec)
    if spec.options.seed is None and not checkpoint.unwrapped(state)["stream"]:
        return None  # The next epoch is as it would be without us.
    try:
        return resume.position_in(state, spec)
    except StateError:
        return None  # A new epoch may have another loader.


def _for_a_pass_of_its_own(
    trainer: Any, loader: DataLoader[Any], saved: Position
) -> Decision | None:
    """Decide how to resume, or return None if the trainer's epoch may still overrule `saved`.

    A loader's passes are not the trainer's epochs. A limit or a shorter loader cuts one short, and
    the shortest of several loaders makes many in an epoch, or sits out the rest of it.
    """
    is_epoch_over = lightning.has_ended_epoch(trainer)
    is_pass_over = saved.batches == length_of(loader)
    # This is the epoch that would follow a `break` at the saved place.
    after_a_break = saved.epoch
    if saved.has_begun:
        after_a_break = saved.next_epoch or saved.epoch + 1

    if is_epoch_over and is_pass_over and not isinstance(loader.dataset, IterableDataset):
        # With nothing left, the sampler runs to its end and the next pass begins. By then it may
        # have been given the next epoch, so its order is not compared.
        return Decision(dataclasses.replace(saved, last_indices=None))
    if is_epoch_over:
        # By the time that it is read, Lightning has given the sampler its epoch.
        return Decision(saved, after_a_break, Start.WHEN_READ)
    if lightning.leaves_exhausted_loaders(trainer) and (is_pass_over or not saved.has_begun):
        return Decision(saved, after_a_break, Start.NEVER)
    # In any run, the very first pass starts before Lightning sets the sampler's epoch.
    is_first = not trainer.current_epoch and lightning.batches_had(trainer) == saved.batches
    if lightning.cycles(trainer) and not is_first:
        return Decision(saved, when=Start.WHEN_READ)
    return None


def _has_only_our_state(loader: object) -> bool:
    return getattr(type(loader), "state_dict", None) is DeviceDataLoader.state_dict


class Lightning(framework.Framework):
    seeding_packages = ("lightning", "lightning_fabric")
    known_classes: ClassVar[Mapping[str, Traits]] = {
        f"{package}.utilities.distributed.DistributedSamplerWrapper": Traits(is_distributed=True)
        for package in ("lightning.fabric", "lightning_fabric")
    }

    def adapter_for_caller(self) -> FrameworkAdapter | None:
        caller = lightning.caller()
        if caller is None:
            return None
        if caller.fit_loop is None:
            return LightningAdapter(caller.device)
        return FitLoopAdapter(caller.device, caller.fit_loop)


framework.register(Lightning())
