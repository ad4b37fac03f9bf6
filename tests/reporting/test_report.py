import dataclasses
import gc
import json
import os
import re
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import shim
from shim.memory import limits
from shim.reporting import advice, figures, idle_cpus
from shim.stats import Profile, Stats
from tests.support import ROOT, Calls, Stream, make, run_script


def slow_at_13(index):
    time.sleep(0.3 * (index == 13))
    return index


@pytest.mark.parametrize("size", [4, None])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_slowest_sample_is_named(workers, size):
    loader = make(Calls(200, slow_at_13), size, num_workers=workers)
    list(loader)
    text = loader.report()
    assert text.startswith(f"DeviceDataLoader at {ROOT}/tests/support.py:")
    assert re.search(r"\n  The loop waited [\d.]+ s, \d+% of its time.\n  advice: ", text)
    assert re.search(r"200 rows; [\d,]+ rows/s", text)
    assert "slowest samples: 13 (" in text
    assert "Look at index 13" in text


def test_a_slow_sample_is_found_late_in_a_long_epoch():
    def row(index):
        if index % 100 == 0:
            time.sleep(0.3 if index == 12_000 else 0.01)
        return index

    loader = make(Calls(12_100, row), 100)
    list(loader)
    assert "slowest samples: 12000 (" in loader.report()


@pytest.mark.parametrize("workers", [0, 1])
def test_time_is_booked_where_it_was_spent(workers):
    def after(seconds, function):
        return lambda value: time.sleep(seconds) or function(value)

    loader = make(
        Calls(4, after(0.01, int)),
        2,
        collate_fn=after(0.05, default_collate),
        num_workers=workers,
        options={"device_transform": after(0.1, abs)},
    )
    for _ in loader:
        time.sleep(0.1)
    found = figures.as_data(loader.stats)
    least = {"getitem_seconds": 0.04, "collate_seconds": 0.1, "transfer_seconds": 0.2}
    assert all(found[name] >= seconds for name, seconds in least.items())
    assert found["loop_seconds"] >= found["wait_seconds"] + 0.2


def test_a_stream_and_an_unread_loader_have_reports():
    loader = make(Stream(4), 2)
    assert loader.report().endswith("not started\n  0 batches, 0 rows")
    list(loader)
    iter(loader)
    assert "general (the dataset is iterable)" in loader.stats.path
    assert "inline, general -> cpu" in loader.report()
    assert "work: reading" in loader.report()


