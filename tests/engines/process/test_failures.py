"""Promise 5: a failure is an exception at next(), never a hang or a short epoch."""

import dataclasses
import errno
import functools
import threading
import time
import traceback
import warnings

import pytest
import torch
from torch.utils import data

import shim
from shim.engines import scheduler
from tests.support import START_METHODS, Calls, Stream, flat, is_running, lists, make, own_pid

EVERYWHERE = [{}, *({"num_workers": 2, "multiprocessing_context": m} for m in START_METHODS)]
everywhere = pytest.mark.parametrize("where", EVERYWHERE, ids=["inline", *START_METHODS])
in_workers = pytest.mark.parametrize("where", EVERYWHERE[1:], ids=START_METHODS)


def act_at(places, action, index):
    return action() if index in places else index


def failing(places, action, length=8, kind=Calls):
    return kind(length, functools.partial(act_at, places, action))


def text_of(error):
    return "".join(traceback.format_exception(error))


class Corrupt(Exception):
    def __init__(self, path, offset):
        super().__init__(f"{path} is corrupt at {offset}")
        self.path, self.offset, self.handle = path, offset, threading.Lock()


def corrupt():
    raise Corrupt("a.bin", 12)


def missing():
    open("/no/such/file")  # noqa: SIM115


@everywhere
def test_an_error_comes_in_order_with_its_index_and_the_caller_may_go_on(where):
    iterator = iter(make(failing({3}, corrupt), 2, **where))
    assert next(iterator).tolist() == [0, 1]
    with pytest.raises(Corrupt, match="the sample at index 3") as caught:
        next(iterator)
    error = caught.value
    assert (str(error), error.path, error.offset) == ("a.bin is corrupt at 12", "a.bin", 12)
    assert "in corrupt" in text_of(error)
    assert lists(iterator) == [[4, 5], [6, 7]]


@everywhere
def test_an_os_error_keeps_its_errno_and_file_name(where):
    with pytest.raises(FileNotFoundError) as caught:
        list(make(failing({0}, missing), **where))
    assert (caught.value.errno, caught.value.filename) == (errno.ENOENT, "/no/such/file")


@everywhere
def test_an_error_in_collate_fn_names_the_batch(where):
    with pytest.raises(TypeError, match=r"collating the samples at indices \[4, 5\]"):
        list(make(failing({4}, object), 2, **where))


def stop():
    next(iter(()))


@everywhere
def test_stop_iteration_from_a_sample_is_an_error(where):
    with pytest.raises(shim.ShimError, match="raised StopIteration") as caught:
        list(make(failing({5}, stop), **where))
    assert "index 5" in text_of(caught.value)


def divide(worker):
    return 1 / worker


@in_workers
@pytest.mark.parametrize("dataset", [range(4), Stream(4)])
def test_a_failing_worker_init_fn_ends_the_epoch(where, dataset):
    iterator = iter(make(dataset, worker_init_fn=divide, **where))
    with pytest.raises(ZeroDivisionError, match="worker process 0"):
        next(iterator)
    with pytest.raises(shim.ShimError, match="cannot go on"):
        next(iterator)


def holding_a_lock():
    return {"row": [threading.Lock()]}


def local_error():
    class Hidden(Exception):
        pass

    raise Hidden("the message")


class Unloadable:
    def __reduce__(self):
        return corrupt, ()


@in_workers
@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (holding_a_lock, shim.ShimError, r"The lock .* in the sample at index 1 cannot be pickled"),
        (local_error, shim.ShimError, r"Hidden, a class that cannot be pickled: the message"),
        (Unloadable, Corrupt, "while unpickling a batch"),
    ],
)
def test_what_cannot_be_pickled_is_named_and_costs_one_batch(where, action, kind, message):
    iterator = iter(make(failing({1}, action, 4), None, **where))
    next(iterator)
    with pytest.raises(kind, match=message):
        next(iterator)
    assert list(iterator) == [2, 3]


@pytest.mark.plain_pickle
def test_a_collate_fn_that_cannot_be_sent_to_a_worker_is_named():
    with pytest.raises(shim.ShimError, match=r"The collate_fn cannot be pickled.*lambda"):
        list(make(range(4), collate_fn=lambda rows: rows, **EVERYWHERE[-1]))


def looped(rows=None):
    batch = {"rows": []}
    batch["rows"] += [batch, batch]
    return batch


def deep():
    return functools.reduce(lambda inner, _: [inner], range(70), 0)


@everywhere
@pytest.mark.parametrize(
    "arguments",
    [
        {"dataset": failing({0}, looped)},
        {"dataset": failing({0}, deep)},
        {"dataset": range(2), "collate_fn": looped},
    ],
)
def test_a_batch_that_contains_itself_or_is_too_deep_is_an_error(where, arguments):
    with pytest.raises(ValueError, match="contains itself, or is nested more than 64 levels"):
        list(make(**arguments, **where))


def wait_on_a_lock():
    lock = threading.Lock()
    with lock:
        lock.acquire()


def pid_unless_stuck(action, index):
    return act_at({5}, action, index) * 0 + own_pid(index)


def nap():
    time.sleep(2)
    return 0


def spin_with_the_gil():
    sum(range(10**14))


