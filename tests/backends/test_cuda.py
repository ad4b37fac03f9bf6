"""The CUDA backend on a real GPU."""

import os

import pytest
import torch
from torch.utils.data import DataLoader

import shim
from shim.backends.cuda import CudaPageLock
from shim.cli.check import checks
from tests.backends.test_placement import assorted, check_assorted
from tests.support import Filled, Noisy, draws, holds, make, seed_all

pytestmark = pytest.mark.cuda
GPU = {"backend": "gpu"}


def keep_busy():
    work = torch.ones(4096, 4096, device="cuda")
    for _ in range(4):
        work = work @ work


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_and_draws_equal_torchs(workers):
    def run(loader):
        seed_all(0)
        return [(batch.tolist(), draws()) for _ in range(2) for batch in loader]

    ours = make(Noisy(30), 4, True, num_workers=workers, options={"backend": None})
    assert run(ours) == run(DataLoader(Noisy(30), 4, True, num_workers=workers))
    assert next(iter(ours)).is_cuda


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("prefetch", [0, 2, 8])
def test_a_slow_consumer_never_sees_a_reused_buffer(workers, prefetch):
    loader = make(
        Filled(240, 1 << 19), 4, num_workers=workers, options=GPU | {"prefetch": prefetch}
    )
    copies = []
    for batch in loader:
        keep_busy()
        copies.append(batch[:, ::1000].clone())
    assert holds(torch.cat(copies).cpu(), range(240))
    assert "staged" not in loader.stats.path


def test_a_slow_transform_runs_on_the_copy_stream_and_is_waited_for():
    def transform(batch):
        assert torch.cuda.current_stream() != torch.cuda.default_stream()
        keep_busy()
        return batch + 1

    loader = make(
        Filled(80, 1 << 18), 4, num_workers=2, options=GPU | {"device_transform": transform}
    )
    assert holds(torch.cat([batch - 1 for batch in loader]).cpu(), range(80))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("error:.*on its way to the GPU")
def test_a_prefetcher_may_read_a_batch_on_its_own_stream(workers):
    stream, seen = torch.cuda.Stream(), []
    batches = iter(make(Filled(240, 1 << 19), 4, num_workers=workers, options=GPU))
    for _ in range(60):
        batch = next(batches)
        with torch.cuda.stream(stream):
            seen.append(batch[:, ::1000].clone())
            keep_busy()
            seen[-1] = torch.where(seen[-1] == batch[:, ::1000], seen[-1], -1)
        del batch
        torch.cuda.current_stream().wait_stream(stream)
    assert holds(torch.cat(seen).cpu(), range(240))


def test_a_seed_covers_the_transforms_draws_on_the_device():
    def run(workers):
        options = GPU | {"seed": 0, "device_transform": torch.rand_like}
        return torch.cat(list(make(torch.zeros(16), 4, num_workers=workers, options=options)))

    before = torch.cuda.get_rng_state()
    assert torch.equal(run(0), run(2))
    assert len(run(0).unique()) == 16
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("workers", [0, 1])
def test_every_kind_of_batch_moves(workers):
    batches = list(make(range(6), num_workers=workers, collate_fn=assorted, options=GPU))
    assert len(batches) == 6
    for batch in batches:
        check_assorted(batch, "cuda")


def test_a_failed_page_lock_is_harmless(monkeypatch):
    register = CudaPageLock._register  # noqa: SLF001
    monkeypatch.setattr(
        CudaPageLock, "_register", lambda self, address, size: register(self, 0, size)
    )
    loader = make(Filled(40, 1 << 18), 4, num_workers=1, options=GPU)
    with pytest.warns(UserWarning, match="staged"):
        assert holds(torch.cat([batch + 0 for batch in loader]).cpu(), range(40))
    assert "staged" in loader.stats.path


def test_pin_memory_is_honoured_on_the_cpu_backend():
    assert next(iter(make(range(4), 2, pin_memory=True, num_workers=1))).is_pinned()


CHECKS = dict(checks.for_device(torch.device("cuda")))


@pytest.mark.parametrize("claim", CHECKS)
def test_each_claim_of_the_check_command_holds(claim):
    CHECKS[claim](torch.device("cuda", torch.cuda.current_device()))


def test_a_frameworks_choice_of_the_cpu_wins():
    accelerate, lightning = map(pytest.importorskip, ("accelerate", "lightning"))
    with shim.to_device_dataloader():
        unplaced = accelerate.data_loader.prepare_data_loader(DataLoader(range(4)))
        on_the_cpu = lightning.Fabric(accelerator="cpu").setup_dataloaders(DataLoader(range(4)))
    assert [next(iter(each)).is_cpu for each in (unplaced, on_the_cpu)] == [True, True]
    assert on_the_cpu.stats.path.endswith("cpu")


def test_a_python_without_memfd_still_locks_its_pool(monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    checks.arrival(torch.device("cuda", torch.cuda.current_device()))
