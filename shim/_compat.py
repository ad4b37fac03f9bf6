"""The module paths that pickles of release 0ad4d8c name."""

import sys
import types

from shim.loader import checkpoint, dataloader, runtime, subclass
from shim.options import backend_names
from shim.sampling import epochs
from shim.sampling.series import ScopeEpochs

_OLD_PATHS: dict[str, dict[str, object]] = {
    "backend_types": {"BackendType": backend_names.BackendType},
    "epoch": {"Memory": type("Memory", (), {})},
    "loader": {"DeviceDataLoader": dataloader.DeviceDataLoader},
    "runtime": {"Runtime": runtime.Runtime},
    "sampling.epochs": {
        "EpochClock": epochs.EpochCounter,
        "Ledger": ScopeEpochs,
        "_Ours": epochs.MarkedEpoch,
    },
    "state": {"Identity": checkpoint.Identity},
    "variants": {"blank": subclass.new_empty_loader, "variant": subclass.subclass_for},
}

for path, names in _OLD_PATHS.items():
    vars(sys.modules.setdefault(f"shim.{path}", types.ModuleType(f"shim.{path}"))).update(names)