@in_workers
@pytest.mark.parametrize("action", [wait_on_a_lock, spin_with_the_gil])
def test_a_timeout_names_the_sample_and_the_stack_and_the_loader_recovers(where, action):
    dataset = data.Subset(Calls(8, functools.partial(pid_unless_stuck, action)), range(8))
    order = list(range(8))
    loader = make(dataset, 2, sampler=order, timeout=30, persistent_workers=True, **where)
    loader.sampler[:] = [0, 1, 2, 3]
    pids = flat(loader)
    loader.sampler[:], loader.timeout = range(8), 1
    iterator = iter(loader)
    with pytest.raises(RuntimeError, match=rf"(?s)after 1 seconds.*index 5.*in {action.__name__}"):
        list(iterator)
    iterator.close()
    assert not any(map(is_running, pids))
    loader.sampler[:], loader.timeout = [0, 1], 30
    assert len(list(loader)) == 1


@in_workers
def test_with_no_timeout_a_long_stall_gets_one_warning(where, monkeypatch):
    loader = make(failing({5}, nap), 2, persistent_workers=True, **where)
    iterator = iter(loader)
    first = [next(iterator), next(iterator)]
    monkeypatch.setattr(scheduler, "STALL_SECONDS", 0.3)
    with pytest.warns(UserWarning, match=r"(?s)No batch has come.*index 5.*in act_at") as caught:
        assert len([*first, *iterator]) == 4
    assert len(caught) == 1


def skipping(dataset, *args, options=None, **arguments):
    return make(dataset, *args, options={"on_error": "skip", **(options or {})}, **arguments)


class Bulk(Calls):
    def __getitems__(self, indices):
        return [self.function(index) for index in indices]


@everywhere
@pytest.mark.parametrize(("action", "kind"), [(corrupt, Calls), (object, Calls), (stop, Bulk)])
def test_skip_drops_only_the_sample_that_raises(where, action, kind):
    loader = skipping(failing({1, 6}, action, kind=kind), 4, **where)
    with pytest.warns(UserWarning, match="index 1 was skipped") as caught:
        assert lists(loader) == [[0, 2, 3], [4, 5, 7]]
    caught = [each for each in caught if each.category is UserWarning]
    assert (loader.stats.skipped, loader.stats.rows, len(caught)) == ([1, 6], 6, 1)


@pytest.mark.filterwarnings("ignore:The sample at index")
class TestSkip:
    @everywhere
    def test_the_batch_size_is_kept_where_the_policy_promises_one(self, where):
        dataset = failing({1, 8}, corrupt, 10)
        dropping = skipping(dataset, 4, drop_last=True, **where)
        assert lists(dropping) == [[0, 2, 3, 0], [4, 5, 6, 7]]
        assert (dropping.stats.rows, dropping.stats.padded_rows) == (7, 1)
        padding = skipping(dataset, 4, options={"last_batch": "pad"}, **where)
        batches = list(padding)
        assert [len(rows) for rows, _ in batches] == [4, 4, 4]
        assert flat(rows[mask] for rows, mask in batches) == [0, 2, 3, 4, 5, 6, 7, 9]
        assert padding.stats.skipped == [1, 8]

    def test_a_batch_with_no_sample_left_is_left_out_unless_ranks_count_on_it(self):
        dataset = failing({0, 1}, corrupt)
        assert lists(skipping(dataset, 2)) == [[2, 3], [4, 5], [6, 7]]
        assert list(skipping(dataset, None)) == [2, 3, 4, 5, 6, 7]
        options = {"last_batch": "pad", "partition": True, "process_id": 0, "num_processes": 2}
        masks = lists(mask for _, mask in skipping(dataset, 2, options=options))
        assert masks == [[False, False], [True, True]]

    @everywhere
    def test_the_budget_is_for_each_epoch(self, where):
        dataset = failing({1, 3, 5}, corrupt)
        enough = skipping(dataset, 2, options={"max_skipped": 3}, **where)
        assert flat(enough) == flat(enough) == [0, 2, 4, 6, 7]
        with pytest.raises(shim.ShimError, match=r"max_skipped=2.*index 5, raised Corrupt: a\.bin"):
            list(skipping(dataset, 2, options={"max_skipped": 2}, **where))

    def test_a_batch_that_no_one_sample_spoils_still_raises(self):
        with pytest.raises(RuntimeError, match="equal size"):
            list(skipping(Calls(2, torch.zeros), 2))

    @pytest.mark.parametrize("mode", ["sync", "async_rebatched"])
    def test_a_stream_that_can_go_on_does(self, mode):
        loader = skipping(failing({2}, corrupt, kind=Stream), 3, options={"mode": mode})
        assert (lists(loader), loader.stats.skipped) == ([[0, 1, 3], [4, 5, 6], [7]], [2])

    def test_a_generator_that_raises_is_not_mistaken_for_a_short_stream(self):
        class Generating(data.IterableDataset):
            def __iter__(self):
                yield from (act_at({2}, corrupt, index) for index in range(8))

        with warnings.catch_warnings(), pytest.raises(Corrupt, match="cannot pass over this"):
            list(skipping(Generating()))


def test_the_rows_before_a_streams_error_are_not_lost():
    batches = iter(make(failing({6}, corrupt, 10, Stream), 4))
    first = next(batches)
    with pytest.raises(Corrupt):
        next(batches)
    assert lists([first, *batches]) == [[0, 1, 2, 3], [4, 5, 7, 8], [9]]


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


def frozen():
    raise Frozen(5)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_that_allows_no_new_attributes_arrives(workers):
    with pytest.raises(Frozen, match="index 0") as caught:
        list(make(failing({0}, frozen), num_workers=workers))
    assert caught.value.code == 5
