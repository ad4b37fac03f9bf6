"""Workers that the option `persistent_workers` keeps, and edits to the dataset."""

import os

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import shim
from tests.support import Noisy, flat, make

KEPT = {"persistent_workers": True}


class Settings:
    def __init__(self):
        self.mosaic = 1
        self.steps = [abs]
        self.labels = np.zeros(100_000, int)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.mosaic + len(self.steps) + int(self.labels[index])


class Collator:
    offset = 0

    def __call__(self, rows):
        return torch.tensor(rows) + self.offset, os.getpid()


def epoch(loader):
    ((rows, pid),) = loader
    return rows.tolist(), pid


@pytest.mark.parametrize(
    "edit",
    [
        "loader.dataset.mosaic = 0",
        "loader.dataset.steps.clear()",
        "loader.dataset.labels[1] = 7",
        "loader.collate_fn.offset = 3",
        "loader.collate_fn = Collator(); loader.collate_fn.offset = 3",
    ],
)
def test_they_restart_after_an_edit_and_only_then(edit):
    loader = make(Settings(), 2, num_workers=1, collate_fn=Collator(), options=KEPT)
    before = epoch(loader)
    assert epoch(loader) == before
    exec(edit)
    after = epoch(loader)
    assert after[0] == epoch(DataLoader(loader.dataset, 2, collate_fn=loader.collate_fn))[0]
    assert after[0] != before[0]
    assert epoch(loader) == after
    assert "the workers were restarted, since" in loader.report()


def test_workers_that_the_caller_made_persistent_keep_their_copy():
    loader = make(Settings(), 2, num_workers=1, persistent_workers=True, options=KEPT)
    before = flat(loader)
    loader.dataset.mosaic = 0
    assert flat(loader) == before


def test_restarted_workers_do_not_repeat_their_draws():
    loader = make(Noisy(2), 2, num_workers=1, options=KEPT)
    before = flat(loader)
    loader.dataset.edited = True
    assert flat(loader) != before
    assert "restarted" in loader.report()


def test_a_loader_that_accelerate_has_rebuilt_sees_the_edit():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    with shim.to_device_dataloader(**KEPT):
        loader = accelerator.prepare(DataLoader(dataset := Settings(), 2, num_workers=1))
    assert flat(loader) == [2, 2]
    dataset.mosaic = 0
    assert flat(loader) == [1, 1]
