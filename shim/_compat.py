"""Opening the unversioned pickles of release 0ad4d8c, which name its private modules."""

import sys
import types
from typing import Any

from shim import options
from shim.loader import checkpoint, subclass
from shim.loader.dataloader import DeviceDataLoader
from shim.loader.runtime import Runtime
from shim.options.backend_names import BackendType
from shim.sampling.epoch_marks import MarkedEpoch


class _Attributes:
    """Stands in for an object of which only the attributes are of any use."""


class _Runtime:
    def __setstate__(self, old: dict[str, Any]) -> None:
        counter = vars(old["clock"])
        loaded = old["_loaded"]
        new = {"format": 1, "warned": old["_warned"], "loaded": loaded and vars(loaded)}
        new |= {"upcoming": counter["_next"], "is_chosen": counter["_chosen"], "substream": 0}
        self.__class__ = Runtime  # type: ignore[assignment]
        self.__setstate__(old | new | {"marked_targets": []})


def _ipu_class(name: str) -> object:
    return getattr(sys.modules["shim"], "_IpuDataLoader" if name == "IpuDataLoader" else "")


_OLD_PATHS: dict[str, dict[str, object]] = {
    "backend_types": {"BackendType": BackendType},
    "backends.ipu_loader": {"__getattr__": _ipu_class},
    "epoch": {"Memory": _Attributes},
    "loader": {"DeviceDataLoader": DeviceDataLoader},
    "options": {"Settings": options.OptionsWithRole},
    "runtime": {"Runtime": _Runtime},
    "sampling.epochs": {"EpochClock": _Attributes, "Ledger": _Attributes, "_Ours": MarkedEpoch},
    "state": {"Identity": checkpoint.Identity},
    "variants": {"blank": subclass.new_empty_loader, "variant": subclass.subclass_for},
}

for path, names in _OLD_PATHS.items():
    vars(sys.modules.setdefault(f"shim.{path}", types.ModuleType(f"shim.{path}"))).update(names)
