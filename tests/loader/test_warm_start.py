"""Persistent, seeded workers begin the next epoch early. See Note [Warm start]."""

import collections
import multiprocessing
import os
import signal

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

from tests.support import (
    START_METHODS,
    Calls,
    Noisy,
    assert_same,
    eventually,
    flat,
    make,
    rng_state,
)

KEPT = {"num_workers": 2, "persistent_workers": True}


class Logged(Noisy):
    """Each row also shows its epoch, and each load leaves a line in a file."""

    epoch = 0

    def __init__(self, length, log):
        super().__init__(length)
        self.log = log
        log.touch()

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        with self.log.open("a") as file:
            print(self.epoch, file=file)
        return super().__getitem__(index), int(self.epoch)

    def loads(self, epoch):
        return self.log.read_text().split().count(str(epoch))


def pair(folder, arguments=lambda dataset: {"shuffle": True}, **kept):
    """A loader with a warm start, and an inline one to compare it with."""
    datasets = Logged(20, folder / "kept"), Logged(20, folder / "inline")
    return [
        make(dataset, 2, options={"seed": 0}, **arguments(dataset), **workers)
        for dataset, workers in zip(datasets, (KEPT | kept, {}), strict=True)
    ]


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize(
    "arguments",
    [
        lambda dataset: {"shuffle": True},
        lambda dataset: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
        lambda dataset: {"sampler": DistributedSampler(dataset, 1, 0)},
    ],
)
def test_the_next_epochs_first_batches_are_made_early_and_once(tmp_path, arguments, method):
    loader, inline = pair(tmp_path, arguments, multiprocessing_context=method)
    before = rng_state()
    for epoch in range(3):
        assert_same(list(loader), list(inline))
        assert loader.state_dict() == inline.state_dict()
        assert eventually(lambda epoch=epoch: loader.dataset.loads(epoch + 1) == 8)
        assert loader.dataset.loads(epoch) == 20
    assert rng_state() == before


def test_they_are_thrown_away_if_another_epoch_or_position_is_asked_for(tmp_path):
    loader, inline = pair(tmp_path)
    list(inline)
    batches = iter(inline)
    next(batches)
    middle = inline.state_dict()
    for change in (
        lambda each: each.set_epoch(0),
        lambda each: each.load_state_dict(middle),
        lambda each: each.set_epoch(7),
        lambda each: each.set_epoch(7),
        lambda each: each.dataset.set_epoch(3),
        lambda each: setattr(each.dataset, "length", 12),
    ):
        change(loader)
        change(inline)
        assert_same(list(loader), list(inline))


def test_a_worker_that_dies_between_epochs_costs_no_batch(tmp_path):
    loader, inline = pair(tmp_path)
    others = set(multiprocessing.active_children())
    assert_same(list(loader), list(inline))
    os.kill((set(multiprocessing.active_children()) - others).pop().pid, signal.SIGKILL)
    with pytest.warns(match="restarted"):
        assert_same([list(loader), list(loader)], [list(inline), list(inline)])


class Scaled(Noisy):
    def __getitem__(self, index):
        return index * int(self.scale[0])


@pytest.mark.parametrize(
    "shared", [lambda: multiprocessing.Array("i", [1]), lambda: torch.ones(1).share_memory_()]
)
def test_a_dataset_that_is_steered_through_shared_memory_gets_no_head_start(shared):
    dataset = Scaled(12)
    dataset.scale = shared()
    loader = make(dataset, 2, options={"seed": 0}, **KEPT)
    for scale in range(1, 30):
        dataset.scale[0] = scale
        assert flat(loader) == [index * scale for index in range(12)]


@pytest.mark.fork
def test_shared_memory_in_a_closure_also_counts():
    scale = multiprocessing.Value("i", 1)
    loader = make(Calls(12, lambda index: index * scale.value), 2, options={"seed": 0}, **KEPT)
    for scale.value in range(1, 30):
        assert flat(loader) == [index * scale.value for index in range(12)]


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_batches_of_indices_may_be_refilled_or_reordered_in_place(kind):
    order = kind(range(12))
    batches = [order[start : start + 2] for start in range(0, 12, 2)]
    loader = make(Calls(99, int), batch_sampler=batches, options={"seed": 0}, **KEPT)
    for epoch in range(10):
        assert flat(loader) == flat(batches)
        if epoch % 2:
            batches.reverse()
        else:
            order += 1


def test_an_early_failure_is_tried_again_when_the_epoch_starts(tmp_path):
    def row(index):
        with (tmp_path / "calls").open("a") as file:
            print(file=file)
        if index == 0 and (tmp_path / "missing").exists():
            raise FileNotFoundError
        if index == 7:
            (tmp_path / "missing").touch()
        return index

    loader = make(Calls(8, row), options={"seed": 0}, num_workers=1, persistent_workers=True)
    assert flat(loader) == list(range(8))
    assert eventually(lambda: (tmp_path / "calls").read_text().count("\n") == 10)
    (tmp_path / "missing").unlink()
    assert flat(loader) == list(range(8))


def test_without_a_seed_nothing_is_loaded_early(tmp_path):
    loader = make(Logged(20, tmp_path / "log"), 2, **KEPT)
    list(loader)
    # The workers take tasks in order, so this epoch's would come after any early ones.
    loader.set_epoch(7)
    list(loader)
    assert collections.Counter(loader.dataset.log.read_text().split()) == {"0": 20, "7": 20}
