"""Choosing a device, and the plain copy. torch's meta device stands in for an accelerator."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import shim
from tests.engine.test_transport import Record, encoding
from tests.support import Pair, lists, make


class Graph:
    def __init__(self):
        self.nodes = torch.zeros(2)

    def to(self, device):
        self.nodes = self.nodes.to(device)


def assorted(_):
    tensor = torch.ones(5000)
    packed = pack_sequence([torch.ones(2)])
    return {"a": Pair(tensor, Record(tensor, "r")), "b": [Graph(), encoding(3), packed, np.ones(2)]}


def check_assorted(batch, kind):
    graph, encoded, packed, array = batch["b"]
    moved = [
        batch["a"].left,
        batch["a"].right.values,
        graph.nodes,
        encoded["input_ids"],
        packed.data,
    ]
    assert [tensor.device.type for tensor in moved] == [kind] * 5
    assert (packed.batch_sizes.device.type, batch["a"].right.name) == ("cpu", "r")
    assert array.tolist() == [1, 1]


@pytest.mark.parametrize("workers", [0, 1])
def test_every_tensor_moves_and_everything_else_stays(workers):
    assorted(0)
    options = {"backend": None, "device": "meta"}
    loader = make(range(12), num_workers=workers, collate_fn=assorted, options=options)
    for batch in loader:
        check_assorted(batch, "meta")
    assert (loader.stats.batches, loader.stats.path.endswith("meta")) == (12, True)


@pytest.mark.parametrize("workers", [0, 1])
def test_device_transform_gets_each_batch_with_its_mask(workers):
    options = {"last_batch": "pad", "device_transform": lambda batch: batch[0] * batch[1]}
    assert lists(make(range(5), 3, num_workers=workers, options=options)) == [[0, 1, 2], [3, 4, 0]]


def test_an_error_in_device_transform_costs_one_batch():
    iterator = iter(make([1, 0, 2], None, options={"device_transform": lambda x: 2 // x}))
    assert next(iterator) == 2
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert list(iterator) == [1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("fields", [{"backend": "gpu"}, {"backend": "CUDA"}, {"device": "cuda:0"}])
def test_asking_for_a_missing_gpu_raises_at_once(fields):
    attempts = [
        lambda: shim.to_device_dataloader(**fields),
        lambda: shim.adopt(torch.utils.data.DataLoader([1]), **fields),
        lambda: shim.DeviceDataLoader([1], options=shim.Options(**fields)),
    ]
    for attempt in attempts:
        with pytest.raises(RuntimeError, match=r"needs a CUDA device.*Use backend='cpu'"):
            attempt()


def test_a_device_must_belong_to_the_backend():
    with pytest.raises(ValueError, match="not a device of backend='cpu'"):
        shim.to_device_dataloader(backend="cpu", device="meta")
    with pytest.raises(RuntimeError, match="needs an accelerator"):
        shim.to_device_dataloader(backend="cpu", device=1)
