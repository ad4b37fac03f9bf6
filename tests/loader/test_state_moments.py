"""`state_dict()` at awkward moments."""

import contextlib
import inspect
import itertools
import os
import signal
import sys
import threading
import time
import traceback

import numpy as np
import pytest
import torch
from torch.utils import data

import shim
from tests.engines.process.test_restarts import kill
from tests.loader.test_state import endless, take
from tests.loader.test_stream_state import Passes
from tests.support import Calls, Noisy, Stream, flat, make, through_a_file

pytestmark = pytest.mark.filterwarnings("ignore:(DataLoader worker|The sample at index)")
SEEDED = {"seed": 0}
LOADERS = {
    "shuffled": lambda: make(range(6), 2, True, options=SEEDED),
    "generator": lambda: make(range(6), 2, True, generator=torch.Generator(), options=SEEDED),
    "stream": lambda: make(Stream(6), 2, options=SEEDED),
    "stream with a state": lambda: make(Passes(), 3, options=SEEDED),
    "workers": lambda: make(range(6), 2, True, num_workers=1, options=SEEDED),
}


@contextlib.contextmanager
def at_every_call(function):
    """Python runs signal handlers as a function starts, and after a call of C code."""

    pid = os.getpid()  # A forked worker inherits the hook.

    def hook(frame, event, argument):
        is_ours = "/shim/" in frame.f_code.co_filename and os.getpid() == pid
        # Closing a generator shows as a call, but runs no handler.
        is_start = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_ours and (is_start or event == "c_return"):
            function()

    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("name", ["shuffled", "generator", "stream", "stream with a state"])
def test_a_state_taken_anywhere_resumes_with_the_next_batch(name):
    expected, loader, seen, states = (
        flat(take(endless(LOADERS[name]()), 12)),
        LOADERS[name](),
        [],
        {},
    )

    def save():
        state = loader.state_dict()
        states[len(seen), repr(state)] = state

    with at_every_call(save):
        for _ in range(2):
            for batch in loader:
                seen += batch.tolist()
    assert len(states) > 6
    for (count, _), state in states.items():
        resumed = LOADERS[name]()
        resumed.load_state_dict(through_a_file(state))
        assert flat(take(endless(resumed), 4))[:6] == expected[count : count + 6], state


@pytest.mark.parametrize("name", LOADERS)
def test_after_an_interrupt_anywhere_the_state_resumes_with_the_next_batch(name):
    expected, calls = flat(take(endless(LOADERS[name]()), 12)), itertools.count()
    with at_every_call(calls.__next__):
        list(LOADERS[name]())
    total = next(calls)
    for moment in range(total // 2, 2 * total, total // (8 if name == "workers" else 150) + 1):
        loader, seen, left = LOADERS[name](), [], iter(range(moment))

        def interrupt(left=left):
            if next(left, None) is None:
                names = [frame.f_code.co_name for frame, _ in traceback.walk_stack(None)]
                if "__del__" not in names:  # Python would only print it.
                    raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt), at_every_call(interrupt):
            for _ in range(2):
                for batch in loader:
                    seen += batch.tolist()
        assert type(torch) is type(sys)  # No function of torch's has been left rebound.
        resumed = LOADERS[name]()
        resumed.load_state_dict(loader.state_dict())
        assert (seen + flat(take(endless(resumed), 9)))[:18] == expected[:18], moment


@pytest.mark.parametrize("normals", [0, 1])
def test_an_interrupt_anywhere_leaves_numpys_generator_working(normals):
    def still_works():
        assert np.random.get_state()[1].any(), "From all zeros, a normal draw never ends."

    np.random.seed(0)
    np.random.standard_normal(normals)
    with at_every_call(still_works):
        list(make(Noisy(2), options={"seed": 0}))


class Preempted(Exception):
    pass


