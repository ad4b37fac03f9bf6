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
_CONTEXT = 8  # Bytes that the model sees before the one that it predicts.
_WINDOW = 16  # Predictions in one row.
_BATCH = 32


class Result(NamedTuple):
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
        start, end = index * _WINDOW, (index + 1) * _WINDOW + _CONTEXT
        return {
            "inputs": self._bytes[start : end - 1],
            "targets": self._bytes[start + _CONTEXT : end],
        }


def train(dataset: Windows, steps: int, device: torch.device, label: str) -> Result:
    """An ordinary training function. It knows nothing of this library."""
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
    started = asked = time.perf_counter()
    while len(losses) < steps:
        for batch in loader:
            inputs, targets = batch["inputs"].to(device), batch["targets"].to(device)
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
    return Result(_recent(losses), time.perf_counter() - started, waited)


def _recent(losses: list[float]) -> float:
    return sum(losses[-100:]) / len(losses[-100:])


def _show_progress(label: str, losses: list[float], steps: int) -> None:
    step, live = len(losses), sys.stdout.isatty()
    if step == steps or step % max(steps // (50 if live else 4), 1) == 0:
        bar = "#" * (20 * step // steps)
        line = f"{label:<6}[{bar:<20}] step {step}/{steps}  loss {_recent(losses):.3f}"
        print(line, end="\r" if live and step < steps else "\n", flush=True)


def standard_library() -> Windows:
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
    torch.optim.Adam(nn.Linear(1, 1).to(device).parameters()).step()
    theirs = train(dataset, steps, device, "torch")
    with to_device_dataloader(device=device) as scope:
        ours = train(dataset, steps, device, "shim")

    print(f"\n{'loader':<8}{'loss':>10}{'time':>10}{'waiting for data':>20}")
    for label, result in (("torch", theirs), ("shim", ours)):
        print(f"{label:<8}{result.loss:>10.6f}{result.seconds:>8.2f} s{result.waited:>18.2f} s")
    print(f"\n{scope.report()}")
