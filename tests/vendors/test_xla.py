"""The XLA backend on the real torch_xla. `make test-vendors` runs this."""

import threading

import pytest
import torch

import shim
from tests.support import Calls, Filled, Pair, holds, make

torch_xla = pytest.importorskip("torch_xla")
metrics = pytest.importorskip("torch_xla.debug.metrics")
XLA = {"backend": "xla"}
either = pytest.mark.parametrize("workers", [0, 2])


@pytest.mark.parametrize(
    ("policy", "width", "compiles"), [("keep", 3, 2), ("drop", 4, 1), ("pad", 5, 1)]
)
def test_35_rows_in_batches_of_8_compile_once_unless_the_short_one_is_kept(policy, width, compiles):
    loader = make(
        Calls(35, lambda i: {"x": torch.ones(width)}), 8, options=XLA | {"last_batch": policy}
    )
    totals = []
    metrics.clear_all()
    for _ in range(2):
        for batch in loader:
            rows = batch["x"].sum(1)
            totals.append((rows * batch["valid_rows"] if policy == "pad" else rows).sum())
    assert metrics.counter_value("UncachedCompile") == compiles
    assert sum(total.item() for total in totals) == 2 * width * (32 if policy == "drop" else 35)


@either
def test_container_types_survive_and_kept_batches_stay_right(workers):
    def collate(rows):
        return Pair((torch.stack(rows), "text"), {"n": len(rows)})

    batches = list(
        make(Filled(120, 70_000), 4, num_workers=workers, collate_fn=collate, options=XLA)
    )
    assert {(type(b), type(b.left), b.left[1], b.right["n"]) for b in batches} == {
        (Pair, tuple, "text", 4)
    }
    assert {batch.left[0].device.type for batch in batches} == {"xla"}
    assert holds(torch.cat([batch.left[0].cpu() for batch in batches]), range(120))


@either
def test_a_datasets_exception_reaches_the_caller_who_may_go_on(workers):
    batches = iter(make(Calls(5, lambda i: 12 // (i - 2)), num_workers=workers, options=XLA))
    first = [next(batches), next(batches)]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert [batch.item() for batch in [*first, *batches]] == [-6, -12, 12, 6]


@either
def test_break_leaves_no_thread(workers):
    before, loader = threading.active_count(), make(range(99), num_workers=workers, options=XLA)
    for _ in loader:
        assert threading.active_count() > before
        break
    assert threading.active_count() == before


def test_two_iterators_a_transform_and_batches_without_tensors():
    loader = make(range(6), 2, options=XLA | {"device_transform": lambda batch: batch * 2})
    assert [(a + b).tolist() for a, b in zip(loader, loader, strict=True)] == [
        [0, 4],
        [8, 12],
        [16, 20],
    ]
    assert list(make(["a", "b"], None, options=XLA)) == ["a", "b"]


def test_the_processs_backend_and_closures():
    seen = []
    with shim.backend("xla") as backend:
        loader = shim.DeviceDataLoader(range(4), 2, options=shim.Options(vendor={"batchdim": 0}))
        for batch in shim.DataExecutor(loader):
            assert batch.device == backend.torch_device == shim.current_torch_device()
            shim.step_closure(seen.append)(batch.sum())
    assert [(total.item(), total.device.type) for total in seen] == [(1, "cpu"), (5, "cpu")]


def test_a_keyword_that_would_deadlock_is_refused():
    with pytest.raises(ValueError, match="use the option `prefetch`"):
        list(make(range(4), options=XLA | {"vendor": {"device_prefetch_size": 4}}))
