import abc
import copy
import gc
import inspect
import multiprocessing
import pickle
import threading
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

import shim
from shim import DeviceDataLoader, Options, to_device_dataloader
from tests.support import Calls, Noisy, assert_same, flat, is_running, lists, make, own_pid


class Doubling(DataLoader, abc.ABC):
    """Like PyG's loader: its own signature, and overrides that call super()."""

    def __init__(self, dataset, size=2, **arguments):
        arguments.pop("batch_size", None)
        super().__init__(dataset, batch_size=size, **arguments)
        self.size = size

    def __iter__(self):
        return (batch * 2 for batch in super().__iter__())


class ByName(DataLoader):
    __slots__ = ("extra",)

    def __init__(self, *args, **arguments):
        DataLoader.__init__(self, *args, **arguments)
        self.extra, self.options, self.stats = 1, "mine", "mine too"


def test_a_subclass_keeps_its_type_and_overrides():
    with to_device_dataloader(last_batch="drop"):
        loader = Doubling(range(5))
    assert all(isinstance(loader, cls) for cls in (Doubling, DeviceDataLoader, DataLoader))
    assert lists(loader) == [[0, 2], [4, 6]]
    assert loader.stats.rows == 4
    assert list(inspect.signature(type(loader)).parameters) == ["dataset", "size", "arguments"]


def test_a_subclass_may_use_our_attribute_names():
    with to_device_dataloader(last_batch="drop"):
        loader = ByName(range(5), 2)
    for each in (loader, copy.copy(loader), type(loader)(range(5), 2)):
        assert (each.extra, each.options, each.stats) == (1, "mine", "mine too")
        assert lists(each) == [[0, 1], [2, 3]]


def test_a_subclass_that_starts_iterating_in_its_constructor():
    class Endless(DataLoader):
        def __init__(self, *args, **arguments):
            super().__init__(*args, **arguments)
            self.iterator = super().__iter__()

    with to_device_dataloader():
        loader = Endless(range(4), 2, num_workers=1)
    assert lists(loader.iterator) == [[0, 1], [2, 3]]
    assert loader.stats.batches == 2


def test_device_data_loader_takes_torchs_arguments_in_torchs_order():
    names = list(inspect.signature(DeviceDataLoader).parameters)
    assert names == [*inspect.signature(DataLoader).parameters, "options"]
    assert lists(DeviceDataLoader(range(5), 2, False, [4, 3, 2])) == [[4, 3], [2]]


def test_a_device_data_loader_in_a_scope_applies_its_own_options_over_the_scopes_once():
    with to_device_dataloader(device_iterations=2, seed=1) as scope:
        loader = DeviceDataLoader(range(12), 2, options=Options(device_iterations=3))
    assert (loader.combined_batch_size, loader.options.seed) == (6, 1)
    assert scope.loaders == [loader]


@pytest.mark.parametrize("cls", [DataLoader, Doubling])
def test_a_rebuild_from_the_type_keeps_the_options_in_or_out_of_a_scope(cls):
    with to_device_dataloader(device_iterations=2, last_batch="drop"):
        loader = cls(range(9), batch_size=2)
    outside = type(loader)(loader.dataset, batch_size=loader.batch_size)
    with to_device_dataloader(last_batch="pad", device_iterations=4):
        inside = type(loader)(loader.dataset, batch_size=loader.batch_size)
    assert type(outside) is type(inside) is type(loader)
    assert lists(outside) == lists(inside) == lists(loader)
    assert [len(batch) for batch in loader] == [4, 4]


def test_a_rebuild_around_the_batch_sampler_does_not_combine_twice():
    with to_device_dataloader(device_iterations=2, last_batch="drop"):
        for first in (DataLoader(range(9), 2), DataLoader(range(9), batch_sampler=[[0, 1]] * 5)):
            second = DataLoader(first.dataset, batch_sampler=first.batch_sampler)
            assert [len(batch) for batch in second] == [4, 4]
            assert len(second) == 2


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("cls", [DataLoader, Doubling])
def test_a_copy_made_in_mid_use_goes_on_from_the_same_epoch(cls, clone):
    with to_device_dataloader(seed=0):
        loader = cls(Noisy(6), batch_size=2, shuffle=True, num_workers=1, persistent_workers=True)
    list(loader)
    twin = clone(loader)
    assert type(twin) is type(loader) is clone(type(loader))
    assert_same(list(twin), list(loader))
    assert twin.stats.batches == loader.stats.batches == 6


