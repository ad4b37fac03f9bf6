"""With a seed, work goes to whichever worker is free."""

import random
import time

import pytest
from torch.utils.data import get_worker_info

from tests.support import Calls, assert_same, draws, eventually, flat, make

SEED = {"seed": 0}


def test_the_others_go_on_while_one_sample_is_slow(tmp_path):
    def row(index):
        (tmp_path / str(index)).touch()
        # In turns, that batch would not even be asked for before this one is done.
        return index if index != 4 or eventually((tmp_path / "14").exists, 60) else -1

    assert flat(make(Calls(40, row), num_workers=2, options=SEED)) == list(range(40))


def test_reading_ahead_has_a_bound(tmp_path):
    def row(index):
        time.sleep(index == 0)
        (tmp_path / str(index)).touch()
        return len(list(tmp_path.iterdir()))

    assert next(iter(make(Calls(200, row), num_workers=2, options=SEED))) <= 16


@pytest.mark.parametrize("persistent", [False, True])
def test_timing_changes_no_batch_and_no_state(persistent):
    def build(workers):
        dataset = Calls(45, lambda i: time.sleep(0.06 * (workers and i % 11 == 0)) or [i, *draws()])
        arguments = {"num_workers": workers, "persistent_workers": persistent and workers > 0}
        return make(dataset, 2, True, drop_last=True, options=SEED, **arguments)

    loader, inline = build(3), build(0)
    for _ in range(2):
        for got, expected in zip(loader, inline, strict=True):
            assert_same(got, expected)
            assert loader.state_dict() == inline.state_dict()


def test_a_sampler_of_the_users_is_read_no_further_ahead():
    def drawn_at_each_step(delay):
        drawn = []
        sampler = (drawn.append(index) or index for index in range(20))
        dataset = Calls(20, lambda index: time.sleep(delay * (index % 8 == 0)) or index)
        return [len(drawn) for _ in make(dataset, sampler=sampler, num_workers=2, options=SEED)]

    assert drawn_at_each_step(0.1) == drawn_at_each_step(0)


@pytest.mark.parametrize("cause", ["no seed", "worker_init_fn", "generator"])
@pytest.mark.filterwarnings("ignore:The seed does not reach")
def test_workers_that_may_differ_keep_their_turns(cause):
    enclosed = random.Random(0) if cause == "generator" else None

    def row(index):
        time.sleep(0.1 * (index == 0))
        return get_worker_info().id + 0 * (enclosed is None)

    init = (lambda worker: None) if cause == "worker_init_fn" else None
    options = {} if cause == "no seed" else SEED
    loader = make(Calls(20, row), num_workers=2, worker_init_fn=init, options=options)
    assert flat(loader) == [0, 1] * 10
