import asyncio
import contextlib
import gc
import multiprocessing
import re
import threading
import time
import weakref

import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

import shim
from shim import DeviceDataLoader, Options, to_device_dataloader
from tests.support import Calls, Noisy, flat, is_running, lists, own_pid, run_script


def is_taken():
    return isinstance(DataLoader(range(4)), DeviceDataLoader)


def test_loaders_are_taken_over_inside_the_block_alone_and_outlive_it():
    with to_device_dataloader(last_batch="drop") as scope:
        imported, qualified = DataLoader(range(5), 2), torch.utils.data.DataLoader(range(5), 2)
    assert scope.loaders == [imported, qualified]
    assert isinstance(imported, DataLoader)
    assert lists(imported) == lists(qualified) == [[0, 1], [2, 3]]
    assert not is_taken()


def test_an_exception_ends_the_scope():
    with pytest.raises(KeyError), to_device_dataloader():
        raise KeyError
    assert not is_taken()


def test_torchs_own_argument_errors_pass_through():
    with to_device_dataloader(), pytest.raises(ValueError, match="mutually exclusive"):
        DataLoader(range(4), sampler=[0], shuffle=True)


def test_a_nested_scope_inherits_what_it_does_not_set():
    with to_device_dataloader(seed=1, prefetch=7, for_training=True) as outer:
        with to_device_dataloader(Options(prefetch=2, seed=3), seed=2) as inner:
            first = DataLoader(range(4)).options
        with to_device_dataloader(for_training=False):
            second = DataLoader(range(4)).options
        third = DataLoader(range(4)).options
    assert first == Options(seed=2, prefetch=2, last_batch="drop")
    assert second == Options(seed=1, prefetch=7)
    assert third == Options(seed=1, prefetch=7, last_batch="drop")
    assert (len(outer.loaders), len(inner.loaders)) == (3, 1)


def test_scopes_may_end_out_of_order():
    first, second = to_device_dataloader(seed=1), to_device_dataloader(seed=2)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert DataLoader(range(4)).options.seed == 2
    second.__exit__(None, None, None)
    assert not is_taken()


def test_overlapping_threads_each_see_their_own_scope():
    entered, first_left, seeds = threading.Barrier(3), threading.Event(), {}

    def work(seed):
        with to_device_dataloader(seed=seed):
            entered.wait()
            entered.wait()
            if seed == 2:
                first_left.wait()
            seeds[seed] = DataLoader(range(4)).options.seed
        first_left.set()

    threads = [threading.Thread(target=work, args=(seed,)) for seed in (1, 2)]
    for thread in threads:
        thread.start()
    entered.wait()
    taken_here = is_taken()
    entered.wait()
    for thread in threads:
        thread.join()
    assert seeds == {1: 1, 2: 2}
    assert not taken_here


def test_a_task_that_outlives_the_scope_is_no_longer_in_it():
    async def later():
        return is_taken()

    async def main():
        with to_device_dataloader():
            task = asyncio.ensure_future(later())
        with to_device_dataloader():
            return await task

    assert asyncio.run(main()) is False


def test_a_forked_worker_is_outside_the_scope():
    with to_device_dataloader():
        assert list(DataLoader(Calls(1, lambda i: is_taken()), None, num_workers=1)) == [False]


@pytest.mark.fork
@pytest.mark.parametrize("is_installed", [False, True])
def test_a_forked_rank_gets_the_batches_that_its_parent_would(is_installed):
    def order():
        return [batch.tolist() for batch in DataLoader(range(10), 4, shuffle=True)]

    context = multiprocessing.get_context("fork")
    orders = context.SimpleQueue()
    with contextlib.ExitStack() as stack:
        if is_installed:
            shim.install(seed=0, last_batch="drop")
            stack.callback(shim.uninstall)
        else:
            stack.enter_context(to_device_dataloader(seed=0, last_batch="drop"))
        rank = context.Process(target=lambda: orders.put(order()))
        rank.start()
        rank.join()
        assert rank.exitcode == 0
        assert orders.get() == order()


def test_the_report_names_each_loader_and_what_it_did():
    with to_device_dataloader(last_batch="pad") as scope:
        list(DataLoader(range(10), 4, num_workers=1))
    heading, line, _, _, counts, *_ = scope.report().splitlines()
    assert heading == "dataloader-shim: 1 loader taken over"
    assert f"DataLoader at {__file__}:" in line
    assert line.endswith(": 1 worker, general -> cpu")
    assert "3 batches, 10 rows, 2 padded" in counts


