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
    except ImportError:  # `from shim import *` must work without TensorBoard.
        _Base = object


class SummaryWriter(_Base):
    """torch's TensorBoard writer, with `add_tensor` added. `SummaryReader` reads what it writes.

    Args:
        log_dir: The folder to write in.
        base_step: `summarize_scalar` and `summarize_tensor` write at this step plus the executor's
            iteration.
        **kwargs: Further arguments of `torch.utils.tensorboard.SummaryWriter`.
    """

    def __init__(self, log_dir: str | os.PathLike[str], base_step: int = 0, **kwargs: Any) -> None:
        require_sdk("tensorboard", "SummaryWriter", summaries.INSTALL)
        self.base_step = integer("base_step", base_step, 0)
        super().__init__(os.fspath(log_dir), **kwargs)

    def add_tensor(self, name: str, tensor: torch.Tensor, step: int) -> None:  # type: ignore[override]
        """Save a whole tensor, in a file of its own.

        Args:
            name: The summary's name, which may be any string.
            tensor: The tensor to save.
            step: The step to save it at, from 0. `base_step` is not added to it.
        """
        summaries.check_tensor(name, tensor)
        tensor_files.write(Path(self.log_dir), name, tensor, integer("step", step, 0))
