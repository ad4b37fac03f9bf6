"""Graphcore's IPU. integrations/poptorch.py makes its loaders."""

import sys
from typing import Any

from shim.backends.base import Backend, Folder, require_sdk
from shim.options.backend_names import BackendType

MODES = {"sync": "Sync", "async": "Async", "async_rebatched": "AsyncRebatched"}


class IpuBackend(Backend):
    """Batches stay on the host, where poptorch's executor takes them from."""

    name = backend_type = BackendType.IPU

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
    return isinstance(obj, getattr(sys.modules.get("poptorch"), class_name, ()))


def mode_of(value: Any) -> str | None:
    """Our name for a `poptorch.DataLoaderMode`."""
    ours = {theirs: name for name, theirs in MODES.items()}
    return ours[value.name] if is_poptorch(value, "DataLoaderMode") else None
