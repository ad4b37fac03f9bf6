import dataclasses
import json
import re
import time

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import shim
from shim.memory import limits
from shim.reporting import advice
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
    assert re.search(r"200 rows; [\d,]+ rows/s; the loop waited [\d.]+ s, \d+% of its time", text)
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
    found = advice.figures(loader.stats)
    least = {"getitem_seconds": 0.04, "collate_seconds": 0.1, "transfer_seconds": 0.2}
    assert all(found[name] >= seconds for name, seconds in least.items())
    assert found["loop_seconds"] >= found["wait_seconds"] + 0.2


def test_a_stream_and_an_unread_loader_have_reports():
    loader = make(Stream(4), 2)
    assert loader.report().endswith("not started\n  0 batches, 0 rows")
    list(loader)
    iter(loader)
    assert "general (the dataset is iterable)" in loader.report()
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
        ({}, 'CPUs to spare. Set the shim option num_workers="auto"'),
        ({"is_stream": True}, "more workers"),
        ({"workers": 4}, "Loading samples is the limit"),
        ({"is_auto": True, "collate_seconds": 20}, "Collation costs most"),
        ({"workers": 4, "collate_seconds": 9, "transfer_seconds": 9}, "No one part"),
        ({"transfer_seconds": 20}, "Moving batches"),
        ({"workers": 2, "epochs": 9, "startup_seconds": 8}, "persistent_workers=True"),
        ({"workers": 2, "load_seconds": 0.001}, "too cheap to be worth a worker"),
        ({"load_seconds": 0.001}, "Larger ones"),
        ({"workers": 4, "is_columnar": True}, "already gathered"),
    ],
)
def test_the_advice_follows_from_the_figures(monkeypatch, changes, expected):
    monkeypatch.setattr(limits, "cpus", lambda: 4)
    profile = dataclasses.replace(Profile(1, loop_seconds=20, load_seconds=10), **changes)
    assert expected in advice.advice(Stats(100, 3200, wait_seconds=10, profile=profile))


def test_a_single_warm_up_is_not_blamed_on_its_sample():
    delays = iter([0.1])
    loader = make(Calls(50, lambda index: time.sleep(next(delays, 0.001)) or index), 5)
    for _ in range(40):
        list(loader)
    assert "slowest samples: " in loader.report()
    assert "Look at index" not in loader.report()


def test_a_brief_wait_gets_no_advice_to_act_on():
    profile = Profile(1, loop_seconds=0.01, load_seconds=0.01)
    assert "too briefly" in advice.advice(Stats(4, 100, wait_seconds=0.01, profile=profile))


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
