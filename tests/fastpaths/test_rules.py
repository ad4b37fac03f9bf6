"""The contract of a fast path, for every rule. torch's loader is the oracle."""

import logging

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import shim
from shim.fastpaths import audit, base, compiler
from shim.fastpaths.base import Kernel
from tests.support import assert_same, make, rng_state, seed_all


def run(loader):
    seed_all(0)
    return [list(loader) for _ in range(2)], rng_state()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("file", compiler.RULE_FILES, ids=lambda file: file.__name__)
def test_the_examples_of_each_file_use_all_its_rules_and_give_torchs_batches(file, workers):
    used = set()
    try:
        examples = list(file.examples())
    except ModuleNotFoundError as error:
        pytest.skip(str(error))
    for dataset, collate_fn in examples:
        arguments = {"collate_fn": collate_fn, "num_workers": workers}
        loader = make(dataset, 4, True, **arguments)
        assert_same(run(loader), run(DataLoader(dataset, 4, True, **arguments)))
        assert ", columnar ->" in loader.stats.path
        path = compiler.FastPath(dataset, loader.collate_fn, 4, audit.AuditRecord())
        used.update(path.compile([0]).signature.rules)
    assert {rule for rule in base.RULES if rule.compile.__module__ == file.__name__} <= used


class Jitter:
    def __call__(self, row):
        return row + torch.randint(9, ())


class Jittered:
    loads = 0

    def __init__(self):
        self.rows, self.transform = torch.arange(12), Jitter()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.loads += 1
        return self.transform(self.rows[index])


@pytest.fixture
def kernel(monkeypatch):
    """Rules for the two classes above. The test may replace what the second does to a batch."""
    monkeypatch.setattr(base, "RULES", list(base.RULES))
    steps = {"jitter": lambda batch: batch + torch.randint(9, batch.shape)}

    @base.dataset_rule(f"{__name__}.Jittered")
    def dataset(jittered, context):
        rows = context.compile("dataset", jittered.rows)
        return context.compile("transform", jittered.transform, rows)

    @base.transform_rule(f"{__name__}.Jitter")
    def transform(jitter, rows, context):
        context.uses_rng = True
        return Kernel(lambda *args: steps["jitter"](rows.run(*args)), rows.schema)

    return steps


def test_a_rule_that_draws_gives_torchs_draws_and_spares_the_dataset(kernel, unchecked):
    loader = make(Jittered(), 4, True)
    assert_same(run(loader), run(DataLoader(Jittered(), 4, True)))
    assert (loader.dataset.loads, ", columnar ->" in loader.stats.path) == (0, True)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.fork
def test_with_a_seed_the_option_changes_the_path_and_no_batch(kernel, workers):
    fast, general = (
        make(Jittered(), 4, True, num_workers=workers, options={"seed": 0, "fast_paths": each})
        for each in (True, False)
    )
    assert_same(run(fast), run(general))
    assert ", columnar ->" in fast.stats.path
    assert "general (fast_paths=False)" in general.stats.path


@pytest.mark.parametrize(
    "wrong",
    [
        lambda batch: batch + torch.randint(9, batch.shape) + 1,
        lambda batch: (batch + torch.randint(9, batch.shape)).int(),
        lambda batch: (batch + torch.randint(9, batch.shape), torch.rand(()))[0],
    ],
    ids=["values", "dtype", "draws"],
)
def test_a_wrong_rule_is_caught_at_the_first_batch_and_no_batch_is_wrong(kernel, wrong):
    kernel["jitter"] = wrong
    loader = make(Jittered(), 4, True)
    with pytest.warns(UserWarning, match="No batch before it had taken the path"):
        assert_same(run(loader), run(DataLoader(Jittered(), 4, True)))
    assert "general (an audit found" in loader.stats.path


def test_one_odd_batch_falls_back_with_its_draws_undone_and_the_path_stays_on(kernel, unchecked):
    def picky(batch, jitter=kernel["jitter"]):
        result = jitter(batch)
        if 5 in batch:
            raise base.Unsupported("five")
        return result

    kernel["jitter"] = picky
    loader = make(Jittered(), 4)
    assert_same(run(loader), run(DataLoader(Jittered(), 4)))
    assert (loader.dataset.loads, ", columnar ->" in loader.stats.path) == (2 * 4, True)


def test_decisions_are_logged(caplog):
    with caplog.at_level(logging.DEBUG, "shim"), shim.to_device_dataloader():
        list(DataLoader(TensorDataset(torch.arange(4)), num_workers=1))
    for text in ("Took over the DataLoader at", "runs on: 1 worker", "1 worker, columnar -> cpu"):
        assert text in caplog.text
