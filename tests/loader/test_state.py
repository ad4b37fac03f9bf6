"""Exact resume."""

import inspect
import itertools
import json
import multiprocessing
import pickle
import random
import time
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import shim
from shim.fetch import iterable
from tests.loader.test_drop_in import EagerSampler, LazySampler
from tests.support import (
    ROOT,
    Calls,
    Noisy,
    Stream,
    assert_same,
    draws,
    flat,
    is_before,
    make,
    rng_state,
    seed_all,
    through_a_file,
)


class NumpyShuffle:
    def __init__(self, length):
        self.length, self.rng = length, np.random.default_rng(1)

    def __iter__(self):
        return iter(self.rng.permutation(self.length).tolist())


ORDERS = {
    "shuffle": lambda n: {"shuffle": True},
    "generator": lambda n: {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
    "distributed": lambda n: {"sampler": data.DistributedSampler(range(n), 1, 0)},
    "eager": lambda n: {"sampler": EagerSampler(n)},
    "numpy": lambda n: {"sampler": NumpyShuffle(n)},
    "lazy": lambda n: {"sampler": LazySampler(n)},
}


def endless(loader):
    while True:
        yield from loader


def take(batches, count):
    return list(itertools.islice(batches, count))


@settings(max_examples=60)
@given(
    order=st.sampled_from(list(ORDERS)),
    policy=st.sampled_from(["keep", "drop", "pad"]),
    stops=st.lists(st.integers(0, 9), min_size=1, max_size=3),
    workers=st.lists(st.sampled_from([0, 0, 2]), min_size=4, max_size=4),
)
def test_a_seeded_run_resumes_bit_for_bit_at_any_points(order, policy, stops, workers):
    def build(count):
        options = {"seed": 0, "last_batch": policy, "device_transform": lambda b: (b, draws())}
        return make(Noisy(11), 3, num_workers=count, options=options, **ORDERS[order](11))

    expected = take(endless(build(0)), sum(stops) + 6)
    got, state = [], None
    for count, stop in zip(workers, [*stops, 6], strict=False):
        loader = build(count)
        if state is not None:
            loader.load_state_dict(state)
        got += take(endless(loader), stop)
        state = through_a_file(loader.state_dict())
    assert_same(got, expected)


def test_skipped_rows_are_not_loaded_and_prefetched_ones_are_not_counted():
    first = make(range(40), 4, True, num_workers=2, options={"seed": 0})
    seen = flat(take(first, 3))
    state, loaded = first.state_dict(), []
    assert (state["epoch"], state["batches"]) == (0, 3)
    assert len(pickle.dumps(state)) < 500
    second = make(Calls(40, lambda i: loaded.append(i) or i), 4, True, options={"seed": 0})
    second.load_state_dict(state)
    assert second.state_dict() == state
    assert sorted(flat(second) + seen) == list(range(40))
    assert len(loaded) == 28


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("order", ["shuffle", "generator", "distributed", "eager", "numpy"])
def test_without_a_seed_the_order_resumes_and_the_global_state_is_left_alone(order, workers):
    def build():
        return make(range(20), 3, num_workers=workers, **ORDERS[order](20))

    seed_all(0)
    first = build()
    if order == "distributed":
        first.sampler.set_epoch(7)
    list(first)
    iterator = iter(first)
    draws()
    take(iterator, 2)
    state = through_a_file(first.state_dict())
    assert len(pickle.dumps(state)) < 12_000
    seed_all(1)
    second, before = build(), rng_state()
    second.load_state_dict(state)
    assert flat(second) == flat(iterator)
    assert rng_state() == before


def test_a_callers_generator_carries_on_into_later_epochs_without_a_seed():
    def build():
        return make(range(9), 3, num_workers=1, persistent_workers=True, **ORDERS["generator"](9))

    first, second = build(), build()
    list(first)
    second.load_state_dict(first.state_dict())
    assert [flat(second), flat(second)] == [flat(first), flat(first)]


def test_a_sampler_that_cannot_be_replayed_gets_a_warning():
    first, second = (make(range(50), 5, sampler=LazySampler(50)) for _ in range(2))
    for _ in itertools.islice(first, 3):
        random.random()
    second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="has not repeated the order"):
        list(second)


