"""The thread pools of BLAS and OpenCV."""

import os
import sys

import numpy as np
import pytest
import threadpoolctl

from shim.fetch import native_pools
from tests.support import START_METHODS, Calls, flat, make


def blas_threads(index=0):
    found = threadpoolctl.threadpool_info()
    return max(pool["num_threads"] for pool in found if pool["user_api"] == "blas")


def opencv_threads(index=0):
    return sys.modules["cv2"].getNumThreads()


def use_two(worker):
    threadpoolctl.threadpool_limits(2, "blas")


@pytest.fixture(autouse=True)
def pools_at_their_defaults(monkeypatch):
    if blas_threads() == 1:
        pytest.skip("BLAS has one thread here anyway")
    for name in [name for name in os.environ if name.endswith("_NUM_THREADS")]:
        monkeypatch.delenv(name)
    native_pools._pools.cache_clear()  # noqa: SLF001
    yield
    native_pools._pools.cache_clear()  # noqa: SLF001


def sizes(function, options, **arguments):
    before = function()
    found = set(flat(make(Calls(4, function), options=options, **arguments)))
    assert function() == before
    return found


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("options", [{"seed": 0}, {"num_workers": 2}])
def test_workers_get_one_thread_each(method, options):
    assert sizes(blas_threads, options, num_workers=2, multiprocessing_context=method) == {1}


def test_with_a_seed_sums_are_rounded_alike_without_workers():
    assert sizes(blas_threads, {"seed": 0}) == {1}


@pytest.mark.parametrize("workers", [0, 2])
def test_with_default_options_the_pools_are_as_under_torch(workers):
    assert sizes(blas_threads, {}, num_workers=workers) == {blas_threads()}


@pytest.mark.fork
def test_the_users_own_setting_stays(monkeypatch):
    assert sizes(blas_threads, {"seed": 0}, num_workers=1, worker_init_fn=use_two) == {2}
    with threadpoolctl.threadpool_limits(more := os.cpu_count() + 1, "blas"):
        assert sizes(blas_threads, {"seed": 0}, num_workers=1) == {more}
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", str(blas_threads()))
    native_pools._pools.cache_clear()  # noqa: SLF001
    assert sizes(blas_threads, {"seed": 0}, num_workers=1) == {blas_threads()}


@pytest.mark.fork
def test_opencv_is_capped_after_the_training_process_has_used_its_pool():
    cv2 = pytest.importorskip("cv2")
    cv2.GaussianBlur(np.zeros((2000, 2000), np.uint8), (5, 5), 1)
    assert sizes(opencv_threads, {"seed": 0}, num_workers=2, timeout=60) == {1}
