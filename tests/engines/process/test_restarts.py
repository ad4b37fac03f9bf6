"""Workers that die."""

import ctypes
import faulthandler
import functools
import multiprocessing
import os
import random
import signal
import threading
import time
import warnings

import pytest
import torch
from torch.utils import data

from shim.memory.arena import Arena
from tests import chaos
from tests.loader.test_state import Stateful
from tests.support import (
    START_METHODS,
    Calls,
    Noisy,
    Stream,
    assert_same,
    eventually,
    flat,
    is_running,
    make,
    own_pid,
)

pytestmark = pytest.mark.filterwarnings("ignore:DataLoader worker")


@pytest.fixture(params=START_METHODS)
def workers(request):
    return {"num_workers": 2, "multiprocessing_context": request.param}


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    faulthandler.disable()
    ctypes.string_at(0)


def leave():
    os._exit(7)


def once(flag, action):
    try:
        flag.touch(exist_ok=False)
    except FileExistsError:
        return
    action()


def noisy_row(folder, places, action, index):
    if index in places:
        once(folder / str(index), action)
    return Noisy(0)[index]


def dying(kind, folder, places, action=kill, length=24):
    return kind(length, functools.partial(noisy_row, folder, places, action))


@pytest.mark.parametrize(
    ("action", "story"), [(kill, "SIGKILL"), (segfault, "SIGSEGV"), (leave, "exited with code 7")]
)
def test_a_dead_worker_is_restarted_and_the_epoch_is_identical(workers, tmp_path, action, story):
    loader = make(dying(Calls, tmp_path, {7}, action), 3, True, options={"seed": 0}, **workers)
    with pytest.warns(UserWarning, match=rf"{story}.* loading the sample at index 7.*restarted"):
        assert_same(list(loader), list(make(Noisy(24), 3, True, options={"seed": 0})))
    assert loader.stats.restarts == 1


def test_without_a_seed_no_row_is_lost_and_no_draw_is_repeated(workers, tmp_path):
    rows = torch.cat(list(make(dying(Calls, tmp_path, {13, 20}), 3, **workers)))
    assert rows[:, 0].tolist() == list(range(24))
    assert len(rows[:, 1:].unique()) == 72


def large(index):
    return os.getpid(), torch.full((2_000_000,), index, dtype=torch.int32)


def test_a_worker_killed_in_the_middle_of_a_reply(workers, monkeypatch):
    # With no pool, a reply is far larger than its socket, so the worker is stuck in sending it.
    monkeypatch.setattr(Arena, "create", lambda size, shared: None)
    iterator = iter(make(Calls(6, large), None, **workers))
    pid, _ = next(iterator)
    time.sleep(0.3)
    os.kill(pid, signal.SIGKILL)
    assert [row.unique().tolist() for _, row in iterator] == [[1], [2], [3], [4], [5]]


def poisoned(index):
    return segfault() if index == 9 else index


@pytest.mark.parametrize("limit", [0, 2])
def test_past_max_restarts_the_error_comes_in_order_with_the_signal_and_sample(workers, limit):
    loader = make(Calls(16, poisoned), 2, options={"max_restarts": limit}, **workers)
    iterator = iter(loader)
    assert flat(next(iterator) for _ in range(4)) == list(range(8))
    for _ in range(2):
        start = r"^DataLoader worker \(pid\(s\) \d+\) exited unexpectedly"
        with pytest.raises(RuntimeError, match=rf"{start}.*SIGSEGV.*index 9.*restarts is {limit}"):
            next(iterator)
    assert loader.stats.restarts == limit


def test_persistent_workers_killed_between_epochs_are_replaced(workers):
    options = {"max_restarts": 1}
    loader = make(Calls(8, own_pid), 2, persistent_workers=True, options=options, **workers)
    for _ in range(2):
        pids = set(flat(loader))
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        assert eventually(lambda: not any(map(is_running, pids)))  # noqa: B023
    assert len(set(flat(loader)) - pids) == 2
    assert loader.stats.restarts == 4


def own_pid_and_parent(index):
    return os.getpid(), os.getppid()


@pytest.mark.skipif("forkserver" not in START_METHODS, reason="It needs a fork server.")
def test_a_death_between_epochs_is_seen_before_a_slow_fork_server_reports_it():
    workers = {"num_workers": 2, "multiprocessing_context": "forkserver"}
    dataset = Calls(8, own_pid_and_parent)
    loader = make(dataset, None, persistent_workers=True, options={"max_restarts": 0}, **workers)
    pids, (server, *_) = zip(*loader, strict=True)
    os.kill(server, signal.SIGSTOP)
    go_on = threading.Timer(0.5, os.kill, (server, signal.SIGCONT))
    try:
        for pid in set(pids):
            os.kill(pid, signal.SIGKILL)
        assert eventually(lambda: not any(map(is_running, pids)))
    finally:
        go_on.start()
    with pytest.warns(UserWarning, match="SIGKILL.*restarted"):
        assert len(list(loader)) == 8


def fork_then_die():
    if os.fork() == 0:
        time.sleep(3)
        os._exit(0)
    kill()


