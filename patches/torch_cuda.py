"""torch.cuda. torch >= 2.4."""

import torch


def has_context(index: int) -> bool:
    """Whether this process has chosen or used that GPU."""
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined, unused-ignore]
