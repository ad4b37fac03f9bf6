"""The IPU backend, against a stand-in for poptorch."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

import shim
from tests.loader.test_loader import Doubling
from tests.support import Noisy, flat, lists


@pytest.fixture
def poptorch(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "stand_in")
    yield importlib.import_module("poptorch")
    for name in ("poptorch", "shim.integrations.poptorch_loader"):
        sys.modules.pop(name, None)


def test_the_familiar_decorator_takes_poptorch_options_from_the_trainer(poptorch):
    class Trainer:
        opts = poptorch.Options().deviceIterations(5).replicationFactor(2)
        eval_opts = poptorch.Options().deviceIterations(3)
        args = SimpleNamespace(seed=7, dataloader_mode=poptorch.DataLoaderMode.Async)

        def build(self):
            return DataLoader(range(103), 2, False, None, None, 1)

        train = shim.to_poptorch_dataloader(for_training=True)(build)
        evaluate = shim.to_poptorch_dataloader()(build)

    training, evaluation = Trainer().train(), Trainer().evaluate()
    assert all(isinstance(training, c) for c in (poptorch.DataLoader, shim.DeviceDataLoader))
    assert (training.mode, training.num_workers, training.options.random_seed) == (1, 1, 7)
    assert (training.combinedBatchSize, training.combined_batch_size, len(training)) == (20, 20, 5)
    assert flat(list(training)) == list(range(100))  # Kept batches outlive the ring buffer.
    assert [len(batch) for batch in evaluation] == [6] * 17 + [1]
    assert not Trainer.opts.frozen
    with pytest.raises(ValueError, match="only mode='sync'"):
        training.state_dict()


def test_our_options_become_poptorchs_and_apply_once(poptorch):
    share = {"partition": True, "process_id": 1, "num_processes": 2}
    with shim.to_device_dataloader(backend="ipu", gradient_accumulation=2, **share) as scope:
        loader = Doubling(range(16))
    assert lists(loader) == [[16, 18, 20, 22], [24, 26, 28, 30]]
    assert isinstance(loader, Doubling)
    assert scope.loaders == [loader]


def test_workers_are_seeded_and_a_sync_loader_pads_and_resumes(poptorch):
    def build(workers):
        loader = DataLoader(Noisy(10), 4, True, num_workers=workers)
        return shim.adopt(loader, backend="ipu", seed=0, last_batch="pad")

    first, second = build(0), build(2)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    for (rows, mask), (same_rows, _) in zip(batches, second, strict=True):
        assert torch.equal(rows, same_rows)
        assert len(rows) == len(mask) == 4


def test_the_processs_backend_applies_and_a_callers_order_is_kept(poptorch):
    with shim.backend("ipu"), shim.to_device_dataloader():
        sampled = DataLoader(range(9), 2, sampler=[8, 1, 3])
        batched = DataLoader(range(9), batch_sampler=[[4], [2, 7]])
    assert isinstance(sampled, poptorch.DataLoader)
    assert (lists(sampled), lists(batched)) == ([[8, 1], [3]], [[4], [2, 7]])


def test_a_loader_that_is_poptorchs_own_is_left_alone(poptorch):
    with shim.to_device_dataloader(device_iterations=4), pytest.warns(match="its own options"):
        loader = poptorch.DataLoader(poptorch.Options().deviceIterations(4), range(32), 2)
    assert len(loader) == 4


def test_a_failed_conversion_leaves_the_loader_as_it_was(poptorch):
    loader = DataLoader(range(4), 2)
    with pytest.raises(TypeError, match=r"not a poptorch\.Options"):
        shim.adopt(loader, backend="ipu", vendor="fast")
    assert (type(loader), lists(loader)) == (DataLoader, [[0, 1], [2, 3]])
