"""Swap any PyTorch DataLoader for a fast, seeded, device-resident one.

The names in `__all__` are public. Every submodule is private.
"""

from shim.adopting import adopt
from shim.errors import OptionsError, ShimError
from shim.loader import DeviceDataLoader
from shim.options import DataLoaderMode, LastBatch, OnError, Options
from shim.sampling.seeds import WorkerInit
from shim.scope import to_device_dataloader

__all__ = [
    "DataLoaderMode",
    "DeviceDataLoader",
    "LastBatch",
    "OnError",
    "Options",
    "OptionsError",
    "ShimError",
    "WorkerInit",
    "adopt",
    "to_device_dataloader",
]
