"""A training stream's position in the Trainer's checkpoints, in a file that it ignores."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset

from shim.errors import StateError
from shim.loader.dataloader import is_ours
from shim.patches import accelerate
from shim.patches import transformers as hf


def _path(trainer: hf.Trainer, folder: str, loader: object) -> Path | None:
    base = accelerate.base_of(loader)
    if not (is_ours(base) and isinstance(base.dataset, IterableDataset)):
        return None  # The Trainer's own count leads a map-style loader to its place.
    return Path(folder, f"shim_loader_{trainer.args.process_index}_of_{trainer.args.world_size}.pt")


def save(trainer: hf.Trainer, folder: str) -> None:
    loader = trainer.callback_handler.train_dataloader
    if (path := _path(trainer, folder, loader)) is not None:
        torch.save(loader.state_dict(), path)


def resume(trainer: hf.Trainer, folder: str, loader: Any) -> bool:
    """Return False if the Trainer must skip the batches that it has had."""
    path = _path(trainer, folder, loader)
    if path is None or not path.exists() or not hf.resumes_by_skipping(trainer):
        return False
    try:
        loader.load_state_dict(torch.load(path, weights_only=True))
    except (StateError, pickle.UnpicklingError) as error:
        warnings.warn(
            f"{path} cannot be used, so the stream is read again from its start, which is right "
            f"only within its first pass. {error}",
            stacklevel=2,
        )
        return False
    # For a stream with no length, the Trainer counts its passes from 0 again.
    if accelerate.is_prepared(loader):
        accelerate.never_go_back(loader)
    return True
