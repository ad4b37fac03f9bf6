"""`shim.compare`, with real forks. No test depends on which row is faster."""

import dataclasses
import itertools
import multiprocessing
import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import shim
from shim.comparing import fingerprints, race, recommendation
from shim.comparing.result import Row
from shim.fetch.base import Fetcher
from shim.memory import limits
from tests.support import Calls, Noisy, Stream, assert_same, flat, make, rng_state, seed_all

pytestmark = pytest.mark.fork
SECONDS = 0.4


@pytest.fixture(autouse=True)
def two_cpus_and_time_for_every_row(monkeypatch):
    monkeypatch.setattr(limits, "cpus", lambda: 2)
    monkeypatch.setattr(race, "perf_counter", lambda: 0.0)


def rows_by_option(result):
    return {" ".join(row.options): row for row in result.rows[1:]}


class Counting(Noisy):
    def __init__(self, length):
        super().__init__(length)
        self.calls = 0
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        self.calls += 1
        return super().__getitem__(index) + self.rng.random()


@pytest.mark.parametrize("build", [DataLoader, make])
def test_it_checks_each_row_and_leaves_everything_as_it_was(build):
    seed_all(0)
    expected = list(build(Counting(12), 4, True, generator=torch.Generator().manual_seed(1)))
    seed_all(0)
    loader = build(Counting(12), 4, True, generator=torch.Generator().manual_seed(1))
    before = rng_state(), type(loader)
    children = set(multiprocessing.active_children())
    result = shim.compare(loader, SECONDS)
    assert (rng_state(), type(loader)) == before
    assert children.issuperset(multiprocessing.active_children())
    assert loader.dataset.calls == 0
    assert_same(list(loader), expected)

    rows = rows_by_option(result)
    assert (result.equal, result.rows[0].options) == (True, None)
    assert [rows[name].equal for name in ("", "cache", "num_workers")] == [True, True, False]
    assert rows["num_workers"].difference == "in batch 0, batch has other values"
    assert all(row.samples_per_second > 0 and row.megabytes >= 0 for row in result.rows)
    assert "Our batches and random draws equal torch's" in str(result)


def test_a_wrong_batch_of_ours_is_shown_and_never_recommended(monkeypatch):
    collated = Fetcher._collated  # noqa: SLF001

    def wrong(self, samples):
        batch = collated(self, samples)
        return batch | {"y": batch["y"].int()} if batch["y"][0] == 0 else batch

    monkeypatch.setattr(Fetcher, "_collated", wrong)
    loader = DataLoader(Calls(4, lambda index: {"x": random.random(), "y": index}), 2)
    result = shim.compare(loader, SECONDS)
    assert not result.equal
    assert (
        "the dtype of batch['y'] is torch.int32, and not torch.int64" in result.rows[1].difference
    )
    assert "Keep torch's loader" in str(result)


def test_it_says_where_torch_differs_from_itself():
    result = shim.compare(DataLoader(Calls(4, lambda i: np.random.default_rng().random())), SECONDS)
    assert not result.equal
    assert "torch differs from itself" in str(result)


def test_options_that_change_the_batches_are_named():
    result = shim.compare(DataLoader(Noisy(8), 2, True), SECONDS, seed=0)
    assert (result.equal, result.rows[1].options) == (False, {"seed": 0})
    assert "That can follow from seed" in " ".join(str(result).split())


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.count()


class Once(IterableDataset):
    def __init__(self):
        self.rows = iter(range(6))

    def __iter__(self):
        return self.rows


@pytest.mark.parametrize(
    "build",
    [
        lambda: DataLoader(Endless(), 4),
        lambda: DataLoader(Once(), 4),
        lambda: DataLoader(Stream(9), 2, num_workers=2),
        lambda: DataLoader(Calls(10**12, str), 4),
        lambda: DataLoader(Noisy(4), batch_sampler=itertools.repeat([0, 1])),
        lambda: DataLoader(Noisy(4), None, num_workers=1, persistent_workers=True),
        lambda: DataLoader(Noisy(4), num_workers=1, multiprocessing_context="forkserver"),
    ],
)
def test_it_copes_with_every_kind_of_loader(build):
    if (loader := build()).multiprocessing_context is not None:
        list(loader)  # This process then has a fork server of its own.
    result = shim.compare(loader, SECONDS)
    assert result.equal
    assert result.rows[1].samples_per_second > 0


def test_a_loader_in_a_scope_is_compared_as_it_was_written():
    with shim.to_device_dataloader(seed=3, num_workers=1, last_batch="pad") as scope:
        result = shim.compare(DataLoader(Noisy(5), 2, True), SECONDS)
    assert result.equal
    assert "num_workers=0" in result.heading
    assert [loader.stats.batches for loader in scope.loaders] == [0]