@pytest.mark.skipif("in_order" not in inspect.signature(data.DataLoader).parameters, reason="2.6")
def test_out_of_order_delivery_resumes_with_the_batches_that_were_passed():
    release = multiprocessing.Event()
    first = make(
        Calls(12, lambda i: i if i or release.wait(30) else -1), num_workers=2, in_order=False
    )
    seen = flat(take(first, 5))
    second = make(range(12))
    second.load_state_dict(first.state_dict())
    assert sorted(seen + flat(second)) == list(range(12))


def seeded():
    return make(range(6), 2, True, options={"seed": 0})


def epoch(number):
    loader = seeded()
    loader.set_epoch(number)
    return flat(loader)


def resumed_after(batches):
    first, second = seeded(), seeded()
    first.set_epoch(1)
    take(first, batches)
    second.load_state_dict(first.state_dict())
    return second


def test_at_the_boundary_a_resume_goes_on_with_the_next_epoch():
    at_last_batch, after_loop = resumed_after(3), resumed_after(4)
    assert (at_last_batch.state_dict()["epoch"], after_loop.state_dict()["epoch"]) == (1, 2)
    for loader in (at_last_batch, after_loop):
        assert [flat(loader), flat(loader)] == [epoch(2), epoch(3)]


@pytest.mark.parametrize(
    ("batches", "named", "expected"), [(1, 1, slice(2, 6)), (3, 1, slice(0)), (1, 4, slice(6))]
)
def test_set_epoch_after_a_load_keeps_the_position_only_for_the_same_epoch(
    batches, named, expected
):
    loader = resumed_after(batches)
    loader.set_epoch(named)
    assert [flat(loader), flat(loader)] == [epoch(named)[expected], epoch(named + 1)]


def test_an_iterator_that_is_never_read_does_not_use_up_the_resume():
    loader = resumed_after(1)
    iter(loader)
    assert (len(loader), flat(loader)) == (3, epoch(1)[2:])


def test_a_batch_that_raised_counts_as_delivered():
    first, second = make(Calls(4, lambda i: 6 // (i - 1)), None), make(range(4), None)
    with pytest.raises(ZeroDivisionError):
        list(first)
    second.load_state_dict(first.state_dict())
    assert list(second) == [2, 3]


class Stateful(data.IterableDataset):
    """Workers get 7, 2 and 11 rows. It starts again once exhausted, and refuses to be replayed."""

    def __init__(self, forbidden=()):
        self.next, self.forbidden = 0, forbidden

    def __iter__(self):
        info = data.get_worker_info()
        worker = info.id if info else 2
        while self.next < (7, 2, 11)[worker]:
            row, self.next = 100 * worker + self.next, self.next + 1
            assert row not in self.forbidden
            yield torch.tensor([row, *draws()], dtype=torch.float64)
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("stop", [1, 2, 4, 5, 7])
def test_a_stream_with_its_own_state_resumes_without_replay(workers, stop, monkeypatch):
    monkeypatch.setattr(iterable, "_SNAPSHOT_PERIOD", 0)  # However slow this machine is just now.

    def build(forbidden=()):
        return make(Stateful(forbidden), 3, num_workers=workers, options={"seed": 0})

    expected = list(build())
    stop = min(stop, len(expected) - 1)
    first = build()
    seen = take(first, stop)
    second = build(torch.cat(seen)[:, 0].tolist())
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_same(seen + list(second), expected)


@pytest.mark.parametrize("mode", ["sync", "async_rebatched"])
@pytest.mark.parametrize("dataset", [Stream(20, Noisy(20).__getitem__), Stateful()])
def test_a_stream_resumes_across_its_epochs(mode, dataset):
    def build():
        return make(dataset, 3, num_workers=3, options={"seed": 0, "mode": mode})

    expected = take(endless(build()), 20)
    for stop in (0, 2, 6, 7, 8, 9, 11):
        first, second = build(), build()
        take(endless(first), stop)
        second.load_state_dict(through_a_file(first.state_dict()))
        assert_same(take(endless(second), 20 - stop), expected[stop:])


def test_an_unseeded_stream_replays_with_its_workers_old_draws():
    first, second = (make(Stream(20, Noisy(20).__getitem__), 3, num_workers=2) for _ in range(2))
    iterator = iter(first)
    take(iterator, 3)
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(iterator))


def test_a_hugging_face_stream_resumes_from_its_own_state():
    datasets = pytest.importorskip("datasets")

    def build():
        stream = datasets.Dataset.from_dict({"row": range(30)}).to_iterable_dataset(num_shards=4)
        return make(stream, 4, num_workers=2, options={"seed": 0})

    first, second = build(), build()
    iterator = iter(first)
    take(iterator, 3)
    state = through_a_file(first.state_dict())
    assert (state["stream"] is None) == is_before("datasets", 5)
    second.load_state_dict(state)
    assert_same(list(second), list(iterator))
    assert sum(len(batch["row"]) for batch in second) == 30


def test_a_stream_needs_the_same_number_of_workers():
    first = make(Stream(20), 2, num_workers=2)
    take(first, 1)
    with pytest.raises(ValueError, match="num_workers=2, but this loader has num_workers=3"):
        make(Stream(20), 2, num_workers=3).load_state_dict(first.state_dict())


def without(name):
    return lambda state: {key: value for key, value in state.items() if key != name}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: make(range(7), 2, options={"seed": 0}).state_dict(), "length=7.*length=6"),
        (lambda s: make(range(6), 3, options={"seed": 0}).state_dict(), "size=3.*size=2"),
        (lambda s: make(range(6), 2, options={"seed": 1}).state_dict(), "seed=1.*seed=0"),
        (lambda s: make(range(6), 2).state_dict(), "seed=None.*seed=0"),
        (lambda s: s | {"format": 5}, "has format 5, but this release reads formats up to 4"),
        (lambda s: s | {"batches": -4}, r"damaged.*checksum \d+.*batches=-4\) give \d+"),
        (lambda s: s | {"epoch": object()}, "damaged"),
        (lambda s: s | {"stream": 3}, "damaged"),
        (without("epoch"), r"damaged.*lacks \['epoch'\]"),
        (without("format"), "not a dataloader-shim loader state"),
        (lambda s: [s], "is a dict, but this is a list"),
    ],
)
def test_a_wrong_state_is_refused_and_changes_nothing(change, message):
    loader = resumed_after(1)
    with pytest.raises(shim.ShimError, match=message) as caught:
        loader.load_state_dict(change(loader.state_dict()))
    assert isinstance(caught.value, ValueError)
    assert flat(loader) == epoch(1)[2:]


