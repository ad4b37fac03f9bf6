"""Decorate Lightning's loader hooks. Its checkpoints then hold the loader's position."""

import lightning as L
import torch
from torch.utils.data import DataLoader

import shim


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    @shim.to_device_dataloader(for_training=True, seed=0, backend="cpu")
    def train_dataloader(self):
        return DataLoader(torch.ones(66, 8), batch_size=8, shuffle=True)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = L.Trainer(max_epochs=2, accelerator="cpu", logger=False, enable_checkpointing=False)
trainer.fit(Model())
print(trainer.train_dataloader.stats.rows, "rows")