def test_a_worker_that_copies_a_big_python_list_is_noticed(tmp_path):
    # A fresh process, since the larger one is, the less often its memory is read.
    source = """
        import time
        import numpy as np
        from tests.support import Calls, make

        def row(index):
            time.sleep(0.004)
            return sum(map(len, names[index * 2000 : (index + 1) * 2000]))

        for store in (list, np.array):
            names = store([f"{index:0200}".encode() for index in range(500_000)])
            loader = make(Calls(250, row), 2, num_workers=1, multiprocessing_context="fork")
            list(loader)
            print("private memory has grown" in loader.report())
    """
    assert run_script(tmp_path, source).stdout.split() == ["True", "False"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"loop_seconds": 1000}, "keeps up"),
        ({"idle_cpus": 3}, 'CPUs to spare. Set num_workers="auto", or pass --num-workers auto.'),
        ({"idle_cpus": 0.1}, "Every CPU is busy"),
        ({}, "may help if CPUs are idle"),
        ({}, "Without a seed, that changes any random draws."),
        ({"reading_share": 0.6, "epochs": 2}, "60% of the work reads or tokenizes"),
        ({"workers": 4, "helper_seconds": 9}, "A seed gives another order"),
        ({"idle_seconds": 9, "can_use_threads": True}, "differ from run to run"),
        ({"workers": 2, "load_seconds": 0.001}, "too cheap to be worth a worker"),
        ({"workers": 2, "load_seconds": 0.05}, "too cheap to be worth a worker"),
        ({"workers": 2, "epochs": 9, "startup_seconds": 8}, "or pass --persistent-workers."),
        ({"idle_seconds": 9, "can_use_threads": True}, "Set threads=32, or pass --threads 32."),
        ({"idle_seconds": 9, "workers": 4}, "more workers can hide"),
        ({"can_cache": True, "epochs": 2}, "Set cache=True, or pass --cache."),
        ({"workers": 4, "helper_seconds": 9}, "thread pools compete"),
        ({"workers": 4, "can_cache": True}, "Loading samples costs most, and no option"),
        ({"workers": 4, "epochs": 2}, "no option"),
        ({"can_cache": True, "epochs": 9, "load_seconds": 0.3}, "no option"),  # As quick as a hit.
        ({"is_auto": True, "collate_seconds": 20}, "Collation costs most, and no option"),
        ({"workers": 4, "collate_seconds": 9, "transfer_seconds": 9}, "No one part"),
        # More workers would not help any of these.
        ({"is_stream": True}, "no option"),
        ({"transfer_seconds": 20}, "Moving batches costs most, and no option"),
        ({"load_seconds": 0.001}, "Batches are cheap"),
        ({"is_columnar": True}, "Gathering rows costs most, and no option"),
        ({"helper_seconds": 30}, "no option"),
        ({"epochs": 100}, "no option"),
    ],
)
def test_the_advice_follows_from_the_figures(monkeypatch, changes, expected):
    monkeypatch.setattr(limits, "cpus", lambda: 4)
    profile = dataclasses.replace(Profile(1, loop_seconds=20, load_seconds=10), **changes)
    text, options = advice.for_loader(Stats(100, 3200, wait_seconds=10, profile=profile))
    assert expected in text
    shim.Options(**options)


@pytest.mark.parametrize("changes", [{"is_seeded": True}, {"may_draw": False}])
def test_advice_that_changes_no_draw_has_no_warning(monkeypatch, changes):
    monkeypatch.setattr(limits, "cpus", lambda: 4)
    profile = Profile(1, loop_seconds=20, load_seconds=10, **changes)
    text, _ = advice.for_loader(Stats(100, 3200, wait_seconds=10, profile=profile))
    assert text.endswith("--num-workers auto.")


def test_idle_cpus_are_counted_while_the_loop_runs(monkeypatch):
    monkeypatch.setattr(idle_cpus, "_idle_seconds", lambda: 3 * time.perf_counter())
    list(loader := make(Calls(12, lambda index: time.sleep(0.03) or index)))
    assert 2 < loader.stats.profile.idle_cpus < 4


@pytest.mark.skipif(limits.cpus() < 2, reason="it needs two CPUs")
@pytest.mark.parametrize("is_shared", [False, True])
def test_workers_that_are_pinned_to_one_cpu_are_named(is_shared):
    def pin(worker, cpus=sorted(os.sched_getaffinity(0))):  # noqa: B008
        os.sched_setaffinity(0, [cpus[0 if is_shared else worker]])

    list(loader := make(Calls(4, int), num_workers=2, worker_init_fn=pin))
    assert ("CPU affinity: Several workers are pinned" in loader.report()) == is_shared


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("num_workers", "auto"), ("threads", 2), ("mask_key", "mask"), ("max_skipped", 3)),
        *(("rebatched_worker_size", 2), ("prefetch", 5), ("max_restarts", 1), ("partition", True)),
        ("persistent_workers", True),
    ],
)
def test_an_option_that_has_no_effect_is_named(name, value):
    list(loader := make(Stream(4), 2, options={name: value}))
    assert re.search(f"{name}: .*(does nothing|does not apply|applies only)", loader.report())


