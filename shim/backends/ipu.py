"""Graphcore's IPU. integrations/poptorch.py makes its loaders."""

import sys
from typing import Any

from shim.backends.base import Backend, Folder, require_sdk
from shim.options.backend_names import BackendType

MODES = {"sync": "Sync", "async": "Async", "async_rebatched": "AsyncRebatched"}


class IpuBackend(Backend):
    """The IPU backend. Batches stay on the host, from where poptorch's executor takes them."""

    name = BackendType.IPU
    backend_type = BackendType.IPU

    def __init__(self, artifact_dir: Folder = None) -> None:
        self._require()
        super().__init__(artifact_dir)

    @classmethod
    def _require(cls) -> None:
        require_sdk("poptorch", "backend='ipu'", "Install it from Graphcore's Poplar SDK.")

    @property
    def retrace_every_iteration(self) -> bool:
        return False


def is_poptorch(obj: object, class_name: str) -> bool:
    """Whether `obj` is an instance of poptorch's class of that name. This imports nothing."""
    poptorch = sys.modules.get("poptorch")
    cls = getattr(poptorch, class_name, None)
    return cls is not None and isinstance(obj, cls)


def mode_of(value: Any) -> str | None:
    """Return our name for a `poptorch.DataLoaderMode`, or None for any other value."""
    if not is_poptorch(value, "DataLoaderMode"):
        return None
    our_names = {theirs: ours for ours, theirs in MODES.items()}
    return our_names[value.name]
