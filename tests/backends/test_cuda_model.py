"""The CUDA backend's bookkeeping, against the model in cuda_model.py. This needs no GPU."""

import gc
import multiprocessing
import os
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from shim.backends import cuda_transfer
from shim.cli.check import checks
from shim.cli.check.workloads import WORKLOADS
from shim.engines.scheduler import Scheduler
from shim.memory.packing import SerializedBatch
from tests.backends.cuda_model import GPU
from tests.loader.test_drop_in import LazySampler
from tests.support import Calls, Filled, Noisy, assert_same, draws, holds, make, seed_all


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("prefetch", [0, 2, 8])
def test_a_block_is_locked_once_and_reused_only_after_its_copy(model, workers, prefetch):
    loader = make(Filled(200, 1 << 16), 4, num_workers=workers, options={"prefetch": prefetch})
    assert holds(torch.cat(list(loader)), range(200))
    assert all(address is not None for address in model.copies)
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
        return [
            (batch.cpu().tolist(), noise) for batch, noise in [(each, draws()) for each in loader]
        ]

    assert run(make) == run(DataLoader)


def test_copying_ahead_keeps_an_error_in_its_place(model):
    iterator = iter(make(Calls(8, lambda i: 8 // (i - 3)), num_workers=2, options={"prefetch": 4}))
    before = [next(iterator) for _ in range(3)]
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert torch.cat([*before, *iterator]).tolist() == [-3, -4, -8, 8, 4, 2, 2]


def test_a_slow_loop_reads_each_batch_after_its_copy_and_before_its_memory_is_reused(model):
    copies = [batch.clone() for batch in make(Filled(80, 1 << 14), 4, num_workers=2)]
    assert holds(torch.cat([copy.cpu() for copy in copies]), range(80))


def test_only_what_is_moved_is_delivered_from_a_locked_block(model):
    def collate(rows):
        shared = torch.stack(rows)
        return torch.stack(rows), torch.stack(rows).numpy(), shared, shared.numpy()

    for _, array, _, alias in make(Filled(16, 1 << 14), 4, num_workers=1, collate_fn=collate):
        assert not model.is_locked(array.ctypes.data)
        assert not model.is_locked(alias.ctypes.data)
    assert all(model.copies[::2])


class Boxed:
    def __init__(self, rows):
        self.rows = rows


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.fork
def test_a_registered_type_is_not_collated_into_a_locked_block(model, workers, monkeypatch):
    from torch.utils.data._utils import collate

    def join(boxes, collate_fn_map):
        return Boxed(collate.collate([box.rows for box in boxes], collate_fn_map=collate_fn_map))

    monkeypatch.setitem(collate.default_collate_fn_map, Boxed, join)
    batches = make(Calls(12, lambda i: Boxed(torch.zeros(1 << 18))), 4, num_workers=workers)
    assert [batch.rows.is_pinned() for batch in batches] == [False] * 3


def test_a_slice_pins_only_its_own_elements(model):
    corpus = torch.zeros(20, 100_000, dtype=torch.int64)
    list(make(Calls(3, lambda i: corpus[:, 35 * i : 35 * (i + 1)]), None))
    assert model.most_pinned == 20 * 35 * 8


@pytest.mark.parametrize("workers", [0, 2])
def test_growing_batches_never_make_the_host_wait_for_the_device(model, workers):
    sizes = [300_000 + 40_000 * step for step in range(30)]
    loader = make(Calls(30, lambda i: torch.ones(sizes[i])), num_workers=workers)
    assert [batch.cpu().sum() for batch in loader] == sizes
    assert (model.device_waits, len(model.locked) < 15) == (0, True)


def test_many_small_tensors_share_a_copy_and_keep_their_own_storages(model):
    rows = [{"ids": list(range(512)), "weights": [0.5] * 512}] * 8
    (batch,), (expected,) = make(rows, 8), DataLoader(rows, 8)
    assert_same({key: [each.cpu() for each in value] for key, value in batch.items()}, expected)
    assert len(model.copies) == 10
    assert len({each.untyped_storage().data_ptr() for each in batch["ids"]}) == 512


def test_a_worker_frees_no_batch_that_was_garbage_when_it_was_forked(model):
    freed_in = multiprocessing.Value("i", 0)
    loader = make(Calls(4, lambda index: gc.collect() * 0), num_workers=1)
    gc.disable()
    try:
        cycle = [next(iter(loader))]
        cycle.append(cycle)
        weakref.finalize(cycle[0], lambda: setattr(freed_in, "value", os.getpid()))
        del cycle
        list(loader)
    finally:
        gc.enable()
    assert freed_in.value == 0


def test_a_tensor_on_another_device_stays_there(model):
    rows = Calls(3, lambda index: (torch.empty(2, device="meta"), torch.ones(2)))
    assert [(there.is_meta, here.is_cuda) for there, here in make(rows, None)] == [(True, True)] * 3


def test_the_last_batch_is_let_go_when_the_epoch_ends(model):
    loader = make(Filled(8, 16), 4)
    batches = [weakref.ref(batch) for batch in loader]
    assert [batch() for batch in batches] == [None, None]


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(cuda_transfer, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    return now


def spoil_copies(model, monkeypatch, after):
    """Our asynchronous copies go wrong, as they would from a lock that the driver had lost."""
    upload = model.upload

    def faulty(source, non_blocking):
        is_wrong = non_blocking and len(model.copies) >= after
        return upload(torch.zeros_like(source) if is_wrong else source, non_blocking)

    monkeypatch.setattr(model, "upload", faulty)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{}, {"device_transform": lambda batch: batch.clone()}])
def test_a_wrong_transfer_is_mended_and_not_used_again(model, monkeypatch, workers, options):
    spoil_copies(model, monkeypatch, after=0)
    loader = make(Filled(40, 1 << 14), 4, num_workers=workers, options=options)
    with pytest.warns(UserWarning, match="changed on its way to the GPU") as caught:
        assert all(holds(torch.cat(list(loader)), range(40)) for _ in range(2))
    assert len(caught) == 1
    assert loader.stats.path.endswith("(plain copies, after a failed audit)")


def test_a_fault_that_begins_late_is_found_and_its_batches_are_counted(model, monkeypatch, clock):
    spoil_copies(model, monkeypatch, after=5)
    seen = []

    def read():
        for batch in make(range(1, 21), 1):
            seen.append(batch.item())
            clock[0] += 0.125

    with pytest.warns(UserWarning, match="The 7 before it were not checked"):
        read()
    assert seen == [*range(1, 6), *[0] * 5, *range(11, 21)]


@pytest.mark.filterwarnings("error")
def test_the_audit_takes_no_right_copy_for_a_wrong_one(model):
    table = torch.arange(12.0).reshape(3, 4)
    tensors = [
        *(torch.tensor(float("nan")), torch.empty(0, 2), torch.tensor([True]), table.bfloat16()),
        *(table.T, table[:1, 1], table[:, ::2], table[0].expand(2, 4), torch.tensor([1j]).conj()),
    ]
    loader = make([0], None, collate_fn=lambda _: tensors)
    assert len(list(loader)) == 1
    assert loader.stats.path.endswith("cuda:0")


@pytest.fixture
def idle(monkeypatch):
    """The model is always behind the loop, and cannot multiply matrices."""
    monkeypatch.setattr(checks, "keep_busy", lambda device: None)
    monkeypatch.setattr(checks, "EPOCHS", 2)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_check_commands_batches_are_torchs(model, idle, name, workers):
    checks.same_batches(name, workers, GPU)
    assert model.copies


@pytest.mark.parametrize("name", [name for name in WORKLOADS if " move" in name])
@pytest.mark.fork
def test_the_check_command_notices_a_batch_that_is_left_in_a_locked_block(
    model, idle, name, monkeypatch
):
    monkeypatch.setattr(SerializedBatch, "for_a_locked_block", lambda self, parts, batch: parts)
    # An object's own copy has ended by delivery, so a worker must refill its block before that.
    delivered = Scheduler.delivered

    def wait_for_the_workers(scheduler):
        delivered(scheduler)
        while scheduler.num_workers and not all(each.result for each in scheduler.pending):
            scheduler.engine.poll(0.01, next(each for each in scheduler.pending if not each.result))

    monkeypatch.setattr(Scheduler, "delivered", wait_for_the_workers)
    with pytest.raises(checks.Difference, match="differs from torch's"):
        checks.same_batches(name, 2, GPU)


def test_the_check_commands_other_claims_hold(model, idle):
    checks.lean_transfers(GPU)
    checks.no_waiting(GPU)
    assert (model.device_waits, model.most_pinned < 1 << 23) == (0, True)
