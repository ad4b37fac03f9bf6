"""Train a small image classifier three times: with torch's loader, with ours, and with the cache.

Like most real datasets, this one decodes a file and draws random numbers for each sample, so no
fast path can stand in for it.
"""

import itertools
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from shim.scopes.scope import to_device_dataloader

STEPS = 160
_PICTURES = 320
_CLASSES = 4
_SIDE = 160
_CROP = 128
_BATCH = 16


class Result(NamedTuple):
    """One training run's final loss, its duration, and the seconds that it waited for data."""

    loss: float
    seconds: float
    waited: float


class Pictures(Dataset[tuple[torch.Tensor, int]]):
    """Compressed pictures, each with a random crop and flip."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with np.load(self._paths[index]) as archive:
            pixels = archive["pixels"]
        top = random.randrange(_SIDE - _CROP)
        left = random.randrange(_SIDE - _CROP)
        pixels = pixels[:, top : top + _CROP, left : left + _CROP]
        if random.random() < 0.5:
            pixels = pixels[:, :, ::-1]
        return torch.from_numpy(pixels / np.float32(255)), index % _CLASSES


def noisy_stripes(folder: Path) -> Pictures:
    """Write pictures whose class is the width of their stripes."""
    generator = np.random.default_rng(0)
    paths = [folder / f"{index}.npz" for index in range(_PICTURES)]
    for index, path in enumerate(paths):
        stripes = np.sin(np.arange(_SIDE) / (1 + index % _CLASSES))[:, None]
        pixels = generator.normal(128 + 60 * stripes, 10, (3, _SIDE, _SIDE))
        np.savez_compressed(path, pixels=pixels.astype(np.uint8))
    return Pictures(paths)


def train(dataset: Pictures, steps: int, device: torch.device, label: str) -> Result:
    """Train a new model. This is an ordinary training loop, which knows nothing of this library."""
    random.seed(0)
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, kernel_size=(16, 1), stride=(8, 32)),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, _CLASSES),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = DataLoader(dataset, batch_size=_BATCH, shuffle=True)

    losses: list[float] = []
    waited = 0.0
    started = time.perf_counter()
    asked = started
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    for pictures, classes in itertools.islice(epochs, steps):
        pictures = pictures.to(device)
        classes = classes.to(device)
        waited += time.perf_counter() - asked
        loss = nn.functional.cross_entropy(model(pictures), classes)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
        _show_progress(label, losses, steps)
        asked = time.perf_counter()
    return Result(_recent_mean(losses), time.perf_counter() - started, waited)


def _recent_mean(losses: list[float]) -> float:
    recent = losses[-20:]
    return sum(recent) / len(recent)


def _show_progress(label: str, losses: list[float], steps: int) -> None:
    step = len(losses)
    is_terminal = sys.stdout.isatty()
    updates = 50 if is_terminal else 4
    steps_per_update = max(steps // updates, 1)
    if label and (step == steps or step % steps_per_update == 0):
        bar = "#" * (20 * step // steps)
        line = f"{label:<7}[{bar:<20}] step {step}/{steps}  loss {_recent_mean(losses):.3f}"
        end = "\r" if is_terminal and step < steps else "\n"
        print(line, end=end, flush=True)


def run(steps: int = STEPS) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_num_threads(1)  # The model is too small to gain from threads.
    with tempfile.TemporaryDirectory() as folder:
        dataset = noisy_stripes(Path(folder))
        print(f"Training on {len(dataset)} compressed pictures, on {device}.")
        # torch loads much of its code on first use, which must not count against the first run.
        train(dataset, 1, device, "")
        results = {"torch": train(dataset, steps, device, "torch")}
        with to_device_dataloader(device=device) as scope:
            results["shim"] = train(dataset, steps, device, "shim")
        with to_device_dataloader(device=device, cache=True):
            results["cached"] = train(dataset, steps, device, "cached")

    print(f"\n{'loader':<8}{'loss':>10}{'time':>10}{'waiting for data':>20}")
    for label, result in results.items():
        print(f"{label:<8}{result.loss:>10.6f}{result.seconds:>8.2f} s{result.waited:>18.2f} s")
    print("\nThe last run has cache=True. This is the report of the one before it:\n")
    print(scope.report())
