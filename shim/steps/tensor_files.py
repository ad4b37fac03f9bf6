"""The format of tensor summaries. docs/steps.md describes it."""

import hashlib
import os
import time
from pathlib import Path
from typing import Any

import torch

from shim.errors import StateError

FORMAT = 1
_FOLDER = "tensors"


def folder_of(log_dir: Path, name: str) -> Path:
    """Return the folder that holds the tensors of one name."""
    # The name is hashed, so that no name is too long, is illegal on some file system, or leads out
    # of log_dir.
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
    return log_dir / _FOLDER / digest


def folders(log_dir: Path) -> list[Path]:
    return sorted((log_dir / _FOLDER).glob("*"))


def write(log_dir: Path, name: str, tensor: torch.Tensor, step: int) -> None:
    """Save one tensor. Its file appears only once it is complete."""
    folder = folder_of(log_dir, name)
    now = time.time_ns()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{step}_{now}_{os.getpid()}.pt"
    # Without the clone, saving a view would save its whole storage.
    plain = tensor.detach().cpu().clone()
    if type(plain) is not torch.Tensor:
        plain = plain.as_subclass(torch.Tensor)  # A subclass could not be read back safely.
    record = {"format": FORMAT, "name": name, "step": step, "wall_time": now / 1e9, "tensor": plain}
    draft = path.with_suffix(".partial")
    torch.save(record, draft)
    draft.replace(path)


def latest(folder: Path) -> dict[int, Path]:
    """Return the newest file of each step, in the order of the steps."""
    stamped = []
    for path in folder.glob("*_*_*.pt"):
        # A file's name has its step, then the time at which it was written, and then a pid.
        stamp = tuple(map(int, path.stem.split("_")))
        stamped.append((stamp, path))
    return {stamp[0]: path for stamp, path in sorted(stamped)}


def read(path: Path) -> dict[str, Any]:
    """Return the record that `write` saved at `path`."""
    try:
        record: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        version = record["format"]
    except Exception as error:
        raise StateError(f"{path} is damaged, or is not a tensor summary.") from error
    if version != FORMAT:
        raise StateError(
            f"{path} has format {version}, but this release reads format {FORMAT}. "
            "Upgrade dataloader-shim."
        )
    return record
