"""Choosing a device, and the plain copy. torch's meta device stands in for an accelerator."""

import threading
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import shim
from shim.backends import base, registry
from shim.patches import torch_cuda
from tests.memory.test_transport import Record, encoding
from tests.support import Calls, Pair, eventually, flat, lists, make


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


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(registry, "_accelerator", lambda: "meta")


@pytest.mark.parametrize(
    ("arguments", "placement"), [({}, None), ({"device_placement": False}, None), ({}, [False])]
)
def test_accelerates_choice_of_device_wins(accelerator, arguments, placement):
    prepare = pytest.importorskip("accelerate").Accelerator(cpu=True, **arguments).prepare
    with shim.to_device_dataloader():
        loader = DataLoader(range(4))
        prepared = prepare(loader, device_placement=placement)
    assert [next(iter(each)).device.type for each in (loader, prepared)] == ["meta", "cpu"]


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightnings_choice_of_device_wins_in_every_loop(accelerator):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.demos.boring_classes import BoringModel

    class Model(BoringModel):
        def on_before_batch_transfer(self, batch, index):
            seen.add((self.trainer.state.stage, batch.device.type))
            return batch

    seen = set()
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, logger=False, enable_checkpointing=False
    )
    with shim.to_device_dataloader():
        for run in (trainer.fit, trainer.test, trainer.predict):
            run(Model())
        by_fabric = lightning.Fabric(accelerator="cpu").setup_dataloaders(DataLoader(range(2)))
    assert (len(seen), {kind for _, kind in seen}, flat(by_fabric)) == (5, {"cpu"}, [0, 1])


def test_a_gpu_that_is_listed_but_cannot_start_means_the_cpu(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(registry, "_accelerator", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.warns(UserWarning, match="cuda cannot start. The NVIDIA driver"):
        assert flat(make(range(2), pin_memory=True, options={"backend": None})) == [0, 1]


@pytest.mark.parametrize(
    ("local_rank", "current", "used", "expected"),
    [("2", 0, (), 2), ("2", 1, (1,), 1), ("2", 0, (0,), 0), ("2", 0, (0, 2), 2), ("4", 0, (), 0)],
)
def test_a_launched_process_that_has_chosen_no_gpu_gets_its_local_ranks(
    monkeypatch, local_rank, current, used, expected
):
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch_cuda, "has_context", used.__contains__)
    assert base.device_of("cuda", None) == torch.device("cuda", expected)


def test_on_mps_float64_stays_on_the_host(monkeypatch):
    to = torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: to(tensor, "meta"))
    batch = registry.placer_for(torch.device("mps"), False, False, None).send(
        [torch.ones(1), torch.ones(1).double()], None
    )
    assert [each.device.type for each in batch] == ["meta", "cpu"]


class Pinnable:
    threads: ClassVar = {}

    def __init__(self, index):
        self.index = index

    def pin_memory(self):
        self.threads[self.index] = threading.current_thread()
        return 6 // (self.index - 2)


def test_on_the_cpu_backend_the_batches_of_workers_are_pinned_while_the_loop_trains(accelerator):
    batches = iter(make(Calls(50, Pinnable), None, pin_memory=True, num_workers=1))
    assert [next(batches), next(batches)] == [-3, -6]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    for index in range(3, 49):
        assert next(batches) == 6 // (index - 2)
        if is_ahead := eventually(lambda following=index + 1: following in Pinnable.threads, 0.2):
            break
    assert is_ahead
    assert threading.current_thread() not in Pinnable.threads.values()
    batches.close()
    assert eventually(lambda: not Pinnable.threads[0].is_alive())


def test_batches_stay_on_the_host_where_asking_for_the_accelerator_raises(monkeypatch):
    def as_in_torch_2_6():
        raise RuntimeError("Cannot access accelerator device when none is available.")

    accelerator = SimpleNamespace(current_accelerator=as_in_torch_2_6)
    monkeypatch.setattr(torch, "accelerator", accelerator, raising=False)
    assert [batch.device.type for batch in make(range(4), 2)] == ["cpu", "cpu"]
