"""A training stream's position in the Trainer's checkpoints, in a file that it ignores."""

import math
import pickle
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from shim import interrupts
from shim.errors import StateError
from shim.loader.dataloader import is_ours, runtime_of
from shim.loader.spec import length_of
from shim.patches import accelerate
from shim.patches import transformers as hf

_READ_AGAIN = "the stream is read again from its start, which is right only within its first pass"


def _path(trainer: hf.Trainer, folder: str, loader: object) -> Path | None:
    base = accelerate.base_of(loader)
    if not (is_ours(base) and isinstance(base.dataset, IterableDataset)):
        return None  # The Trainer's own count leads a map-style loader to its place.
    return Path(folder, f"shim_loader_{trainer.args.process_index}_of_{trainer.args.world_size}.pt")


def _read(file: Path) -> dict[str, Any]:
    """Open it with `weights_only`, but allow NumPy's arrays and scalars too."""
    if not hasattr(torch.serialization, "safe_globals"):  # It came with torch 2.5.
        return dict(torch.load(file, weights_only=True))
    makers = [np.empty(0).__reduce__()[0], np.int64(0).__reduce__()[0]]
    dtypes = {type(np.dtype(code)) for code in np.typecodes["All"] if code != "O"}
    allowed: list[Any] = [np.ndarray, np.dtype, *makers, *dtypes]
    # The block removes its names at its end, also any that the user had allowed before.
    already_allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals(
        [each for each in allowed if each not in already_allowed]
    ):
        state: dict[str, Any] = torch.load(file, weights_only=True)
    return state


def save(trainer: hf.Trainer, folder: str) -> None:
    loader = trainer.callback_handler.train_dataloader
    path = _path(trainer, folder, loader)
    if path is None:
        return
    unfinished = path.with_suffix(".tmp")
    torch.save(loader.state_dict(), unfinished)
    unfinished.replace(path)
    if not hf.resumes_by_skipping(trainer):
        return
    try:
        _read(path)
    except pickle.UnpicklingError as error:
        warnings.warn(
            f"The stream's state in {path} holds more than plain values, tensors and NumPy arrays. "
            f"Unless you allow that with torch.serialization.add_safe_globals, {_READ_AGAIN} at a "
            f"resume. {error}",
            stacklevel=2,
        )


def resume(trainer: hf.Trainer, folder: str, loader: Any) -> bool:
    """Return False if the Trainer must skip the batches that it has had."""
    path = _path(trainer, folder, loader)
    if path is None or not path.exists() or not hf.resumes_by_skipping(trainer):
        return False
    try:
        state = _read(path)
    except Exception as error:  # torch raises many kinds for a file that is cut off.
        interrupts.pass_on()
        _warn_of_a_useless_file(path, error)
        return False
    try:
        loader.load_state_dict(state)
    except StateError as error:
        _warn_of_a_useless_file(path, error)
        return False
    if not hasattr(trainer, hf.ON_COUNTING) and true_counts(trainer, folder, loader) is not None:
        warnings.warn(
            "The stream's passes have been shorter than its length promises, so the Trainer may "
            "end this one early. Remove the stream's __len__, and set max_steps.",
            stacklevel=2,
        )
    # For a stream with no length, the Trainer counts its passes from 0 again.
    if accelerate.is_prepared(loader):
        accelerate.never_go_back(loader)
    return True


def _warn_of_a_useless_file(path: Path, error: Exception) -> None:
    reason = str(error) or type(error).__name__
    warnings.warn(f"{path} cannot be used, so {_READ_AGAIN}. {reason}", stacklevel=3)


def true_counts(trainer: hf.Trainer, folder: str, loader: Any) -> tuple[int, int] | None:
    """Return the passes and batches that the run has had, if the Trainer's own count is wrong.

    It works them out from `len(loader)`, but a stream's passes may be shorter than that.
    """
    path = _path(trainer, folder, loader)
    if path is None or not hf.resumes_by_skipping(trainer):
        return None
    length = length_of(loader)
    if not length:
        return None
    try:
        state = _read(path)
        epoch = state["epoch"]
        batches = state["batches"]
    except Exception:  # `resume` warns of this.
        interrupts.pass_on()
        return None
    batches //= runtime_of(accelerate.base_of(loader)).adapter.batches_per_step()
    accumulation = trainer.args.gradient_accumulation_steps
    steps = epoch * math.ceil(length / accumulation) + math.ceil(batches / accumulation)
    return None if steps == trainer.state.global_step else (epoch, batches)
