"""Capping the thread pools of BLAS and OpenCV, which would each take every CPU in every worker."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import threadpoolctl

T = TypeVar("T")
_BLAS_VARIABLES = tuple(f"{name}_NUM_THREADS" for name in ("OMP", "OPENBLAS", "MKL", "BLIS"))
_MOST_BY_DEFAULT = 64  # OpenBLAS is built with this limit.


class _Pool(NamedTuple):
    name: str
    get: Callable[[], int]
    set: Callable[[int], object]
    defaults: range  # Any other size is the user's choice.
    affects_results: bool


@functools.lru_cache(1)
def _pools(modules: int) -> list[_Pool]:
    """Find the pools whose size no environment variable sets.

    The search takes milliseconds. `modules` is the number of imported modules, which as the key of
    the cache makes the search run again only after an import.
    """
    pools = []
    cpus = os.cpu_count() or 1
    if not any(map(os.environ.get, _BLAS_VARIABLES)):
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cpus
        # Some BLAS libraries count cores, and others count hardware threads.
        defaults = range(min(usable // 2, _MOST_BY_DEFAULT), cpus + 1)
        libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
        for blas in libraries:
            pool = _Pool(blas.filepath, blas.get_num_threads, blas.set_num_threads, defaults, True)
            pools.append(pool)
    cv2: Any = sys.modules.get("cv2")
    if hasattr(cv2, "getNumberOfCPUs") and not os.environ.get("OPENCV_FOR_THREADS_NUM"):
        defaults = range(cv2.getNumberOfCPUs(), cpus + 1)
        pools.append(_Pool("cv2", cv2.getNumThreads, cv2.setNumThreads, defaults, False))
    return pools


def _cap(pools: list[_Pool]) -> list[tuple[_Pool, int]]:
    """Give one thread to each pool that has a default size, and return those with their sizes."""
    capped = []
    for pool in pools:
        size = pool.get()
        if size in pool.defaults and size > 1:
            capped.append((pool, size))
    for pool, _ in capped:
        pool.set(1)
    return capped


def call_capped(function: Callable[[Any], T], argument: object) -> T:
    """Call `function` with BLAS on one thread, as in a worker.

    A sum that is split between threads is rounded differently.
    """
    capped = _cap([pool for pool in _pools(len(sys.modules)) if pool.affects_results])
    try:
        return function(argument)
    finally:
        for pool, size in capped:
            pool.set(size)


@contextlib.contextmanager
def capped_for_forks() -> Iterator[None]:
    """Cap the pools while workers are forked, so that the workers inherit the cap.

    After a fork it is too late: OpenBLAS would start threads, and OpenCV would wait for lost ones.
    """
    capped = _cap(_pools(len(sys.modules)))
    try:
        yield
    finally:
        for pool, size in capped:
            pool.set(size)


class WorkerCap:
    """Caps each of a worker's pools only once, so that a size that the user's code sets stays."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._modules = 0

    def cap_new_pools(self) -> None:
        modules = len(sys.modules)
        if modules != self._modules:
            pools = _pools(modules)
            self._modules = modules
            _cap([pool for pool in pools if pool.name not in self._seen])
            self._seen.update(pool.name for pool in pools)