@pytest.mark.parametrize("form", [None, "numpy"])
def test_a_format_is_advised_for_matrices_in_arrow(form):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"x": [np.zeros((80, 3000))] * 2})
    list(loader := make(rows.with_format(form), 2, collate_fn=len))
    assert ('with_format("numpy")' in loader.report()) == (form is None)


def test_the_report_of_the_innermost_scope_needs_no_name():
    assert "no scope is open" in shim.report()
    installed = shim.install()
    try:
        DataLoader(range(4))
        with shim.to_device_dataloader() as scope:
            assert shim.report() == scope.report() != installed.report()
        assert shim.report() == installed.report()
        assert "<table>" in shim.report()._repr_html_()
    finally:
        shim.uninstall()


def test_workers_that_save_the_loop_time_are_worth_even_a_cheap_batch():
    profile = Profile(1, loop_seconds=10, load_seconds=2, workers=64)
    stats = Stats(10_000, 10_000, wait_seconds=1, profile=profile)
    assert advice.for_loader(stats).options == {}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("waits", [False, True])
def test_waiting_is_told_from_computing(workers, waits):
    def row(index):
        until = time.thread_time() + 0.01
        while not waits and time.thread_time() < until:
            pass
        return time.sleep(0.01 * waits) or index

    list(loader := make(Calls(40, row), 8, num_workers=workers))
    assert ("Set threads=8" in loader.report()) == waits


@pytest.mark.parametrize("draws", [False, True])
def test_the_cache_is_advised_only_for_samples_that_it_would_hold(draws):
    def row(index):
        until = time.thread_time() + 0.005
        while time.thread_time() < until:
            pass
        return torch.rand(()) if draws else index

    loader = make(Calls(20, row), 4)
    list(loader), list(loader)
    assert ("Set cache=True" in loader.report()) != draws


@pytest.mark.parametrize("options", [{}, {"cache": True}, {"threads": 2}])
def test_a_garbage_collection_is_not_blamed_on_its_sample(options):
    heap = [[] for _ in range(300_000)]
    loader = make(
        Calls(len(heap) // 1000, lambda i: i == 137 and gc.collect()), 10, options=options
    )
    list(loader)
    assert " 137 (" not in loader.report()


def test_a_single_warm_up_is_not_blamed_on_its_sample():
    delays = iter([0.1])
    loader = make(Calls(50, lambda index: time.sleep(next(delays, 0.001)) or index), 5)
    for _ in range(40):
        list(loader)
    assert "slowest samples: " in loader.report()
    assert "Look at index" not in loader.report()


def test_a_brief_wait_gets_no_advice_to_act_on():
    profile = Profile(1, loop_seconds=0.01, load_seconds=0.01)
    assert (
        "too briefly" in advice.for_loader(Stats(4, 100, wait_seconds=0.01, profile=profile)).text
    )


def test_loaders_that_are_gone_add_up():
    with shim.to_device_dataloader() as scope:
        for _ in range(4):
            list(DataLoader(Calls(14, lambda i: time.sleep(0.05 * (i == 13)) or i), 7))
    assert scope.report().count("slowest samples: 13 (") == scope.report().count("DataLoader at")
    assert "of them" in scope.report()


def test_waits_are_named_ranges_in_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        list(make(torch.arange(6), 2))
    assert [event.name for event in profiler.events()].count("shim: waiting for a batch") == 4


def test_every_key_of_format_1_is_still_written():
    with shim.to_device_dataloader() as scope:
        list(DataLoader(range(4)))
        with pytest.warns(match="DataPipe"):
            DataLoader(torch.utils.data.datapipes.iter.IterableWrapper([1]))
    saved = json.loads((ROOT / "tests/fixtures/report-format-1.json").read_text())
    now = json.loads(json.dumps(scope._report.as_data()))  # noqa: SLF001
    assert now["format"] == saved["format"] == 1
    for old, new in zip(saved["loaders"], now["loaders"], strict=True):
        assert {key: type(new[key]) for key in old} == {key: type(old[key]) for key in old}
