"""Promise 3, in the company of other libraries that patch the same methods."""

import contextlib
import functools
from unittest import mock

import pytest
import wrapt
from torch.utils.data import DataLoader

import shim


def is_taken():
    return isinstance(DataLoader(range(2)), shim.DeviceDataLoader)


@contextlib.contextmanager
def restoring():
    saved = dict(vars(DataLoader))
    try:
        yield saved["__init__"]
    finally:
        for name in set(vars(DataLoader)) - set(saved):
            delattr(DataLoader, name)
        DataLoader.__init__, DataLoader.__setattr__ = saved["__init__"], saved["__setattr__"]


def lightning():
    utilities = pytest.importorskip("lightning.fabric.utilities.data")
    return utilities._replace_dunder_methods(DataLoader, "dataset")  # noqa: SLF001


@pytest.mark.parametrize(
    "steps", ["+us +pl -pl -us", "+pl +us -us -pl", "+us +pl -us -pl", "+pl +us -pl -us"]
)
def test_any_interleaving_with_lightnings_patch_restores_the_original(steps):
    managers = {"us": shim.to_device_dataloader(), "pl": lightning()}
    original = vars(DataLoader)["__init__"]
    for number, step in enumerate(steps.split()):
        if step[0] == "+":
            managers[step[1:]].__enter__()
        else:
            managers[step[1:]].__exit__(None, None, None)
        if number == 1:
            assert is_taken()
            assert hasattr(DataLoader(range(2)), "__pl_saved_args")
    assert vars(DataLoader)["__init__"] is original


def test_a_new_scope_mends_a_patch_that_another_library_undid():
    other = lightning()
    other.__enter__()
    with shim.to_device_dataloader():
        other.__exit__(None, None, None)
        with shim.to_device_dataloader():
            assert is_taken()


def with_closure(calls):
    inner = DataLoader.__init__

    @functools.wraps(inner)
    def wrapper(*args, **kwargs):
        calls.append(1)
        inner(*args, **kwargs)

    DataLoader.__init__ = wrapper


def with_wrapt(calls):
    def wrapper(wrapped, instance, args, kwargs):
        calls.append(1)
        wrapped(*args, **kwargs)

    wrapt.wrap_function_wrapper(DataLoader, "__init__", wrapper)


@pytest.mark.parametrize("patch", [with_closure, with_wrapt])
def test_a_patch_that_stays_keeps_working_with_ours_gone_from_under_it(patch):
    calls = []
    with restoring() as original:
        with shim.to_device_dataloader():
            patch(calls)
            assert is_taken()
        assert vars(DataLoader)["__init__"].__wrapped__ is original
        assert not is_taken()
        assert calls == [1, 1]


def test_our_wrapper_removes_itself_if_somebody_puts_it_back():
    original, patcher = DataLoader.__init__, mock.patch.object(DataLoader, "__init__", print)
    with shim.to_device_dataloader():
        patcher.start()
    patcher.stop()
    assert not is_taken()
    assert DataLoader.__init__ is original
