"""Swap any PyTorch DataLoader for a fast, seeded, device-resident one.

The names in `__all__` are public. Every submodule is private.
"""

from pkgutil import resolve_name as _resolve_name
from typing import TYPE_CHECKING

from shim import _compat  # noqa: F401
from shim.backends.base import Backend
from shim.backends.csx import get_default_inis, update_runconfig_debug_args_path
from shim.backends.current import (
    BackendCallback,
    backend,
    current_backend,
    current_torch_device,
    get_backend_args,
    use_cs,
)
from shim.comparing.race import compare
from shim.errors import OptionsError, ShimError
from shim.integrations import generator_origin as _generator_origin  # noqa: F401
from shim.integrations import lightning as _lightning  # noqa: F401
from shim.integrations import poptorch as _poptorch  # noqa: F401
from shim.integrations import torchdata as _torchdata  # noqa: F401
from shim.integrations.adopt import adopt
from shim.integrations.cerebras import to_cerebras_dataloader
from shim.loader.dataloader import DeviceDataLoader
from shim.options import DataLoaderMode, LastBatch, OnError, Options
from shim.options.backend_names import BackendType, DeviceType
from shim.sampling.seeds import WorkerInit
from shim.scopes.scope import (
    install,
    report,
    to_device_dataloader,
    to_poptorch_dataloader,
    uninstall,
)
from shim.steps.closures import checkpoint_closure, step_closure
from shim.steps.config import update_dataclass_from_dict
from shim.steps.executor import DataExecutor
from shim.steps.summaries import SummaryReader, summarize_scalar, summarize_tensor

# These import an optional library, so they wait until they are asked for.
_LAZY = {
    "SummaryWriter": "shim.steps.writer:SummaryWriter",
    "_IpuDataLoader": "shim.integrations.poptorch_loader:IpuDataLoader",
    "_StatefulDataLoader": "shim.integrations.torchdata_loader:StatefulDataLoader",
}
if TYPE_CHECKING:
    from shim.steps.writer import SummaryWriter
else:

    def __getattr__(name: str) -> type:
        if name not in _LAZY:
            raise AttributeError(f"module 'shim' has no attribute {name!r}")
        return _resolve_name(_LAZY[name])


__version__ = "0.3.0"

__all__ = [
    "Backend",
    "BackendCallback",
    "BackendType",
    "DataExecutor",
    "DataLoaderMode",
    "DeviceDataLoader",
    "DeviceType",
    "LastBatch",
    "OnError",
    "Options",
    "OptionsError",
    "ShimError",
    "SummaryReader",
    "SummaryWriter",
    "WorkerInit",
    "adopt",
    "backend",
    "checkpoint_closure",
    "compare",
    "current_backend",
    "current_torch_device",
    "get_backend_args",
    "get_default_inis",
    "install",
    "report",
    "step_closure",
    "summarize_scalar",
    "summarize_tensor",
    "to_cerebras_dataloader",
    "to_device_dataloader",
    "to_poptorch_dataloader",
    "uninstall",
    "update_dataclass_from_dict",
    "update_runconfig_debug_args_path",
    "use_cs",
]
