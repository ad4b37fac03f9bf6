"""Faults that are planted in a fast path, and begin late. See Note [Audits].

The clock counts calls, so that no test depends on how long anything takes.
"""

import concurrent.futures
import re
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from shim.fastpaths import audit, base
from shim.fastpaths.base import Kernel
from tests.support import assert_same, make, rng_state, seed_all

ROWS = 8000
# What a batch on the fast path takes, and what one row takes in the dataset's own code.
FAST_SECONDS = 0.01
ROW_SECONDS = 0.0003


class Numbers:
    """The rule below reads it. `fault` is given each batch that the rule makes."""

    def __init__(self, fault=None, draws=False, length=ROWS):
        self.fault = fault or (lambda batch: batch)
        self.draws = draws
        self.length = length
        self.fast_seconds = 0.0
        self.own_seconds = 0.0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.own_seconds += ROW_SECONDS
        return torch.tensor(index) + (torch.randint(9, ()) if self.draws else 0)


@pytest.fixture(autouse=True)
def rule(monkeypatch):
    monkeypatch.setattr(base, "RULES", list(base.RULES))

    @base.dataset_rule(f"{__name__}.Numbers")
    def numbers(dataset, context):
        rows = context.compile("dataset", torch.arange(len(dataset)))
        context.uses_rng = dataset.draws
        monkeypatch.setattr(
            audit, "perf_counter", lambda: dataset.fast_seconds + dataset.own_seconds
        )

        def run(indices, allocate):
            dataset.fast_seconds += FAST_SECONDS * len(indices) / context.batch_size
            batch = rows.run(indices, allocate)
            return dataset.fault(batch + torch.randint(9, batch.shape) if dataset.draws else batch)

        return Kernel(run, rows.schema)


def wrong_batches(loader):
    """The positions of the wrong batches of one epoch, and its warnings."""
    right = torch.arange(len(loader.dataset)).split(loader.batch_size)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pairs = enumerate(zip(loader, right, strict=True))
        wrong = [position for position, (ours, theirs) in pairs if not ours.equal(theirs)]
    return wrong, [str(each.message) for each in caught if "fast path" in str(each.message)]


def from_row(first):
    return lambda batch: batch + (batch >= first)


def test_a_fault_that_begins_in_mid_epoch_ends_the_path_and_its_batches_are_named():
    loader = make(Numbers(from_row(4000)), 8)
    wrong, [warning] = wrong_batches(loader)
    found, passed = map(int, re.findall(r"atch (\d+)", warning))
    assert passed < 500 <= found < 540
    assert wrong == list(range(500, found))
    assert "general (an audit found" in loader.stats.path


def test_the_path_stays_off_in_later_epochs():
    loader = make(Numbers(from_row(4000)), 8)
    wrong_batches(loader)
    assert wrong_batches(loader) == ([], [])
    assert "general (an audit found" in loader.stats.path


@pytest.mark.fork
@pytest.mark.parametrize("workers", [0, 1, 2])
def test_a_fault_that_begins_with_a_later_epoch_reaches_no_batch(workers):
    loader = make(dataset := Numbers(length=64), 8, num_workers=workers)
    assert wrong_batches(loader) == ([], [])
    dataset.fault = from_row(0)
    wrong, [warning] = wrong_batches(loader)
    assert wrong == []
    assert "late in the last epoch" in warning


def test_a_fault_that_only_a_full_batch_has_is_found_in_time_across_epochs():
    loader = make(dataset := Numbers(length=400), 8)
    wrong_batches(loader)
    dataset.fault = lambda batch: batch + (len(batch) == 8)
    warned = [wrong_batches(loader)[1] for _ in range(5)]
    assert sum(map(len, warned)) == 1
    assert wrong_batches(loader) == ([], [])


@pytest.mark.fork
@pytest.mark.parametrize("persistent", [False, True])
def test_one_workers_difference_ends_the_path_in_all(persistent):
    def fault(batch):
        # No audit would soon find the second worker's, since it is in full batches alone.
        is_first = torch.utils.data.get_worker_info().id == 0
        return from_row(400)(batch) if is_first or len(batch) == 8 else batch

    loader = make(Numbers(fault, length=2000), 8, num_workers=2, persistent_workers=persistent)
    wrong, [warning] = wrong_batches(loader)
    found = int(re.search(r"Batch (\d+)", warning)[1])
    assert "Other workers' batches" in warning
    assert max(wrong) <= found + 2 * loader.prefetch_factor
    assert wrong_batches(loader) == ([], [])


def test_a_row_that_only_the_users_code_raises_for_is_a_difference(monkeypatch):
    loader = make(Numbers(length=16), 8)
    wrong_batches(loader)
    monkeypatch.setattr(Numbers, "__getitem__", lambda self, index: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(iter(loader))


def test_audits_take_under_two_percent_of_the_time():
    loader = make(dataset := Numbers(), 8)
    assert wrong_batches(loader) == ([], [])
    unaudited = FAST_SECONDS * len(loader)
    audits = dataset.fast_seconds + dataset.own_seconds - unaudited
    assert 0.005 < audits / unaudited < 0.02


def test_audits_change_no_draw():
    def run(loader):
        seed_all(0)
        return [list(loader) for _ in range(2)], rng_state()

    loader = make(dataset := Numbers(draws=True, length=2000), 8, True)
    assert_same(run(loader), run(DataLoader(Numbers(draws=True, length=2000), 8, True)))
    assert dataset.own_seconds > 30 * ROW_SECONDS
    assert ", columnar ->" in loader.stats.path


def test_another_threads_draws_are_not_taken_for_a_difference():
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        draws = [lambda: torch.rand(())]

        def with_one_draw_by_the_other_thread(batch):
            if draws:
                other_thread.submit(draws.pop()).result()
            return batch

        loader = make(Numbers(with_one_draw_by_the_other_thread, draws=True, length=32), 8)
        assert wrong_batches(loader)[1] == []
    assert ", columnar ->" in loader.stats.path
