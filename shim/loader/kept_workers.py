"""Restarting workers that our option has kept, once their copy of the dataset is out of date.

The user's code was written for fresh workers, which see each edit that it makes between epochs.
"""

from typing import Any

from torch.utils.data import DataLoader

from shim.fetch.changes import DatasetWatch

# This is a loader's tag. With it, the workers keep their copies whatever happens, as torch's do.
ASKED_BY_CALLER = "the caller asked for persistent workers"
# Large containers are compared only if that takes less than starting a few workers would.
_CHECKSUM_SECONDS = 0.05


class WorkersCopy:
    """The dataset and the collate_fn, as they were when the kept workers started."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._watches = {
            name: DatasetWatch(getattr(loader, name), is_thorough=True, name=name)
            for name in ("dataset", "collate_fn")
        }
        self._with_checksums = []
        for watch in self._watches.values():
            watch.change_in_data(_CHECKSUM_SECONDS)
            if not watch.has_unchecked_data:
                self._with_checksums.append(watch)

    def change(self, loader: DataLoader[Any]) -> str | None:
        """Return the path of something that has changed since then, if we can see any."""
        for name, watch in self._watches.items():
            if watch.dataset is not getattr(loader, name):
                return name
            if path := watch.change():
                return path
        changes = (watch.change_in_data(4 * _CHECKSUM_SECONDS) for watch in self._with_checksums)
        return next(filter(None, changes), None)
