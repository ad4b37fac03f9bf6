"""The clock's choice between a fast path and the user's code. Here it counts calls."""

import pytest
import torch
from torch.utils.data import DataLoader

from shim.fastpaths import base, compiler, race
from shim.fastpaths.base import Kernel, Unsupported
from tests.support import assert_same, make, rng_state, seed_all

pytestmark = pytest.mark.race


class Timed:
    """A row takes a second in its own code, and `fast_seconds` on its path. Both ways draw."""

    def __init__(self, fast_seconds):
        self.fast_seconds = fast_seconds
        self.now = 0.0
        self.searches = 0

    def __len__(self):
        return 600

    def __getitem__(self, index):
        self.now += 1
        return torch.randint(9, ()) + index


@pytest.fixture(autouse=True)
def rule(monkeypatch):
    monkeypatch.setattr(base, "RULES", list(base.RULES))

    @base.dataset_rule(f"{__name__}.Timed")
    def timed(dataset, context):
        for module in (race, compiler):
            monkeypatch.setattr(module, "perf_counter", lambda: dataset.now)
        if dataset.fast_seconds is None:
            dataset.searches += context.form is base.Form.COLUMNS
            dataset.now += 5
            raise Unsupported("it is refused")
        rows = context.compile("dataset", torch.arange(len(dataset)))
        context.uses_rng = True

        def run(indices, allocate):
            dataset.now += dataset.fast_seconds * len(indices)
            return rows.run(indices, allocate) + torch.randint(9, (len(indices),))

        return Kernel(run, rows.schema)


@pytest.mark.parametrize(("fast_seconds", "path"), [(0.9, "columnar"), (1.1, "your own code")])
def test_the_slower_way_is_dropped_for_good_and_no_batch_or_draw_changes(fast_seconds, path):
    def run(loader):
        seed_all(0)
        return [list(loader) for _ in range(2)], rng_state()

    loader = make(Timed(fast_seconds), 2, True)
    assert_same(run(loader), run(DataLoader(Timed(fast_seconds), 2, True)))
    assert path in loader.stats.path


def test_a_refused_dataset_is_searched_again_only_within_a_budget():
    loader = make(dataset := Timed(None), 300)
    for _ in range(20):
        list(loader)
    assert 3 < dataset.searches < 9
    assert "general (it is refused)" in loader.stats.path
    dataset.fast_seconds = 0.1
    for _ in range(5):
        list(loader)
    assert "columnar" in loader.stats.path
