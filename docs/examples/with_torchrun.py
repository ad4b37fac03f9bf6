"""Give each process its own share. Run: torchrun --nproc_per_node 2 with_torchrun.py"""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import shim

dist.init_process_group("gloo")
with shim.to_device_dataloader(partition=True, seed=0, last_batch="pad", backend="cpu"):
    loader = DataLoader(torch.arange(11), batch_size=4, shuffle=True)

count = sum(valid.sum() for _, valid in loader)
dist.all_reduce(count)
if dist.get_rank() == 0:
    print(int(count), "rows on", dist.get_world_size(), "ranks")
dist.destroy_process_group()
