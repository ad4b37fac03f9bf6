"""The CUDA backend's bookkeeping, against a model of a stream whose copies happen late.

A copy reads its source only when something waits for it. So a block that went back to the pool too
soon shows as a wrong batch. This needs no GPU, and says nothing about real CUDA calls.
"""

import contextlib
import gc
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from shim.backends import registry
from tests.support import Calls, Filled, Noisy, draws, holds, make, seed_all
from tests.test_drop_in import LazySampler


class Model:
    def __init__(self):
        self.copies, self.done = [], 0
        self.locked, self.lock_threads, self.error = {}, set(), 0

    def run_until(self, count):
        for index in range(self.done, count):
            target, address, source = self.copies[index]
            assert source() is not None, "a copy's source was freed"
            assert address is None or self.is_locked(address), "a copy's source was unlocked"
            target.copy_(source())
        self.done = max(self.done, count)

    def is_locked(self, address):
        return any(start <= address < start + size for start, size in self.locked.items())

    def register(self, address, size, flags):
        self.lock_threads.add(threading.current_thread())
        if not self.error:
            self.locked[address] = size
        return self.error


@pytest.fixture
def model(monkeypatch):
    model, move = Model(), torch.Tensor.to

    class Event:
        def record(self, stream):
            self.count = len(model.copies)

        def query(self):
            return model.done >= self.count

        def synchronize(self):
            model.run_until(self.count)

    def to(tensor, *args, **arguments):
        if args != (torch.device("cuda", 0),):
            return move(tensor, *args, **arguments)
        address = tensor.data_ptr() if model.is_locked(tensor.data_ptr()) else None
        model.copies.append((torch.full_like(tensor, -1), address, weakref.ref(tensor)))
        return model.copies[-1][0]

    stream = SimpleNamespace(wait_stream=lambda other: None, wait_event=lambda event: None)
    runtime = SimpleNamespace(cudaHostRegister=model.register, cudaHostUnregister=model.locked.pop)
    replacements = {
        "Event": Event,
        "Stream": lambda device: stream,
        "current_stream": lambda device: stream,
        "stream": contextlib.nullcontext,
        "device": contextlib.nullcontext,
        "set_device": lambda device: None,
        "synchronize": lambda: model.run_until(len(model.copies)),
        "cudart": lambda: runtime,
    }
    for name, value in replacements.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(
        torch.Tensor, "is_pinned", lambda tensor: model.is_locked(tensor.data_ptr())
    )
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(registry, "current_device", lambda *options: torch.device("cuda", 0))
    yield model
    gc.collect()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("prefetch", [0, 2, 8])
def test_a_block_is_locked_once_and_reused_only_after_its_copy(model, workers, prefetch):
    loader = make(Filled(200, 1 << 16), 4, num_workers=workers, options={"prefetch": prefetch})
    assert holds(torch.cat(list(loader)), range(200))
    assert all(address is not None for _, address, _ in model.copies)
    assert 0 < len(model.locked) < 15
    assert threading.current_thread() not in model.lock_threads
    loader.close()
    assert model.locked == {}


def test_a_failed_lock_falls_back_to_staging_and_says_so(model):
    model.error = 1
    loader = make(Filled(40, 1 << 16), 4, num_workers=1)
    with pytest.warns(UserWarning, match=r"could not page-lock.*error 1") as caught:
        assert holds(torch.cat(list(loader)), range(40))
    assert len(caught) == 1
    assert loader.stats.path.endswith("-> cuda:0 (staged)")


@pytest.mark.parametrize("workers", [0, 2])
def test_copying_ahead_moves_no_draw(model, workers):
    def run(build):
        seed_all(0)
        loader = build(Noisy(40), 2, sampler=LazySampler(40), num_workers=workers)
        return [(batch.tolist(), noise) for batch, noise in [(each, draws()) for each in loader]]

    assert run(make) == run(DataLoader)


def test_copying_ahead_keeps_an_error_in_its_place(model):
    iterator = iter(make(Calls(8, lambda i: 8 // (i - 3)), num_workers=2, options={"prefetch": 4}))
    before = [next(iterator) for _ in range(3)]
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert torch.cat([*before, *iterator]).tolist() == [-3, -4, -8, 8, 4, 2, 2]
