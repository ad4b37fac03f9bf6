import contextlib
import itertools
import sys
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from shim.sampling import orders, samplers
from tests.support import flat, make

SeedableRandomSampler = pytest.importorskip("accelerate.data_loader").SeedableRandomSampler


@st.composite
def sampler_makers(draw):
    rows = range(draw(st.integers(1, 40) | st.just(9000)))
    kind = draw(st.sampled_from(["sequential", "random", "seedable", "distributed"]))
    if kind == "sequential":
        return lambda: data.SequentialSampler(rows)
    if kind == "distributed":
        ranks = draw(st.integers(1, 7))
        rest = draw(st.integers(0, ranks - 1)), draw(st.booleans()), 5, draw(st.booleans())
        return lambda: data.DistributedSampler(rows, ranks, *rest)
    cls = data.RandomSampler if kind == "random" else SeedableRandomSampler
    count, has_own = draw(st.none() | st.integers(1, 100)), draw(st.booleans())
    return lambda: cls(rows, False, count, torch.Generator().manual_seed(3) if has_own else None)


@given(sampler_makers(), st.integers(1, 12) | st.just(8500))
def test_an_order_and_each_of_its_draws_come_when_the_samplers_own_would(new_sampler, size):
    def trace(chunks):
        torch.manual_seed(0)
        sampler, seen = new_sampler(), []
        size_ = max(size, len(sampler) // 40)
        for _ in range(2):
            for chunk in chunks(sampler, lambda: size_):
                own = getattr(sampler, "generator", None)
                seen += [list(chunk), torch.rand(1).item(), torch.rand(1, generator=own).item()]
            seen.append(getattr(sampler, "epoch", None))
        return seen

    assert orders.is_known(data.BatchSampler(new_sampler(), 1, False))
    assert trace(orders.chunks) == trace(samplers.chunks)


def test_a_patched_sampler_decides_its_own_order(monkeypatch):
    monkeypatch.setattr(data.RandomSampler, "__iter__", lambda self: iter([2, 0, 1]))
    assert flat(make(torch.arange(3), 2, shuffle=True)) == [2, 0, 1]


def test_a_dataset_gets_plain_ints_and_a_list_of_them_in_bulk():
    class Bulk(list):
        def __getitems__(self, indices):
            return [f"{type(indices).__name__} of {type(indices[0]).__name__}"]

    assert list(make(Bulk("ab"), 2, shuffle=True)) == [["list of int"]]


@pytest.mark.parametrize("options", [{}, {"seed": 0, "partition": True, "num_processes": 1}])
def test_a_shuffle_makes_no_python_int_for_each_row(options):
    loader = make(torch.zeros(500_000), 64, shuffle=True, options=options)
    tracemalloc.start()
    try:
        next(iter(loader))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 500_000 * 28  # The size of an int, before the list that holds it.


def test_an_interrupt_at_any_step_leaves_no_seed_behind_for_other_loaders():
    def interrupt_at(step):
        steps = itertools.count()

        def trace(frame, event, argument):
            if next(steps) == step:
                raise KeyboardInterrupt
            return trace

        return trace

    for step in range(12):
        before = sys.gettrace()
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(interrupt_at(step))
            orders.call_with_seed(0, int)
            sys.settrace(before)
        sys.settrace(before)
        assert orders._source.get() is None  # noqa: SLF001
