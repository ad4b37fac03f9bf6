"""The files behind a read from a zarr array. zarr >= 3, < 4."""

import sys
from typing import Any

_METADATA = ("zarr.json", ".zarray")


def files_read(array: Any, selection: Any) -> list[Any] | None:
    """Return the paths that a read depends on, or None unless its store is a folder."""
    store = array.store_path.store
    if type(store) is not sys.modules["zarr.storage"].LocalStore:
        return None
    metadata = array.metadata
    indexer = sys.modules["zarr.core.indexing"].OrthogonalIndexer
    parts = indexer(selection, array.shape, metadata.chunk_grid)
    chunks = [metadata.encode_chunk_key(part.chunk_coords) for part in parts]
    folder = f"{store.root}/{array.store_path.path}"
    return [f"{folder}/{name}" for name in (*_METADATA, *chunks)]
