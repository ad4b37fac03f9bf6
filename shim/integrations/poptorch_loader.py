"""The class of a loader on the IPU backend. Importing this imports poptorch."""

from collections.abc import Iterator
from typing import Any

import poptorch
import torch

from shim.batches.walk import map_leaves
from shim.errors import StateError
from shim.pickling import stored_as


@stored_as("_IpuDataLoader")
class IpuDataLoader(poptorch.DataLoader):  # type: ignore[misc]
    """In its async modes, poptorch runs the loader in another process, behind a ring buffer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._shim_is_async = kwargs.get("mode") not in (None, poptorch.DataLoaderMode.Sync)
        super().__init__(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = super().__iter__()
        # The ring buffer overwrites what it has delivered.
        return (map_leaves(_cloned, batch) for batch in batches) if self._shim_is_async else batches

    def state_dict(self) -> Any:
        self._require_sync()
        return super().state_dict()

    def load_state_dict(self, state_dict: object) -> None:
        self._require_sync()
        super().load_state_dict(state_dict)

    def _require_sync(self) -> None:
        if self._shim_is_async:
            raise StateError("On the IPU, only mode='sync' has a position to save or load.")


def _cloned(leaf: object) -> Any:
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf
