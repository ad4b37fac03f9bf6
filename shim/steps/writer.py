"""`SummaryWriter`. Importing this imports TensorBoard, so `shim` does it only on demand."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from shim.backends.base import require_sdk
from shim.options import integer
from shim.steps import summaries, tensor_files

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter as _Base
else:
    try:
        from torch.utils.tensorboard import SummaryWriter as _Base
    except ImportError:  # `from shim import *` must work without it.
        _Base = object


class SummaryWriter(_Base):
    """torch's writer, plus `add_tensor`.

    Args:
        log_dir: The folder to write in.
        base_step: `summarize_*` write at this step plus the executor's iteration.
        **kwargs: For torch's writer.
    """

    def __init__(self, log_dir: str | os.PathLike[str], base_step: int = 0, **kwargs: Any) -> None:
        require_sdk("tensorboard", "SummaryWriter", summaries.INSTALL)
        self.base_step = integer("base_step", base_step, 0)
        super().__init__(os.fspath(log_dir), **kwargs)

    def add_tensor(self, name: str, tensor: torch.Tensor, step: int) -> None:  # type: ignore[override]
        """Save `tensor` whole, at exactly `step`."""
        summaries.check_tensor(name, tensor)
        tensor_files.write(Path(self.log_dir), name, tensor, integer("step", step, 0))