def test_a_death_is_noticed_though_the_workers_own_child_keeps_its_socket_open(tmp_path):
    loader = make(dying(Calls, tmp_path, {3}, fork_then_die), 3, num_workers=1, timeout=2.5)
    assert len(torch.cat(list(loader))) == 24


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("mode", ["sync", "async_rebatched"])
def test_a_stream_is_replayed_to_where_its_worker_died(workers, tmp_path, seed, mode):
    def run(places):
        torch.manual_seed(0)
        options = {"seed": seed, "mode": mode}
        loader = make(dying(Stream, tmp_path, places, length=26), 3, options=options, **workers)
        return list(loader), loader.stats.restarts

    assert_same(run({0, 7, 25}), (run(set())[0], 3))


class Dying(Stateful):
    """It shows a replay, by failing if a row of its first batch is read twice."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def __iter__(self):
        for row in super().__iter__():
            if row[0] < 3:
                (self.folder / f"read {row[0]}").touch(exist_ok=False)
            if row[0] == 6:
                once(self.folder / str(row[0]), kill)
            yield row


def test_a_stream_with_its_own_state_restarts_from_it(workers, tmp_path):
    loader = make(Dying(tmp_path), 3, options={"seed": 0}, **workers)
    assert_same(list(loader), list(make(Stateful(), 3, options={"seed": 0}, **workers)))
    assert loader.stats.restarts == 1


def entropy(folder, place, index):
    if index == place:
        once(folder / "died", kill)
    return int.from_bytes(os.urandom(6))


@pytest.mark.parametrize("place", [1, 7])
def test_a_stream_that_cannot_be_replayed_exactly_raises(workers, tmp_path, place):
    loader = make(Stream(24, functools.partial(entropy, tmp_path, place)), 3, **workers)
    with pytest.raises(RuntimeError, match="gives other rows when it is read again"):
        list(loader)


class Uneven(data.IterableDataset):
    def __iter__(self):
        return (os.getpid() for _ in range(20 if data.get_worker_info().id else 1))


def test_a_worker_whose_stream_has_ended_may_die():
    iterator = iter(make(Uneven(), None, num_workers=2))
    pid, *_ = (next(iterator) for _ in range(6))
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: not is_running(pid))
    assert len(list(iterator)) == 15


@pytest.mark.parametrize("method", START_METHODS)
def test_random_kills_change_no_batch(method):
    result = chaos.run(kills=30, method=method, seed=0)
    assert result.restarts >= 15
    assert result.batches > 0


class CountsEpochs(data.IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        order = random.Random(self.passes).sample(range(40), 40)
        return ((row, os.getpid()) for row in order[data.get_worker_info().id :: 2])


def test_a_streams_persistent_workers_stay_in_step_after_a_death(workers):
    loader = make(CountsEpochs(), None, persistent_workers=True, **workers)
    pid = list(loader)[-1][1]
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: len(multiprocessing.active_children()) == 1)
    assert sorted(row for row, _ in loader) == list(range(40))


class StateWithoutItsOrder(data.IterableDataset):
    def __init__(self, folder):
        self.folder, self.at = folder, 0

    def __iter__(self):
        order = random.sample(range(20), 20)
        while self.at < 20:
            if self.at == 13 and self.folder:
                once(self.folder / "died", kill)
            self.at += 1
            yield order[self.at - 1]

    def state_dict(self):
        return self.at

    def load_state_dict(self, state):
        self.at = state


@pytest.mark.parametrize("seed", [0, None])
def test_a_state_that_does_not_restore_the_stream_leads_to_a_full_replay(tmp_path, seed):
    def run(folder):
        torch.manual_seed(0)
        return flat(make(StateWithoutItsOrder(folder), 3, num_workers=1, options={"seed": seed}))

    assert run(tmp_path) == run(None)


def test_a_worker_that_drained_a_shared_source_before_its_first_reply_is_an_error(tmp_path):
    class TakesTheShard(data.IterableDataset):
        def __iter__(self):
            once(tmp_path / "taken", kill)
            yield from ()

    with pytest.raises(RuntimeError, match="gives other rows"):
        list(make(TakesTheShard(), 4, num_workers=1))


def test_a_warning_that_is_made_an_error_costs_no_batch(tmp_path):
    batches, seen = iter(make(dying(Calls, tmp_path, {0}), 3, num_workers=1)), []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="restarted"):
            seen.extend(batches)
    assert torch.cat([*seen, *batches])[:, 0].tolist() == list(range(24))


class DiesWhenUnpickled:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return once, (self.folder / "died", kill)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_that_dies_while_it_reads_a_large_dataset_is_restarted(tmp_path, method):
    dataset = Calls(4, int)
    dataset.bulk = DiesWhenUnpickled(tmp_path), list(map(str, range(200_000)))
    loader = make(dataset, num_workers=1, multiprocessing_context=method)
    assert (flat(loader), loader.stats.restarts) == ([0, 1, 2, 3], 1)


def test_with_a_seed_a_worker_whose_shard_is_empty_may_die_before_its_first_reply(tmp_path):
    class OneShard(data.IterableDataset):
        def __iter__(self):
            if data.get_worker_info().id:
                once(tmp_path / "died", kill)
                return iter(())
            return iter(range(8))

    with pytest.warns(UserWarning, match="found its stream empty"):
        assert flat(make(OneShard(), 4, num_workers=2, options={"seed": 0})) == list(range(8))
