"""torch's worker arguments, and when workers start."""

import inspect
import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import shim
from tests.support import Calls, Filled, Stream, assert_same, flat, holds, make, own_pid


def test_workers_start_at_the_first_next():
    before = set(multiprocessing.active_children())
    iterator = iter(make(range(40), num_workers=2))
    assert not set(multiprocessing.active_children()) - before
    next(iterator)
    assert len(set(multiprocessing.active_children()) - before) == 2


@pytest.mark.parametrize("seed", [None, 0])
def test_worker_init_fn_is_left_alone_and_can_edit_the_dataset(seed):
    def init(worker):
        get_worker_info().dataset.function = lambda i: 10 * worker + torch.get_num_threads()

    loader = make(Calls(4, int), num_workers=2, worker_init_fn=init, options={"seed": seed})
    assert loader.worker_init_fn is init
    assert flat(loader) == [1, 11, 1, 11]


def test_only_persistent_workers_keep_a_stale_dataset():
    for persistent, expected in ((False, [9]), (True, [0])):
        dataset = [0]
        loader = make(dataset, num_workers=1, persistent_workers=persistent)
        list(loader)
        dataset[0] = 9
        assert flat(loader) == expected


@pytest.mark.skipif("in_order" not in inspect.signature(DataLoader).parameters, reason="torch 2.6")
def test_out_of_order_delivery_passes_a_slow_batch():
    release = multiprocessing.Event()
    dataset = Calls(12, lambda i: i if i or release.wait(30) else -1)
    iterator = iter(make(dataset, None, num_workers=2, in_order=False))
    early = [next(iterator) for _ in range(8)]
    release.set()
    assert 0 not in early
    assert sorted([*early, *iterator]) == list(range(12))


def test_no_batch_of_an_abandoned_epoch_shows_in_the_next():
    loader = make(Filled(40, 5000), 4, num_workers=2, persistent_workers=True)
    for _ in range(5):
        next(iter(loader))
        assert holds(torch.cat(list(loader)), range(40))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"timeout": 1}, "needs workers"), ({"num_workers": 1, "prefetch_factor": 0}, "no task")],
)
def test_arguments_that_torch_refuses_when_iterating_are_refused(arguments, message):
    with pytest.raises(shim.OptionsError, match=message):
        iter(make(range(4), **arguments))


def test_overriding_the_workers_away_drops_the_arguments_that_need_them():
    arguments = {"timeout": 5, "persistent_workers": True, "multiprocessing_context": "spawn"}
    loader = make(range(2), num_workers=2, options={"num_workers": 0}, **arguments)
    assert flat(loader) == [0, 1]
    assert (loader.prefetch_factor, loader.multiprocessing_context) == (None, None)


@pytest.mark.parametrize("dataset", [Filled(16, 5000), Stream(16, Filled(16, 5000).__getitem__)])
def test_two_live_iterators_over_a_persistent_loader_are_independent(dataset):
    loader = make(dataset, 2, num_workers=2, persistent_workers=True)
    expected = list(loader)
    assert_same(list(zip(loader, loader, strict=True)), list(zip(expected, expected, strict=True)))
    assert_same(list(loader), expected)


def test_a_forgotten_iterator_does_not_cost_the_persistent_workers():
    loader = make(Calls(16, own_pid), 2, num_workers=2, persistent_workers=True)
    forgotten = iter(loader)
    pids = set(flat([next(forgotten), next(forgotten)]))
    assert set(flat(loader)) == pids
