"""Resuming a subclass that keeps an iterator over itself, as timm's and YOLO's loaders do.

Such a class repeats its sampler for ever, and each of its epochs is a run of that one endless loop.
"""

import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from shim.errors import LoadingError
from shim.loader import subclass
from shim.loader.iterator import RollingIterator
from shim.loader.runtime import Runtime
from shim.loader.spec import length_of
from shim.patches import torch_data, torch_iterators
from shim.pickling import stored_as

# This is a key of such a loader's state. A state from before format 4 lacks it.
_IS_KEPT = "keeps_iterator"
_STATE = "_shim_state_to_resume"


@stored_as("_MultiEpochsDataLoader")
class ResumedInAnEndlessLoop(DataLoader[Any]):
    """It comes before the user's class, which would give a whole epoch's batches after a resume."""

    def __iter__(self) -> Any:
        state = vars(self).pop(_STATE, None)
        if state is None:
            return super().__iter__()
        # The script's set_epoch counts the class's own epochs, and not the endless one.
        self.load_state_dict(state)  # type: ignore[attr-defined]
        vars(self).pop(_STATE, None)
        steps = state["batches"] if state.get("steps") is None else state["steps"]
        batches: Iterator[Any] = super().__iter__()
        return itertools.islice(batches, len(self) - steps % len(self))


def state_keys(loader: DataLoader[Any], runtime: Runtime) -> dict[str, bool]:
    """A new loader may not have made its iterator yet, so the state says if it keeps one."""
    if not _is_endless(loader):
        return {}
    return {_IS_KEPT: _STATE in vars(loader) or bool(_holders(loader, runtime))}


def restart(loader: DataLoader[Any], runtime: Runtime, state: Mapping[str, Any]) -> None:
    """Make the iterators that `loader` keeps go on from `state`, which has just been loaded."""
    for name in _holders(loader, runtime):
        vars(loader)[name] = _deferred(weakref.ref(loader), runtime)
    if _is_endless(loader) and state.get(_IS_KEPT, True):
        vars(loader)[_STATE] = state
        if not isinstance(loader, ResumedInAnEndlessLoop):
            bases, settings, substream = subclass.arguments_of(type(loader))
            bases = (ResumedInAnEndlessLoop, *bases)
            torch_data.become(loader, subclass.subclass_for(bases, settings, substream))


def _deferred(watched: weakref.ref[Any], runtime: Runtime) -> RollingIterator:
    """It starts when it is read. A cycle with the loader would keep the workers alive."""
    iterator = RollingIterator(
        iter(()), lambda: runtime.length(_alive(watched)), lambda: runtime.iterate(_alive(watched))
    )
    runtime.iterators.add(iterator)
    return iterator


def _alive(watched: weakref.ref[Any]) -> DataLoader[Any]:
    loader: DataLoader[Any] | None = watched()
    if loader is None:
        raise LoadingError("The loader that kept this iterator has been freed. Hold on to it.")
    return loader


def _holders(loader: DataLoader[Any], runtime: Runtime) -> list[str]:
    """Return the names of the attributes that hold an iterator over the loader itself."""
    kept = torch_iterators.kept_by(loader)
    return [name for name, iterator in kept.items() if iterator in runtime.iterators]


def _is_endless(loader: DataLoader[Any]) -> bool:
    """Whether the class counts out epochs of its own from a sampler that has no length."""
    if isinstance(loader.dataset, IterableDataset):
        return False
    for method in ("__len__", "__iter__"):
        owners = (cls for cls in type(loader).__mro__ if method in vars(cls))
        if next(cls for cls in owners if cls is not ResumedInAnEndlessLoop).__module__ == "shim":
            return False
    return length_of(torch_data.index_sampler(loader)) is None
