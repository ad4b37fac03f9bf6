"""Promise 5: a failure is an exception at next(), never a hang or a short epoch."""

import os
import threading
import time

import pytest

import shim
from tests.support import Calls, make


def failing(at, action):
    return Calls(8, lambda i: action() if i == at else i)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_comes_in_order_and_the_caller_may_go_on(workers):
    iterator = iter(make(failing(2, lambda: {}["key"]), None, num_workers=workers))
    assert [next(iterator), next(iterator)] == [0, 1]
    with pytest.raises(KeyError, match="key"):
        next(iterator)
    assert list(iterator) == [3, 4, 5, 6, 7]


@pytest.mark.parametrize("workers", [0, 2])
def test_stop_iteration_from_a_sample_is_an_error(workers):
    with pytest.raises(shim.ShimError, match="raised StopIteration"):
        list(make(failing(5, lambda: next(iter(()))), num_workers=workers))


def test_a_failing_worker_init_fn_is_raised():
    with pytest.raises(ZeroDivisionError, match="worker process 0"):
        list(make(range(4), num_workers=1, worker_init_fn=lambda worker: 1 / worker))


def test_a_batch_that_cannot_be_pickled_is_an_error():
    with pytest.raises(shim.ShimError, match=r"cannot be pickled.*lock"):
        list(make(failing(1, threading.Lock), None, num_workers=1))


def test_a_dead_worker_is_an_error():
    with pytest.raises(RuntimeError, match="exited with code 3"):
        list(make(failing(1, lambda: os._exit(3)), None, num_workers=2))


def test_timeout_is_honoured():
    with pytest.raises(RuntimeError, match=r"timed out after 0\.5 seconds"):
        list(make(failing(1, lambda: time.sleep(60)), None, num_workers=2, timeout=0.5))
