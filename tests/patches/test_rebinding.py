"""Who sees a handler, and who sees the library's own function. See Note [Rebinding]."""

import concurrent.futures
import copy
import inspect
import pickle
import posixpath
import string
import threading
import types
import warnings
from unittest import mock

import cloudpickle
import pytest
import torch

from shim.patches import rebinding

BASENAME = posixpath.basename
SUBSTITUTE = string.Template.substitute
TENSOR = torch.tensor


def shout(original, *args, **kwargs):
    return original(*args, **kwargs).upper()


def plain(original, *args, **kwargs):
    return original(*args, **kwargs)


def handled(function):
    handlers = {
        rebinding.find("posixpath", "basename"): shout,
        rebinding.find("string", "Template.substitute"): shout,
        rebinding.find("torch", "tensor"): plain,
    }
    return rebinding.Handled(handlers).call(function)


def both():
    return posixpath.basename("a/b"), string.Template("c").substitute()


@pytest.fixture(autouse=True)
def all_is_restored():
    yield
    assert type(posixpath) is type(torch) is types.ModuleType
    assert vars(string.Template)["substitute"] is SUBSTITUTE
    assert both() == ("b", "c")


def test_a_call_is_handled_however_its_arguments_are_written():
    def calls(flag=True):
        return [
            *both(),
            posixpath.basename(p="d" if flag else "e"),
            posixpath.basename(*["f"], **{}),
            posixpath.basename(
                posixpath.basename("g").lower(),
            ),
            "".join(posixpath.basename(each) for each in "hi"),
        ]

    for _ in range(50):  # Python specializes code that has run often.
        assert calls() == ["b", "c", "d", "f", "g", "hi"]
    for _ in range(50):
        assert handled(calls) == ["B", "C", "D", "F", "G", "HI"]


def test_every_other_way_to_a_function_gives_the_original():
    def held():
        from posixpath import basename

        kept = posixpath.basename
        return [
            basename,
            kept,
            getattr(posixpath, "basename"),  # noqa: B009
            vars(posixpath)["basename"],
            (lambda each: each)(posixpath.basename),
            next(iter({posixpath.basename})),
            posixpath.basename or print(),
            pickle.loads(pickle.dumps(BASENAME)),
        ]

    assert all(each is BASENAME for each in handled(held))
    assert handled(lambda: posixpath.basename.__call__("a")) == "a"
    assert handled(lambda: string.Template.substitute) is SUBSTITUTE


def test_a_module_can_be_pickled_and_lacks_what_it_lacked():
    assert handled(lambda: pickle.loads(cloudpickle.dumps(posixpath))) is posixpath
    with pytest.raises(AttributeError, match="module 'posixpath' has no attribute 'nothing'"):
        handled(lambda: posixpath.nothing)


def test_a_bound_method_that_is_kept_acts_and_pickles_as_the_original():
    kept = handled(lambda: string.Template("c").substitute)
    assert kept() == pickle.loads(pickle.dumps(kept))() == copy.deepcopy(kept)() == "c"
    assert inspect.signature(kept) == inspect.signature(string.Template("c").substitute)


def test_another_thread_sees_the_originals():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(int).result() == 0  # Where threads inherit a context, it is this one.
        assert handled(lambda: pool.submit(both).result()) == ("b", "c")


def test_one_threads_end_does_not_end_anothers_handling():
    has_begun = threading.Event()
    may_go_on = threading.Event()

    def slowly():
        has_begun.set()
        may_go_on.wait()
        return both()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        slow = pool.submit(handled, slowly)
        has_begun.wait()
        assert handled(both) == ("B", "C")
        may_go_on.set()
        assert slow.result() == ("B", "C")


def test_handling_nests_and_ends_with_an_error():
    assert handled(lambda: (rebinding.unhandled(both)(), both())) == (("b", "c"), ("B", "C"))
    with pytest.raises(KeyboardInterrupt):
        handled(mock.Mock(side_effect=KeyboardInterrupt))


def test_somebody_elses_patch_is_called_and_can_be_undone():
    def patched():
        with (
            mock.patch("posixpath.basename", return_value="mine"),
            mock.patch("string.Template.substitute", return_value="too"),
        ):
            return both(), handled(both)

    assert patched() == handled(patched) == (("mine", "too"),) * 2


def test_a_function_that_is_not_the_librarys_own_is_no_target(monkeypatch):
    monkeypatch.setattr(posixpath, "dirname", lambda path: "")
    assert rebinding.find("posixpath", "dirname") is None
    assert rebinding.find("posixpath", "Nothing.here") is None
    assert rebinding.find("not imported", "anything") is None


def test_a_warning_names_the_line_that_made_the_call():
    def warns():
        return torch.tensor(torch.ones(1)), inspect.currentframe().f_lineno

    was_always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.filterwarnings("always", module=__name__)
            _, line = handled(warns)
    finally:
        torch.set_warn_always(was_always)
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, line)]
