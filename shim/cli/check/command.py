"""Running the checks, and a short race against torch's loader."""

import multiprocessing
import time
import traceback
import warnings
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from shim import __version__
from shim.backends import registry
from shim.batches.walk import leaves
from shim.cli.check import checks
from shim.cli.check.workloads import Frames
from shim.integrations.adopt import adopt
from shim.options import Options

_RACE_SECONDS = 1.0
_WARM_UP_BATCHES = 8


def run() -> bool:
    """Print what holds on this machine's best device. Return whether everything does."""
    if "forkserver" in multiprocessing.get_all_start_methods():
        # Without the preload, each worker would import torch anew.
        multiprocessing.set_forkserver_preload(["shim"])
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)  # More threads would fight the workers for the cores.
    device = registry.current_device(Options())
    print(f"Checking shim {__version__} on {device}, against torch {torch.__version__}.\n")
    failures = 0
    for claim, check in checks.for_device(device):
        if not _run_check(claim, check, device):
            failures += 1
    if failures:
        print(f"\n{failures} of these did not hold.")
        return False
    print(f"\n{'Rows a second':<32}{'torch':>12}{'shim':>12}")
    frames = Frames()
    table = TensorDataset(torch.rand(200_000, 64), torch.arange(200_000))
    _race("images in memory, no workers", device, frames, 32, 0)
    _race("images in memory, 2 workers", device, frames, 32, 2)
    _race("a TensorDataset, no workers", device, table, 1024, 0)
    print("\nEverything held.")
    return True


def _run_check(claim: str, check: checks.Check, device: torch.device) -> bool:
    """Run one check, print its outcome, and return whether its claim holds."""
    try:
        check(device)
    except checks.Difference as difference:
        print(f"FAILED  {claim}: {difference}", flush=True)
        return False
    except Exception:
        print(f"FAILED  {claim}:\n{traceback.format_exc()}", flush=True)
        return False
    print(f"ok      {claim}", flush=True)
    return True


def _race(name: str, device: torch.device, dataset: Dataset[Any], size: int, workers: int) -> None:
    """Print how many rows a second each of the two loaders delivers, in batches of `size`."""

    def build(**arguments: Any) -> DataLoader[Any]:
        return DataLoader(
            dataset,
            batch_size=size,
            shuffle=True,
            num_workers=workers,
            persistent_workers=workers > 0,
            **arguments,
        )

    ours = _rate(adopt(build()), device)
    try:
        theirs = _rate(build(pin_memory=device.type == "cuda"), device)
    except RuntimeError as error:  # A container's /dev/shm may be too small for torch's workers.
        reason = str(error).splitlines()[0]
        print(f"{name:<32}{'failed':>12}{ours:>12,.0f}  ({reason})", flush=True)
        return
    print(f"{name:<32}{theirs:>12,.0f}{ours:>12,.0f}{ours / theirs:>8.1f}x", flush=True)


def _rate(loader: DataLoader[Any], device: torch.device) -> float:
    """Return how many rows a second `loader` brings to `device`.

    The clock starts once the batches that were made during start-up have been used.
    """
    batches = 0
    rows = 0
    started = float("inf")
    while True:
        for batch in loader:
            first, *_ = (part.to(device, non_blocking=True) for part in leaves(batch))
            seen = first.view(-1)[::1024].sum()  # This touches every page.
            batches += 1
            rows += len(first)
            if time.perf_counter() - started > _RACE_SECONDS:
                seen.item()  # This waits for the device.
                return rows / (time.perf_counter() - started)
            if batches == _WARM_UP_BATCHES:
                seen.item()
                rows = 0
                started = time.perf_counter()
