"""timm's MultiEpochsDataLoader, whose epochs are runs of one endless loop."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from shim.loader import framework
from shim.loader.dataloader import DeviceDataLoader, runtime_of
from shim.pickling import stored_as

_NAME, _STATE = "timm.data.loader.MultiEpochsDataLoader", "_shim_state_to_resume"


@stored_as("_MultiEpochsDataLoader")
class MultiEpochsDataLoader(DataLoader[Any]):
    """It comes before timm's class, which would give a whole epoch's batches after a resume."""

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        runtime_of(self).load_state_dict(self, state_dict)
        vars(self).update({_STATE: state_dict, "iterator": None})

    def __iter__(self) -> Any:
        batches: Iterator[Any] = super().__iter__()
        if (state := vars(self).pop(_STATE, None)) is None:
            return batches
        # The script's set_epoch counts timm's epochs, and not the endless one.
        runtime_of(self).load_state_dict(self, state)
        # Older releases of timm start the endless loop only in their constructor.
        vars(self)["iterator"] = runtime_of(self).iterate(self)
        steps = state["batches"] if state.get("steps") is None else state["steps"]
        return itertools.islice(batches, len(self) - steps % len(self))


class Timm(framework.Framework):
    def bases_for(self, cls: type) -> tuple[type, ...] | None:
        is_timms = any(f"{base.__module__}.{base.__qualname__}" == _NAME for base in cls.__mro__)
        return (MultiEpochsDataLoader, cls, DeviceDataLoader) if is_timms else None


framework.register(Timm())