def test_a_scope_keeps_no_dropped_loader_but_still_describes_the_latest():
    with to_device_dataloader() as scope:
        datasets = []
        for _ in range(3):
            dataset = Noisy(4)
            datasets.append(weakref.ref(dataset))
            list(DataLoader(dataset))
        del dataset
        gc.collect()
        assert [ref() is not None for ref in datasets] == [False, False, False]
    assert "3 loaders taken over" in scope.report()
    (latest,) = scope.loaders
    assert (latest.stats.rows, latest.batch_size, latest.options) == (4, 1, Options())
    assert "4 batches" in latest.report()
    with pytest.raises(shim.ShimError, match="has been freed"):
        list(latest)


def test_persistent_workers_end_with_a_loader_that_is_dropped_in_an_open_scope():
    with to_device_dataloader():
        loader = DataLoader(Calls(4, own_pid), num_workers=2, persistent_workers=True)
        pids = flat(loader)
        del loader
        assert not any(map(is_running, pids))


class OwnIterator(DataLoader):
    def _get_iterator(self):
        return iter("ab")


class OwnConstructor(DataLoader):
    def __init__(self):
        for name, value in PLAIN.items():
            setattr(self, name, value)


PLAIN = vars(DataLoader(range(2)))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: OwnIterator(range(2)), "makes its own iterator"),
        (lambda: DataLoader(IterableWrapper(range(2))), "DataPipe"),
    ],
)
def test_a_loader_that_cannot_be_taken_over_is_reported_and_left_working(build, reason):
    with to_device_dataloader() as scope, pytest.warns(UserWarning, match=reason):
        loader = build()
    assert not isinstance(loader, DeviceDataLoader)
    assert len(list(loader)) == 2
    assert scope.loaders == []
    assert "1 not taken over" in scope.report()
    assert reason in scope.report()
    with to_device_dataloader(strict=True), pytest.raises(shim.ShimError, match=reason):
        build()
    with pytest.warns(UserWarning, match="not taken over"):
        assert shim.adopt(loader) is loader
    with pytest.raises(RuntimeError, match="not taken over"):
        shim.adopt(loader, strict=True)


def test_the_wait_for_a_loader_that_is_left_alone_is_reported():
    iterators = torch.utils.data.dataloader._BaseDataLoaderIter  # noqa: SLF001
    before = vars(iterators)["__next__"]
    with to_device_dataloader() as scope, pytest.warns(match="DataPipe"):
        list(DataLoader(IterableWrapper([0.05] * 3).map(time.sleep), collate_fn=len))
    waited = re.search(r"3 batches; the loop waited ([\d.]+) s", scope.report())
    assert float(waited[1]) >= 0.15
    assert vars(iterators)["__next__"] is before


def test_a_constructor_that_copies_torchs_is_reported():
    with to_device_dataloader(), pytest.warns(match="does not call DataLoader.__init__"):
        assert not isinstance(OwnConstructor(), DeviceDataLoader)


def test_shim_disable_turns_off_scopes_and_adopt(monkeypatch):
    decorated = to_device_dataloader(is_taken)
    monkeypatch.setenv("SHIM_DISABLE", "1")
    original = DataLoader.__init__
    with to_device_dataloader(backend="gpu") as scope:
        assert DataLoader.__init__ is original
        assert not is_taken()
    assert not decorated()
    assert type(shim.adopt(DataLoader(range(4)), seed=0)) is DataLoader
    assert "SHIM_DISABLE" in scope.report()
    monkeypatch.setenv("SHIM_DISABLE", "0")
    assert decorated()


def test_import_shim_loads_no_extras_and_a_module_imported_in_a_scope_stays_clean(tmp_path):
    (tmp_path / "late.py").write_text("from torch.utils.data import DataLoader")
    source = """
        import sys, shim
        extras = {"transformers", "accelerate", "lightning", "torchdata", "tensorboard", "PIL"}
        print(sorted(extras & set(sys.modules)))
        with shim.to_device_dataloader():
            import late
            print(type(late.DataLoader([1])).__name__)
        print(type(late.DataLoader([1])).__name__)
    """
    assert run_script(tmp_path, source).stdout.split() == ["[]", "DeviceDataLoader", "DataLoader"]
