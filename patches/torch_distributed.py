"""torch.distributed's default store. torch >= 2.4."""

from typing import Any

import torch


def store() -> Any:
    # A torch that was built without distributed lacks this module, so it is not imported above.
    return torch.distributed.distributed_c10d._get_default_store()


def first_value(key: str, value: str) -> str:
    """Return the value that the first rank to call this gave for `key`. It never waits for one."""
    stored: bytes = store().compare_set(key, "", value)
    return stored.decode()
