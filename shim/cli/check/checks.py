"""The checks. Each raises `Difference` if something does not hold on its device."""

import functools
import itertools
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from shim.backends import mps
from shim.batches.walk import leaves, map_leaves
from shim.cli.check import workloads
from shim.cli.check.workloads import WORKLOADS, Holder, Rows
from shim.errors import ShimError
from shim.integrations.adopt import adopt
from shim.scopes.scope import to_device_dataloader

Check = Callable[[torch.device], None]
EPOCHS = 3
TRAINING_STEPS = 300


class Difference(ShimError, AssertionError):
    """Something that a check expects does not hold."""


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Difference(otherwise)


def _loss_after_training(device: torch.device) -> float:
    """Fit a small model in an ordinary loop, and return its mean loss."""
    torch.manual_seed(0)
    inputs = torch.randn(TRAINING_STEPS * 32, 256)
    dataset = TensorDataset(inputs, inputs[:, :8].argmax(1))
    model = nn.Sequential(nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 8)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    total = torch.zeros((), device=device)
    for rows, classes in DataLoader(dataset, 32, shuffle=True, num_workers=2):
        loss = nn.functional.cross_entropy(model(rows.to(device)), classes.to(device))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        total += loss.detach()
    return total.item() / TRAINING_STEPS


def training(device: torch.device) -> None:
    """Check that a model reaches the same loss with both loaders."""
    theirs = _loss_after_training(device)
    with to_device_dataloader(strict=True):
        ours = _loss_after_training(device)
    # An accelerator may add gradients up in any order.
    tolerance = 0 if device.type == "cpu" else 1e-3
    _require(math.isclose(ours, theirs, rel_tol=tolerance), f"the loss is {ours}, not {theirs}")


def keep_busy(device: torch.device) -> None:
    """Queue some milliseconds of work, so that the device runs behind the loop."""
    size = 128 if device.type == "cpu" else 4096
    work = torch.zeros(size, size, device=device)
    torch.mm(work, work)


def _loader(name: str, workers: int, **arguments: Any) -> DataLoader[Any]:
    """Return a plain torch loader that shuffles the workload of that name."""
    workload = WORKLOADS[name]
    # Starting new workers in each epoch is the harder test, but it takes too long unless they fork.
    is_forked = torch.multiprocessing.get_start_method() == "fork"
    rows = Rows(workload.row)
    generator = None if workload.draws else torch.Generator()
    return DataLoader(
        rows,
        workloads.BATCH_SIZE,
        sampler=RandomSampler(rows, generator=generator),
        num_workers=workers,
        collate_fn=workload.collate_fn,
        persistent_workers=bool(workers) and not is_forked,
        **arguments,
    )


def _as_the_device_sees_it(device: torch.device, leaf: object) -> object:
    """Use a part of a batch as a training loop would, without waiting for the device.

    For a part that holds a tensor, return its type, and the tensor's strides and values as the
    device sees them.
    """
    tensor = leaf.tensor if isinstance(leaf, Holder) else leaf
    if isinstance(tensor, np.ndarray):
        tensor = torch.from_numpy(tensor)
    if not isinstance(tensor, torch.Tensor):
        return leaf
    stays_on_host = device.type == "mps" and tensor.dtype in mps.STAY_ON_HOST
    moved = tensor if stays_on_host else tensor.to(device, non_blocking=True)
    return type(leaf), moved.stride(), moved.clone()


def _run_epochs(loader: DataLoader[Any], device: torch.device) -> list[Any]:
    """Read several epochs while the device is kept busy. Return what it saw of each batch."""
    torch.manual_seed(0)
    seen = []
    for _ in range(EPOCHS):
        for batch in loader:
            keep_busy(device)
            seen.append(map_leaves(functools.partial(_as_the_device_sees_it, device), batch))
        # Leave the last batch in a reference cycle, so that the next epoch's workers inherit it as
        # garbage.
        cycle: list[Any] = [batch]
        cycle.append(cycle)
        del cycle, batch
    return seen


def same_batches(name: str, workers: int, device: torch.device) -> None:
    """Check that both loaders give the same batches for one workload."""
    ours = adopt(_loader(name, workers), max_restarts=0, strict=True)
    # torch's workers take a descriptor and some of /dev/shm for each tensor, which may run out. So
    # torch's loader gets workers only if the batches depend on them, through random draws.
    their_workers = workers if WORKLOADS[name].draws else 0
    theirs = _loader(name, their_workers)
    pairs = itertools.zip_longest(_run_epochs(ours, device), _run_epochs(theirs, device))
    for number, (got, expected) in enumerate(pairs):
        parts = itertools.zip_longest(leaves(got), leaves(expected))
        is_same = type(got) is type(expected) and all(itertools.starmap(_is_same, parts))
        _require(is_same, f"batch {number} differs from torch's")


