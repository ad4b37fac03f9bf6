"""The thread pools inside torch. torch >= 2.4.

`torch.set_num_threads` affects other threads, and empties oneDNN's cache each time. So this uses
the calls of OpenMP and MKL, which apply to the calling thread alone.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


@functools.cache
def _setter(name: str) -> Callable[[int], int]:
    try:
        # A lookup in this library also covers those that it links to.
        return getattr(ctypes.PyDLL(torch._C.__file__), name)  # type: ignore[no-any-return]
    except (AttributeError, OSError):
        return lambda count: 0  # This build does not use that pool.


def call_on_one_thread(function: Callable[[Any], T], argument: object) -> T:
    """Call `function` with torch on one thread, as in a worker.

    A sum that is split between threads is rounded differently.
    """
    threads = torch.get_num_threads()
    if threads == 1:
        return function(argument)
    set_openmp = _setter("omp_set_num_threads")
    set_mkl = _setter("MKL_Set_Num_Threads_Local")
    mkl_threads = set_mkl(1)
    try:
        set_openmp(1)
        return function(argument)
    finally:
        set_openmp(threads)
        set_mkl(mkl_threads)