def test_an_open_file_keeps_its_offset_and_the_users_cache_folder_is_left_alone(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(256)) * 1000)
    with open(tmp_path / "rows", "rb", buffering=0) as file:
        loader = DataLoader(Calls(4, lambda index: file.read(1)[0]), 4)
        shim.compare(loader, SECONDS, cache_dir=tmp_path / "cache")
        assert flat(loader) == [0, 1, 2, 3]
    assert not (tmp_path / "cache").exists()


def test_a_row_that_fails_or_hangs_is_reported(monkeypatch):
    def row(index):
        if torch.utils.data.get_worker_info() is not None:
            raise KeyError("not in a worker")
        return index

    monkeypatch.setattr(race, "_LEAST_PATIENCE_SECONDS", 8)
    monkeypatch.setattr("shim.caching.store.Store.start_epoch", lambda self: time.sleep(600))
    result = shim.compare(DataLoader(Calls(4, row), 2), SECONDS, fast_paths=False)
    rows = rows_by_option(result)
    assert rows["fast_paths num_workers"].difference == "KeyError: 'not in a worker'"
    assert rows["fast_paths cache"].difference == "it had not finished after 8 s"
    assert result.equal


def slow(index):
    time.sleep(0.005)
    return index


def test_the_time_is_named_by_the_users_line_and_a_notebook_gets_it_escaped(capsys):
    dataset = type("<script>", (Calls,), {})(8, slow)
    result = shim.compare(DataLoader(dataset, 2), SECONDS)
    assert f"time.sleep (test_compare.py:{slow.__code__.co_firstlineno + 1})" in str(result)
    page = result._repr_html_()
    assert ("<script>" in page, "&lt;script&gt;" in page, "width:200px" in page) == (
        False,
        True,
        True,
    )
    assert "shim compare: trial 1, torch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: shim.compare([1]), "takes a torch DataLoader, not a list"),
        (lambda: shim.compare(DataLoader([1]), 0), "seconds=0"),
        (lambda: shim.compare(DataLoader([1]), "5"), "seconds='5'"),
        (lambda: shim.compare(DataLoader([1]), cash=True), "cash"),
        (lambda: shim.compare(DataLoader([]), SECONDS), "gives no batch"),
        (lambda: shim.compare(DataLoader(Calls(1, lambda i: 1 / i))), "(?s)torch itself.*ZeroDiv"),
        (lambda: shim.compare(DataLoader(Calls(1, os._exit))), "exit code 0"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(shim.ShimError, match=message):
        call()


@dataclasses.dataclass
class Holder:
    value: object


BATCHES = [
    *(1, 1.0, True, "a" * 99 + "b", "a" * 100, [1], (1,), [1, 2], {"a": 1}, {"b": 1}, {1}, {2}),
    *(
        np.zeros(2),
        np.zeros((1, 2)),
        np.array([None]),
        np.array([[]], object),
        Holder(1),
        Holder(2),
    ),
    *(torch.zeros(2, 2), torch.zeros(2, 2).T, torch.eye(2), torch.zeros(2, 2).bfloat16()),
    *(torch.eye(2).to_sparse(), torch.ones(2, 2).to_sparse(), Holder(torch.eye(2)), len, abs),
]


def test_batches_have_equal_fingerprints_only_if_they_are_the_same():
    prints = [[fingerprints.of_batch(batch)] for batch in BATCHES]
    for (i, one), (j, other) in itertools.product(enumerate(prints), repeat=2):
        assert (fingerprints.first_difference(one, other) is None) == (i == j)
    random.random()
    assert "random has other draws" in fingerprints.first_difference(
        prints[0], [fingerprints.of_batch(1)]
    )


@pytest.mark.parametrize(
    ("rates", "is_stream", "lines"),
    [
        ((100, 105, 110, 90), False, []),
        ((100, 200, 210, 90), False, ["shim.adopt(loader)"]),
        ((100, 200, 500, 90), False, ["shim.adopt(loader, cache=True)"]),
        ((100, 200, 200, 900), False, ["shim.adopt(loader)", "shim.adopt(loader, num_workers=2)"]),
        ((100, 100, 100, 900), True, []),
    ],
)
def test_the_fewest_options_that_keep_the_batches_come_first(rates, is_stream, lines):
    options = None, {}, {"cache": True}, {"num_workers": 2}
    rows = [Row(str(o), o, r, equal=o != options[3]) for o, r in zip(options, rates, strict=True)]
    text = recommendation.in_words(rows, is_stream, None)
    assert [line.strip() for line in text if line.startswith(" ")] == lines
    assert ("No option" in text[0]) == (not lines)


def test_the_command_line_is_quoted():
    rows = [Row("torch", None, 1, equal=True), Row("ours", {"cache": True}, 9, equal=True)]
    *_, line = recommendation.in_words(rows, False, ["my train.py", "$x"])
    assert line == "    python -m shim run --cache 'my train.py' '$x'"
