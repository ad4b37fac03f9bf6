"""torch_xla's MpDeviceLoader. torch_xla >= 2.9."""

from typing import Any


def close(loader: Any) -> None:
    """End the loader's threads, which it otherwise does only when it is iterated again."""
    loader._parallel_loader.close()
