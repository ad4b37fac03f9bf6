"""Subclasses that keep one endless iterator over themselves."""

import itertools
import weakref

import pytest
from torch.utils.data import DataLoader

import shim
from tests.support import lists, make


class Again:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class StartsAnew(DataLoader):
    """It keeps no iterator, so each of its epochs is one of ours."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        object.__setattr__(self, "batch_sampler", Again(self.batch_sampler))

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        return itertools.islice(super().__iter__(), len(self))


class StartsWhenRead(StartsAnew):
    loop = None

    def __iter__(self):
        if self.loop is None:
            self.loop = super(StartsAnew, self).__iter__()
        for _ in range(len(self)):
            yield next(self.loop)


class StartsAtOnce(StartsWhenRead):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.loop = super(StartsAnew, self).__iter__()


class StartsAsYoloResets(StartsWhenRead):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.loop = self._get_iterator()


def build(cls):
    with shim.to_device_dataloader(seed=0):
        return cls(range(12), 3, shuffle=True)


@pytest.mark.parametrize("has_been_read", [False, True])
@pytest.mark.parametrize("stop", [1, 4])
@pytest.mark.parametrize("cls", [StartsWhenRead, StartsAtOnce, StartsAsYoloResets])
@pytest.mark.filterwarnings("error::UserWarning")
def test_it_resumes_within_its_own_epoch(cls, stop, has_been_read):
    whole, cut, resumed = (build(cls) for _ in range(3))
    _, second, third = (lists(whole) for _ in range(3))
    list(cut), list(itertools.islice(cut, stop))
    if has_been_read:
        next(iter(resumed))
    between = build(cls)
    between.load_state_dict(cut.state_dict())
    resumed.load_state_dict(between.state_dict())
    if stop < 4:
        assert lists(resumed) == second[stop:]
    assert lists(resumed) == third
    assert type(resumed).__name__ == cls.__name__
    watched = weakref.ref(resumed)
    del resumed
    assert watched() is None


def test_one_that_keeps_no_iterator_follows_set_epoch():
    whole, resumed = build(StartsAnew), build(StartsAnew)
    list(whole)
    resumed.load_state_dict(whole.state_dict())
    resumed.set_epoch(1)
    assert lists(resumed) == lists(whole)


def test_an_iterator_from_before_a_load_says_that_it_does_not_follow():
    loader = make(range(12), 3)
    state, batches = loader.state_dict(), iter(loader)
    next(batches)
    loader.load_state_dict(state)
    with pytest.warns(UserWarning, match="made before load_state_dict"):
        assert next(batches).tolist() == [3, 4, 5]
    assert next(iter(loader)).tolist() == [0, 1, 2]