STORED = {
    "seeded": lambda: make(Noisy(10), 2, True, options={"seed": 3}),
    "unseeded": lambda: make(range(10), 2, True),
    "partitioned": lambda: make(
        range(30),
        2,
        True,
        options={"seed": 3, "partition": True, "process_id": 1, "num_processes": 3},
    ),
    "stream": lambda: make(Stateful(), 3, num_workers=3, options={"seed": 3}),
}


@pytest.mark.parametrize("name", STORED)
def test_states_of_format_1_still_load(name):
    stored = json.loads((ROOT / "tests/fixtures/states-format-1.json").read_text())[name]
    loader = STORED[name]()
    loader.load_state_dict(stored["state"])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The sampler")
        assert flat(loader) == stored["rest"]


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_later_epochs_of_a_resumed_hugging_face_stream_are_whole(workers):
    datasets = pytest.importorskip("datasets")
    first, second = (
        make(datasets.Dataset.from_dict({"row": range(20)}).to_iterable_dataset(), 4, **workers)
        for _ in range(2)
    )
    take(first, 3)
    second.load_state_dict(first.state_dict())
    assert [len(list(second)) for _ in range(3)] == [2, 5, 5]


class Offset(data.IterableDataset):
    def __init__(self, first=0):
        self.first, self.start, self.at = first, 0, 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.at in range(start + 1, 11):
            yield self.first + self.at - 1

    def state_dict(self):
        return {"at": self.at, "first": self.first}

    def load_state_dict(self, state):
        self.start, self.first = state["at"], state["first"]


def test_a_stream_saved_at_its_short_last_batch_starts_its_next_epoch_afresh():
    first, second = make(Offset(), 4), make(Offset(), 4)
    take(first, 3)
    second.load_state_dict(first.state_dict())
    assert flat(second) == list(range(10))


def test_one_ranks_dataset_state_is_never_loaded_into_another(monkeypatch):
    first = make(Offset(), 4)
    take(first, 1)
    state = first.state_dict()
    monkeypatch.setenv("RANK", "1")
    second = make(Offset(100), 4)
    second.load_state_dict(state)
    assert flat(second) == list(range(104, 110))


def test_a_stream_that_does_not_repeat_itself_gets_a_warning():
    first, second = (make(Stream(9, lambda i: time.time()), 3, num_workers=1) for _ in range(2))
    take(first, 2)
    second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="has not repeated the rows"):
        list(second)
