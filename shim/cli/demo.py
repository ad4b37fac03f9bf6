"""Train a byte-level language model twice: with torch's loader, then in a scope."""

import sys
import sysconfig
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from shim.scopes.scope import to_device_dataloader

STEPS = 1000
_CONTEXT = 8  # The model sees this many bytes before the one that it predicts.
_WINDOW = 16  # One row asks for this many predictions.
_BATCH = 32


class Result(NamedTuple):
    """One training run's final loss, its duration, and the seconds that it waited for data."""

    loss: float
    seconds: float
    waited: float


class Windows(Dataset[dict[str, torch.Tensor]]):
    """Consecutive slices of a text, each with the bytes to predict."""

    def __init__(self, text: bytes) -> None:
        self._bytes = torch.frombuffer(bytearray(text), dtype=torch.uint8).long()

    def __len__(self) -> int:
        return (len(self._bytes) - _CONTEXT) // _WINDOW

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        start = index * _WINDOW
        end = start + _WINDOW + _CONTEXT
        return {
            "inputs": self._bytes[start : end - 1],
            "targets": self._bytes[start + _CONTEXT : end],
        }


def train(dataset: Windows, steps: int, device: torch.device, label: str) -> Result:
    """Train a new model. This is an ordinary training loop, which knows nothing of this library."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(256, 12),
        nn.Flatten(-2),
        nn.Linear(12 * _CONTEXT, 64),
        nn.ReLU(),
        nn.Linear(64, 256),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    loader = DataLoader(dataset, batch_size=_BATCH, shuffle=True, num_workers=2)

    losses: list[float] = []
    waited = 0.0
    started = time.perf_counter()
    asked = started
    while len(losses) < steps:
        for batch in loader:
            inputs = batch["inputs"].to(device)
            targets = batch["targets"].to(device)
            waited += time.perf_counter() - asked
            logits = model(inputs.unfold(1, _CONTEXT, 1))
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            losses.append(loss.item())
            _show_progress(label, losses, steps)
            if len(losses) == steps:
                break
            asked = time.perf_counter()
    return Result(_recent_mean(losses), time.perf_counter() - started, waited)


def _recent_mean(losses: list[float]) -> float:
    recent = losses[-100:]
    return sum(recent) / len(recent)


def _show_progress(label: str, losses: list[float], steps: int) -> None:
    step = len(losses)
    is_terminal = sys.stdout.isatty()
    updates = 50 if is_terminal else 4
    steps_per_update = max(steps // updates, 1)
    if step == steps or step % steps_per_update == 0:
        bar = "#" * (20 * step // steps)
        line = f"{label:<6}[{bar:<20}] step {step}/{steps}  loss {_recent_mean(losses):.3f}"
        end = "\r" if is_terminal and step < steps else "\n"
        print(line, end=end, flush=True)


def standard_library() -> Windows:
    """Return a dataset of the source code of Python's standard library."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(path.read_bytes() for path in sources)
    if len(text) < _BATCH * _WINDOW:
        sys.exit("The demo trains on the standard library's .py files, and this Python has none.")
    return Windows(text)


def run(steps: int = STEPS) -> None:
    dataset = standard_library()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # The model is too small to gain from threads, and they would fight the workers for the cores.
    torch.set_num_threads(1)
    megabytes = len(dataset) * _WINDOW / 1e6
    print(f"Training on {megabytes:.1f} MB of Python's standard library, on {device}.")

    # torch loads its optimizer code on first use, which must not count against the first run.
    warm_up_model = nn.Linear(1, 1).to(device)
    torch.optim.Adam(warm_up_model.parameters()).step()
    theirs = train(dataset, steps, device, "torch")
    with to_device_dataloader(device=device) as scope:
        ours = train(dataset, steps, device, "shim")

    print(f"\n{'loader':<8}{'loss':>10}{'time':>10}{'waiting for data':>20}")
    for label, result in (("torch", theirs), ("shim", ours)):
        print(f"{label:<8}{result.loss:>10.6f}{result.seconds:>8.2f} s{result.waited:>18.2f} s")
    print(f"\n{scope.report()}")