@pytest.fixture
def preempt():
    def handler(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # A second signal is to end the process.
        raise Preempted

    before = signal.signal(signal.SIGUSR1, handler)
    yield (
        lambda: signal.getsignal(signal.SIGUSR1) is handler and signal.raise_signal(signal.SIGUSR1)
    )
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("options", [{}, {"on_error": "skip"}, {"num_workers": "auto"}])
@pytest.mark.parametrize("where", ["dataset", "stream", "collate_fn", "sampler", "transform"])
def test_a_signal_handlers_exception_is_no_bad_sample_and_costs_no_row(preempt, where, options):
    def build(action):
        def at(place, value):
            if place == where and 9 in torch.as_tensor(value).view(-1):
                action()
            return value

        class Sampler:
            def __iter__(self):
                return (at("sampler", index) for index in range(20))

        fields = options | {"device_transform": lambda batch: at("transform", batch)}
        if where == "stream":
            return make(Stream(20, lambda index: at("stream", index)), 4, options=fields)
        return make(
            Calls(20, lambda index: at("dataset", index)),
            4,
            sampler=Sampler(),
            collate_fn=lambda rows: at("collate_fn", torch.tensor(rows)),
            options=fields,
        )

    first, second, seen = build(preempt), build(int), []
    batches = iter(first)
    with pytest.raises(Preempted):
        seen.extend(batches)
    second.load_state_dict(first.state_dict())
    assert (flat([*seen, *second]), first.stats.skipped) == (list(range(20)), [])
    with contextlib.suppress(shim.ShimError):  # It may refuse to go on, but may not end early.
        assert flat([*seen, *batches]) == list(range(20))


class Unreliable(data.IterableDataset):
    def __init__(self, action):
        self.action = action

    def __iter__(self):
        for row in range(20):
            if row == 9:
                self.action()
            yield row


def disconnect():
    raise ConnectionError


FAILURES = {
    "death": lambda fail: make(
        Calls(20, lambda i: kill() if fail and i == 9 else i),
        4,
        num_workers=2,
        options={"max_restarts": 0},
    ),
    "death in a stream": lambda fail: make(
        Unreliable(kill if fail else int), 4, num_workers=1, options={"max_restarts": 0}
    ),
    "worker_init_fn": lambda fail: make(
        range(20), 4, num_workers=2, worker_init_fn=lambda worker: 1 / (worker - fail or not fail)
    ),
    "stream": lambda fail: make(Unreliable(disconnect if fail else int), 4),
    "stream in a worker": lambda fail: make(
        Unreliable(disconnect if fail else int), 4, num_workers=1
    ),
    "too many skipped": lambda fail: make(
        Calls(20, lambda i: disconnect() if fail and i == 9 else i),
        4,
        options={"on_error": "skip", "max_skipped": 0},
    ),
}


@pytest.mark.parametrize("name", FAILURES)
def test_rows_that_a_failure_kept_from_the_loop_come_after_a_resume(name):
    first, second, seen = FAILURES[name](True), FAILURES[name](False), []
    with pytest.raises((shim.ShimError, ConnectionError, ZeroDivisionError)):
        seen.extend(first)
    second.load_state_dict(first.state_dict())
    assert flat([*seen, *second]) == list(range(20))


def test_a_stream_that_fails_while_it_is_replayed_raises():
    first, second = make(Unreliable(int), 4), make(Unreliable(disconnect), 4)
    take(first, 4)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ConnectionError):
        list(second)


@pytest.mark.parametrize("later", [0, 2])
def test_a_look_in_mid_epoch_leaves_the_state_with_the_loop(later):
    first, second = (make(range(20), 2, True, options=SEEDED) for _ in range(2))
    batches = iter(first)
    take(batches, 3)
    next(iter(first))
    take(batches, later)
    second.load_state_dict(first.state_dict())
    assert [flat(second), flat(second)] == [flat(batches), flat(first)]


def test_a_look_that_is_kept_does_not_hide_the_loops_after_it():
    loader = make(range(20), 2, options=SEEDED)
    look = iter(loader)
    next(look)
    list(loader)
    assert (loader.state_dict()["epoch"], loader.state_dict()["batches"]) == (2, 0)
    take(loader, 3)
    assert (loader.state_dict()["epoch"], loader.state_dict()["batches"]) == (2, 3)


@pytest.mark.parametrize("workers", [0, 2])
def test_without_a_seed_a_state_from_before_the_first_batch_holds_the_order(workers):
    first, second = (make(range(50), 5, True, num_workers=workers) for _ in range(2))
    batches = iter(first)
    state = through_a_file(first.state_dict())
    expected = flat(batches)
    second.load_state_dict(state)
    assert flat(second) == expected


def corrupt_at_1_and_18(index):
    return disconnect() if index in (1, 18) else index


def skipping(rank, world=2):
    share = {"partition": True, "process_id": rank, "num_processes": world}
    return make(Calls(20, corrupt_at_1_and_18), options=SEEDED | share | {"on_error": "skip"})


@pytest.mark.parametrize("saver", [0, 1])
def test_one_ranks_state_resumes_ranks_that_have_skipped_other_batches(saver):
    ranks, rows = [skipping(0), skipping(1)], []
    for steps in (4, 2, 9):
        rows += [row for loader in ranks for row in flat(itertools.islice(loader, steps))]
        state, ranks = ranks[saver].state_dict(), [skipping(0), skipping(1)]
        for loader in ranks:
            loader.load_state_dict(state)
    assert sorted(rows) == [row for row in range(20) if row not in (1, 18)]


def test_another_number_of_ranks_loses_no_row_to_skipped_batches():
    ranks, alone = [skipping(0), skipping(1)], skipping(0, 1)
    rows = [row for loader in ranks for row in flat(take(loader, 4))]
    with pytest.warns(UserWarning, match="may be repeated"):
        alone.load_state_dict(ranks[0].state_dict())
    assert set(rows + flat(alone)) == set(range(20)) - {1, 18}


@pytest.mark.parametrize("workers", [0, 2])
def test_threads_may_share_an_iterator(workers):
    batches = iter(make(Calls(200, lambda i: time.sleep(0.0005) or i), 4, num_workers=workers))
    seen = []
    threads = [threading.Thread(target=seen.extend, args=(batches,)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(flat(seen)) == list(range(200))


def test_a_look_at_the_loader_after_its_first_batch_does_not_move_the_state():
    loader = LOADERS["shuffled"]()
    batches = iter(loader)
    next(batches)
    next(iter(loader))
    resumed = LOADERS["shuffled"]()
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == flat(batches)
