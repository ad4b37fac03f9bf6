"""Prepare a loader in a scope, stop in the middle of an epoch, and resume."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import shim

accelerator = Accelerator()
with shim.to_device_dataloader(seed=0) as scope:
    loader, resumed = (
        accelerator.prepare(DataLoader(torch.arange(40), batch_size=4, shuffle=True))
        for _ in range(2)
    )

batches = iter(loader)
first = next(batches)
resumed.load_state_dict(loader.state_dict())
print(len(torch.cat([first, *resumed]).unique()), "distinct rows")
print(scope.report())
