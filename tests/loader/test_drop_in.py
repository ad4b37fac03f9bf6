"""Promise 1: with default options, torch's own DataLoader is the oracle."""

import itertools
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data import DataLoader, default_collate, get_worker_info

import shim
from tests.support import Calls, Noisy, Pair, Stream, assert_same, draws, make, rng_state, seed_all


def worker_facts(index):
    info = get_worker_info()
    return [index, *((info.id, info.num_workers, info.seed, len(info.dataset)) if info else ())]


ROWS = {
    "int": int,
    "draws": lambda i: (i, torch.tensor(draws())),
    "worker": worker_facts,
    "nested": lambda i: {"a": Pair(float(i), [np.int16(i), True]), "b": (f"row {i}", b"x")},
    "ordered": lambda i: OrderedDict(z=np.full((2, 3), i, np.float32), a=torch.zeros(0, 2)),
    "large": lambda i: torch.rand(6000).bfloat16() + i,
    "mixed dtypes": lambda i: torch.tensor([i + 0.1], dtype=(torch.float, torch.double)[i % 2]),
}
COLLATES = {
    "default": None,
    "identity": lambda rows: rows,
    "drawing": lambda rows: {"rows": default_collate([rows]), "draws": np.array(draws())},
}


class LazySampler:
    """It draws from the global generators for each index, between the training loop's draws."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return (int(sum(draws()) * 1000) % self.length for _ in range(self.length))


class EagerSampler(LazySampler):
    def __iter__(self):
        return iter(random.sample(range(self.length), self.length))


class Buckets(LazySampler):
    def __iter__(self):
        order = torch.randperm(self.length).tolist()
        return iter([order[: i % 4 + 1] for i in range(self.length)])


class Bulk(Calls):
    def __getitems__(self, indices):
        return [self.function(index + 100) for index in indices]


ORDERS = {
    "sequential": lambda n: {},
    "shuffle": lambda n: {"shuffle": True},
    "generator": lambda n: {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
    "weighted": lambda n: {"sampler": data.WeightedRandomSampler([1.0] * n, n + 2)},
    "distributed": lambda n: {"sampler": data.DistributedSampler(range(n), 2, 1)},
    "lazy": lambda n: {"sampler": LazySampler(n)},
    "eager": lambda n: {"sampler": EagerSampler(n)},
    "buckets": lambda n: {"batch_sampler": Buckets(n)},
}


@st.composite
def recipes(draw):
    kind = draw(st.sampled_from([Calls, Calls, Bulk, Stream]))
    length, row = draw(st.integers(1, 24)), draw(st.sampled_from(list(ROWS)))
    order = "sequential" if kind is Stream else draw(st.sampled_from(list(ORDERS)))
    arguments = {"num_workers": draw(st.integers(0, 3))}
    if order != "buckets":
        arguments["batch_size"] = draw(st.sampled_from([1, 2, 3, 5, 8, None]))
        arguments["drop_last"] = bool(arguments["batch_size"]) and draw(st.booleans())
    if arguments["num_workers"]:
        arguments["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))
        arguments["persistent_workers"] = draw(st.booleans())
        arguments["worker_init_fn"] = draw(st.sampled_from([None, np.random.seed]))
    # How far a stream's persistent workers got in an abandoned epoch is a race in torch.
    can_stop = not (kind is Stream and arguments.get("persistent_workers"))
    stop = draw(st.sampled_from([None, 2])) if can_stop else None
    return kind, length, row, order, draw(st.sampled_from(list(COLLATES))), arguments, stop


def history(kind, length, row, order, collate, arguments, stop):
    """All that a training loop could see in three epochs."""
    seed_all(1)
    loader = DataLoader(
        kind(length, ROWS[row]), collate_fn=COLLATES[collate], **ORDERS[order](length), **arguments
    )
    seen = [len(loader)]
    for limit in (stop, None, None):
        iterator = iter(loader)
        seen.append(draws())
        seen += [(batch, draws()) for batch in itertools.islice(iterator, limit)]
    generator = loader.generator.get_state() if loader.generator else None
    return [seen, rng_state(), generator]


@pytest.mark.timeout(500)  # Hundreds of forks, of a process that may be large.
@settings(max_examples=60)
@given(recipes())
def test_a_scope_changes_nothing_that_the_training_loop_can_see(recipe):
    expected = history(*recipe)
    with shim.to_device_dataloader(strict=True) as scope:
        got = history(*recipe)
    assert len(scope.loaders) == 1
    assert_same(got, expected)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods_give_what_torch_gives_under_fork(method):
    def epochs(build, context):
        seed_all(2)
        dataset = data.StackDataset(Noisy(20), data.TensorDataset(torch.rand(20, 5000)))
        loader = build(
            dataset,
            3,
            True,
            num_workers=2,
            persistent_workers=True,
            multiprocessing_context=context,
        )
        return [list(loader), list(loader)]

    assert_same(epochs(make, method), epochs(DataLoader, "fork"))


@pytest.mark.parametrize("workers", [0, 1])
def test_large_batches_keep_torchs_memory_format_and_dtype(workers):
    rows = {
        "channels last": lambda i: torch.full((200, 200, 3), float(i)).permute(2, 0, 1),
        "mixed": lambda i: torch.full((100_000,), i, dtype=(torch.float, torch.double)[i % 2]),
        "plain": lambda i: torch.full((100_000,), float(i)),
    }
    for row in rows.values():
        pair = [build(Calls(12, row), 4, num_workers=workers) for build in (make, DataLoader)]
        for got, expected in zip(*pair, strict=True):
            assert (got.dtype, got.stride()) == (expected.dtype, expected.stride())
            assert torch.equal(got, expected)


def test_gradients_flow_through_large_inline_batches():
    weights = torch.zeros(4, 100_000, requires_grad=True)
    next(iter(make(data.TensorDataset(weights), 4)))[0].sum().backward()
    assert weights.grad.eq(1).all()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.fork
def test_a_type_registered_with_default_collate_is_honoured(workers, monkeypatch):
    from torch.utils.data._utils.collate import default_collate_fn_map

    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda rows, **_: sum(rows))
    loader = make(torch.arange(4), 2, num_workers=workers)
    assert [batch.item() for batch in loader] == [1, 5]


def test_an_iterator_has_the_loaders_length_and_stays_exhausted():
    iterator = iter(make(range(10), 4, num_workers=1))
    assert len(iterator) == len(list(iterator)) == 3
    assert list(iterator) == []


def test_attributes_changed_between_epochs_take_effect():
    loader = make(Calls(2, worker_facts), None)
    assert list(loader) == [[0], [1]]
    loader.num_workers, loader.collate_fn = 1, len
    assert list(loader) == [5, 5]
