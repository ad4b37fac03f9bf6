"""Lightning's loops and checkpoints. lightning or pytorch_lightning >= 2.2, < 3.

Note [Lightning's checkpoints]
Lightning stores a list of its loaders' states, and refuses to resume if the loaders then have no
`load_state_dict`, as torch's have not. It passes over an empty value. So ours are stored as an
attribute of an empty OrderedDict, which `weights_only` allows, and each loader takes its own.
"""

import functools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shim.errors import StateError
from shim.patches import call_stack, versions

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_HOOKS_ON_THE_HOST = ("on_before_batch_transfer", "transfer_batch_to_device")
_STATES = "dataloader_shim_states"


class FitLoopInfo(NamedTuple):
    """A Lightning Trainer that is starting an epoch of a training loader."""

    trainer: Any
    # A checkpoint from the end of an epoch is resumed without the loader's state.
    epoch: int
    # How many batches it has in hand: it reads one ahead from a loader that has no length.
    read_ahead: Callable[[], int]
    # It is in mid-epoch, and starts a loader again that is shorter than the others.
    is_cycling: bool


class Caller(NamedTuple):
    """What is known of the Lightning code that is starting a loop."""

    device: torch.device | None = None
    fit_loop: FitLoopInfo | None = None


def caller() -> Caller | None:
    for package in filter(sys.modules.__contains__, _PACKAGES):
        fetcher = None
        is_cycling = False
        for frame in call_stack.calls_to(
            ("__iter__", "__next__", "setup_data", "reset", "run"), package
        ):
            owner: Any = call_stack.first_argument(frame)
            if type(owner).__name__ == "_FabricDataLoader":
                return Caller(_plain(owner._device or torch.device("cpu")))
            if hasattr(owner, "fetched"):
                is_cycling = (
                    is_cycling if fetcher is not None else frame.f_code.co_name == "__next__"
                )
                fetcher = owner
            elif fetcher is not None and hasattr(owner, "trainer"):
                versions.require(package, (2, 2), 3)
                trainer = owner.trainer
                loop = owner.trainer.fit_loop
                fit_loop = FitLoopInfo(
                    trainer, loop.epoch_progress.current.processed, _read_ahead(fetcher), is_cycling
                )
                is_training = loop._data_fetcher is fetcher
                return Caller(_device_for(trainer), fit_loop if is_training else None)
    return None


def _device_for(trainer: Any) -> torch.device | None:
    """A hook of the user's that comes before Lightning's transfer must get a host batch."""
    device = _plain(trainer.strategy.root_device)
    owners = [each for each in (trainer.lightning_module, trainer.datamodule) if each is not None]
    has_own_hook = any(
        getattr(getattr(owner, hook), "__qualname__", None) != f"DataHooks.{hook}"
        for owner in owners
        for hook in _HOOKS_ON_THE_HOST
    )
    return torch.device("cpu") if has_own_hook and device is not None else device


def _plain(device: torch.device) -> torch.device | None:
    """For XLA and its like, Lightning has a loader of its own around ours."""
    return device if device.type in ("cpu", "cuda", "mps", "xpu") else None


def _read_ahead(fetcher: object) -> Callable[[], int]:
    watched = weakref.ref(fetcher)
    return lambda: len(getattr(watched(), "batches", ()))


class _Hidden(list[Any]):
    """Lightning stores it, as it is not empty. It comes back from the file as an empty mapping."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), {_STATES: list(self)}


def _hidden_states(loaders: list[Any]) -> _Hidden:
    return _Hidden(loader.state_dict() for loader in loaders)


def place_of(trainer: Any, loader: object) -> int | None:
    """Among the training loaders."""
    loaders = trainer.fit_loop._combined_loader.flattened
    return next((place for place, each in enumerate(loaders) if each is loader), None)


def has_ended_epoch(trainer: Any) -> bool:
    """Whether the checkpoint that is being resumed had all the batches of its epoch."""
    loop = trainer.fit_loop
    return bool(not loop.restarting or loop.epoch_loop.batch_progress.is_last_batch)


def batches_had(trainer: Any) -> int:
    """In this epoch."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def cycles(trainer: Any) -> bool:
    """Whether a shorter loader is started again within an epoch."""
    combined = trainer.fit_loop._combined_loader
    return combined._mode == "max_size_cycle" and len(combined.flattened) > 1


def leaves_exhausted_loaders(trainer: Any) -> bool:
    """Whether this epoch has begun, and goes on without the loaders that have no more batches."""
    return batches_had(trainer) > 0 and trainer.fit_loop._combined_loader._mode == "max_size"


def take_saved_state(trainer: Any, loader: object, is_only_ours: Callable[[Any], bool]) -> Any:
    """Return the state that a checkpoint has for `loader`, once, and hide those to come.

    See Note [Lightning's checkpoints]. A loader that has a state without us needs the list itself.
    """
    loop = trainer.fit_loop
    combined = loop._combined_loader
    stateful = [each for each in combined.flattened if hasattr(each, "load_state_dict")]
    if not (any(each is loader for each in stateful) and all(map(is_only_ours, stateful))):
        return None
    vars(combined)["_state_dicts"] = functools.partial(_hidden_states, stateful)
    states = getattr(loop._combined_loader_states_to_load, _STATES, None)
    if states is None:
        return None
    if len(states) != len(stateful):
        raise StateError(
            f"The checkpoint has the states of {len(states)} training loaders, and there are "
            f"{len(stateful)} now. Build the loaders as they were."
        )
    remaining = list(states)
    place = next(place for place, each in enumerate(stateful) if each is loader)
    state = remaining[place]
    remaining[place] = None
    loop._combined_loader_states_to_load = OrderedDict()
    if any(remaining):
        setattr(loop._combined_loader_states_to_load, _STATES, remaining)
    return state