class Owner:
    def __init__(self):
        self.loader = make(range(4), 2, options={"device_transform": self.transform})

    def transform(self, batch):
        return batch + 1


def test_the_class_cache_keeps_nothing_alive():
    owner = Owner()
    assert flat(pickle.loads(pickle.dumps(owner.loader))) == [1, 2, 3, 4]
    watched = weakref.ref(owner), weakref.ref(type(owner.loader))
    del owner
    gc.collect()
    assert [ref() for ref in watched] == [None, None]


def test_adopt_changes_a_loader_in_place_and_can_be_repeated():
    loader = DataLoader(range(7), 2, drop_last=True, num_workers=1, persistent_workers=True)
    list(loader)
    assert shim.adopt(loader, Options(device_iterations=2), num_workers=0) is loader
    assert lists(loader) == [[0, 1, 2, 3]]
    shim.adopt(loader, device_iterations=3, last_batch="keep")
    assert lists(loader) == [[0, 1, 2, 3, 4, 5], [6]]
    assert loader.stats.path == "inline, general (range has its own __getitem__) -> cpu"
    shim.adopt(loader, device_iterations=1, last_batch=None, num_workers=None)
    assert (len(loader), loader.num_workers, loader.persistent_workers) == (3, 1, True)


@pytest.mark.parametrize("target", [[1, 2], torch.zeros(2), None, DataLoader])
def test_adopt_refuses_what_is_not_a_loader(target):
    with pytest.raises(TypeError, match=r"adopt takes a torch DataLoader.*to_device_dataloader"):
        shim.adopt(target)


def test_a_failed_adopt_leaves_the_loader_as_it_was():
    loader = DataLoader(range(3), None)
    with pytest.raises(shim.OptionsError, match="batch_size=None"):
        shim.adopt(loader, last_batch="pad", num_workers=2)
    assert (type(loader), loader.num_workers) == (DataLoader, 0)


def test_close_ends_the_workers_and_the_loader_can_start_again():
    loader = make(Calls(8, own_pid), 2, num_workers=2, persistent_workers=True)
    pids = set(flat(loader))
    assert set(flat(loader)) == pids
    unfinished = iter(loader)
    next(unfinished)
    loader.close()
    loader.terminate()
    assert not any(map(is_running, pids))
    with pytest.raises(RuntimeError, match="closed in the middle"):
        next(unfinished)
    assert len(flat(loader)) == 8


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_end_with_the_last_reference(persistent):
    gc.disable()
    try:
        iterator = iter(make(Calls(80, own_pid), 2, num_workers=2, persistent_workers=persistent))
        pids = flat([next(iterator), next(iterator)])
        assert all(map(is_running, pids))
        del iterator
        assert not any(map(is_running, pids))
    finally:
        gc.enable()


def test_stats_add_up_over_epochs():
    loader = make(range(10), 4, drop_last=True)
    list(loader), list(loader)
    stats = loader.stats
    assert (stats.batches, stats.rows, stats.dropped_rows, stats.padded_rows) == (4, 16, 4, 0)
    assert stats.wait_seconds > 0


class CallsGetIterator(DataLoader):
    def __iter__(self):
        return self._get_iterator()


class CallsIterByName(DataLoader):
    def __iter__(self):
        return DataLoader.__iter__(self)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("cls", [CallsGetIterator, CallsIterByName])
def test_a_subclass_that_goes_round_our_iter_still_has_its_options(cls, workers):
    with to_device_dataloader(seed=0, strict=True):
        loader = cls(Noisy(6), 2, True, **workers)
    expected = make(Noisy(6), 2, True, options={"seed": 0})
    assert [flat(loader), flat(loader)] == [flat(expected), flat(expected)]
    assert flat(copy.deepcopy(loader)) == flat(expected)


class Threads(multiprocessing.context.SpawnContext):
    """As in MONAI's ThreadDataLoader."""

    Process = threading.Thread


def test_workers_that_are_threads_are_refused_with_the_reason():
    with to_device_dataloader(), pytest.warns(UserWarning, match="are not processes"):
        assert type(DataLoader([1], num_workers=1, multiprocessing_context=Threads())) is DataLoader
    loader = make([1], num_workers=1)
    loader.multiprocessing_context = Threads()
    with pytest.raises(shim.OptionsError, match="are not processes"):
        iter(loader)
