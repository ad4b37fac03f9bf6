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
    # A hash, so that no name is too long, is illegal somewhere, or leads out of log_dir.
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
    return log_dir / _FOLDER / digest


def folders(log_dir: Path) -> list[Path]:
    return sorted((log_dir / _FOLDER).glob("*"))


def write(log_dir: Path, name: str, tensor: torch.Tensor, step: int) -> None:
    folder, now = folder_of(log_dir, name), time.time_ns()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{step}_{now}_{os.getpid()}.pt"
    # A copy, or a view would bring its whole storage. A subclass could not be read back safely.
    plain = tensor.detach().cpu().clone()
    plain = plain if type(plain) is torch.Tensor else plain.as_subclass(torch.Tensor)
    record = {"format": FORMAT, "name": name, "step": step, "wall_time": now / 1e9, "tensor": plain}
    torch.save(record, path.with_suffix(".partial"))
    path.with_suffix(".partial").replace(path)


def latest(folder: Path) -> dict[int, Path]:
    """The newest file of each step."""
    stamped = [(tuple(map(int, path.stem.split("_"))), path) for path in folder.glob("*_*_*.pt")]
    return {stamp[0]: path for stamp, path in sorted(stamped)}


def read(path: Path) -> dict[str, Any]:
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