def _is_same(got: object, expected: object) -> bool:
    if not (isinstance(got, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return type(got) is type(expected) and bool(got == expected)
    return got.dtype == expected.dtype and torch.equal(got.cpu(), expected.cpu())


def arrival(device: torch.device) -> None:
    """Check that batches arrive on the device, and that the pool could be page-locked."""
    loader: Any = adopt(_loader("images", 2))
    devices = {images.device for images, _ in loader}
    _require(devices == {device}, f"batches arrive on {devices}")
    _require("staged" not in loader.stats.path, "the pool could not be page-locked")


def host_batches(device: torch.device) -> None:
    """Check that `backend="cpu"` keeps batches on the host, and pins them if that is asked for."""
    pins = device.type in ("cuda", "xpu")
    for images, _ in adopt(_loader("images", 2, pin_memory=pins), backend="cpu"):
        _require(images.is_cpu, f"a batch is on {images.device}")
        if pins:
            _require(images.is_pinned(), "pin_memory=True has not pinned a batch")


def pool_in_memory(device: torch.device) -> None:
    """Check that the pool is a memfd, and not a temporary file."""
    loader = adopt(_loader("images", 1))
    for _ in itertools.islice(loader, 2):
        maps = Path("/proc/self/maps").read_text()
        _require("memfd:dataloader-shim" in maps, "the pool is a file, or there is none")


class _Transfers(TorchFunctionMode):
    """Counts the copies to a device, and records the size of the largest storage that is pinned."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.copies = 0
        self.most_pinned = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        result = func(*args, **kwargs)
        # A copy back to the CPU belongs to an audit, and is not counted.
        if func is torch.Tensor.to and "cpu" not in args[1:]:
            self.copies += 1
        if func is torch.Tensor.pin_memory:
            self.most_pinned = max(self.most_pinned, result.untyped_storage().nbytes())
        return result


def lean_transfers(device: torch.device) -> None:
    """Check that small tensors share a copy, and that a slice does not pin its whole storage."""
    corpus = torch.zeros(20, 100_000, dtype=torch.int64)
    with _Transfers() as transfers:
        next(iter(adopt(_loader("1,024 small tensors", 0))))
        next(iter(adopt(DataLoader(Rows(lambda index: corpus[:, :35]), None))))
    _require(transfers.copies < 20, f"two batches took {transfers.copies} copies")
    _require(transfers.most_pinned < 1 << 20, f"a slice pinned {transfers.most_pinned:,} bytes")


def no_waiting(device: torch.device) -> None:
    """Check that batches of growing size never make the host wait for the whole device."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in adopt(_loader("sizes that vary", 2)):
            keep_busy(device)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _default_device_under(**variables: str) -> str:
    """Return the default device of a new process that has these environment variables.

    If the process prints no device, return the last line of its error.
    """
    source = "import shim; print(next(iter(shim.DeviceDataLoader([1]))).device)"
    command = [sys.executable, "-c", source]
    environment = os.environ | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    _, _, last_error_line = done.stderr.strip().rpartition("\n")
    return done.stdout.strip() or last_error_line


def default_gpu(device: torch.device) -> None:
    """Check that a process gets the GPU of its local rank, or the CPU if it can use no GPU."""
    last = torch.cuda.device_count() - 1
    found = _default_device_under(LOCAL_RANK=str(last))
    _require(found == f"cuda:{last}", f"local rank {last} gets {found}")
    found = _default_device_under(CUDA_VISIBLE_DEVICES="")
    _require(found == "cpu", f"a process that can use no GPU gets {found}")


def for_device(device: torch.device) -> Iterator[tuple[str, Check]]:
    """Yield each claim that should hold on `device`, with the check that tests it."""
    yield "training a small model gives torch's loss", training
    for name, workers in itertools.product(WORKLOADS, (0, 2)):
        yield (
            f"torch's batches: {name}, {workers} workers",
            functools.partial(same_batches, name, workers),
        )
    yield "batches arrive on the device", arrival
    yield "backend='cpu' keeps them on the host", host_batches
    if sys.platform == "linux":
        yield "the pool is in memory", pool_in_memory
    if device.type == "cuda":
        yield "small tensors share a copy, and a slice pins only itself", lean_transfers
        yield "growing batches never wait for the device", no_waiting
        yield "a launched process gets its local rank's GPU, or the CPU", default_gpu
