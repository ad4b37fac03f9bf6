"""The loaders that are compared."""

import dataclasses
import importlib.util
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader

import shim
from benchmarks.workloads import Workload, tensors

PEERS = ("torch", "torchdata", "spdl", "dali")


@dataclasses.dataclass(frozen=True)
class Contender:
    library: str  # One of PEERS, "shim", or "limit" for no loader at all.
    workers: int = 0
    pinned: bool = False
    auto: bool = False  # Ours alone. It starts from no workers.
    formatted: bool = False  # An Arrow dataset gets `with_format("torch")`.
    is_general: bool = False  # Ours, with no fast path.

    def __str__(self) -> str:
        if self.library == "limit":
            return "no loader (the limit)"
        if self.auto:
            return "shim, auto"
        extras = ", pinned" * self.pinned + ", format" * self.formatted
        return f"{self.library}, {self.workers} workers{extras}"

    @property
    def options(self) -> shim.Options:
        return shim.Options(
            num_workers="auto" if self.auto else None, fast_paths=not self.is_general
        )

    def dataset_of(self, workload: Workload) -> Any:
        dataset: Any = workload.dataset
        return dataset.with_format("torch") if self.formatted else dataset

    def loader(self, workload: Workload, device: torch.device, shuffle: bool) -> Iterable[Any]:
        if self.library == "dali" and workload.dali:
            return workload.dali(workload.batch_size, max(self.workers, 1))
        dataset = self.dataset_of(workload)
        arguments: dict[str, Any] = {
            "batch_size": workload.batch_size,
            "shuffle": shuffle,
            "collate_fn": workload.collate_fn,
            "num_workers": self.workers,
            "pin_memory": self.pinned,
        }
        if self.library == "spdl":
            from spdl.dataloader import get_pytorch_dataloader

            # SPDL is quickest out of order. Only the check of its batches needs them in order.
            spdl: Iterable[Any] = get_pytorch_dataloader(dataset, in_order=not shuffle, **arguments)
            return spdl
        arguments["persistent_workers"] = self.workers > 0
        if self.library == "torchdata":
            from torchdata.stateful_dataloader import StatefulDataLoader

            stateful: Iterable[Any] = StatefulDataLoader(dataset, **arguments)
            return stateful
        loader = DataLoader(dataset, **arguments)
        if self.library == "limit":
            return itertools.repeat([part.to(device) for part in tensors(next(iter(loader)))])
        if self.library == "shim":
            shim.adopt(
                loader,
                self.options,
                device=device,
                device_transform=workload.transform,
                **workload.options,
            )
        return loader


def missing_peers() -> list[str]:
    has_dali = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")
    found = {peer: has_dali if peer == "dali" else importlib.util.find_spec(peer) for peer in PEERS}
    return [peer for peer in PEERS if not found[peer]]


def contenders(
    workload: Workload, peers: list[str], counts: list[int], device: torch.device
) -> list[Contender]:
    pinning = (False, True) if device.type == "cuda" else (False,)
    formats = (False, True) if workload.is_arrow else (False,)
    peers = [peer for peer in peers if peer == "torch" or not workload.in_trainer]
    peers = [peer for peer in peers if peer != "dali" or workload.dali]
    found = [
        Contender(peer, count, pinned, formatted=formatted)
        for peer, count, pinned, formatted in itertools.product(peers, counts, pinning, formats)
        if peer not in missing_peers() and (count or peer != "spdl")
    ]
    if "torch" in peers:
        found += [Contender("torch", n) for n in workload.more_workers if n not in counts]
    found += [Contender("shim", count) for count in counts] + [Contender("shim", auto=True)]
    return [*found, Contender("limit")] if workload.has_limit else found
