"""The report says where the time goes, in the user's own words."""

import cProfile
import inspect
import pickle
import random
import sys
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from shim.fetch import survey
from tests.support import Calls, Noisy, Stream, assert_same, make, seed_all


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(survey, "_AFTER_SECONDS", 0)
    monkeypatch.setattr(survey, "_MEASURED_SECONDS", 1e-9)


def waits(index):
    time.sleep(0.02)
    return index


SITE = f"test_survey.py:{inspect.getsourcelines(waits)[1] + 1}"


@pytest.mark.parametrize("kind", [Calls, Stream])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.fork
def test_the_largest_call_is_named_with_the_users_line(kind, workers):
    loader = make(kind(6, waits), num_workers=workers)
    list(loader), list(loader)
    assert f"% in time.sleep ({SITE})" in loader.report().splitlines()[2]
    assert pickle.loads(pickle.dumps(loader.stats)).profile == loader.stats.profile


@pytest.mark.parametrize("version", ["transforms", "transforms.v2"])
def test_each_transform_of_a_compose_is_named_once(version):
    steps = pytest.importorskip(f"torchvision.{version}")
    inner = steps.Compose([steps.Lambda(waits), steps.GaussianBlur(31)])
    pipeline = steps.Compose([steps.RandomHorizontalFlip(), inner])
    loader = make(Calls(10, lambda index: pipeline(torch.zeros(3, 99, 99)) * random.random()))
    list(loader)
    spots = loader.stats.profile.hot_spots
    assert {"time.sleep", "GaussianBlur"} <= {spot.name for spot in spots}
    assert sum(spot.share for spot in spots) < 1.001


def test_the_cache_is_advised_for_a_reader_under_augmentation(tmp_path):
    np.savetxt(path := tmp_path / "x.txt", np.zeros(100_000))
    loader = make(Calls(10, lambda index: np.loadtxt(path)[0] + random.random()))
    list(loader), list(loader)
    assert "reads or tokenizes the same data again. Set cache=True" in loader.report()


def test_it_changes_no_batch_and_leaves_no_profiler():
    seed_all(0)
    ours = list(loader := make(Noisy(24), 2, True))
    seed_all(0)
    assert_same(ours, list(DataLoader(Noisy(24), 2, True)))
    assert loader.stats.profile.hot_spots is not None
    assert sys.getprofile() is None


def test_a_profiler_of_the_users_sees_every_sample():
    with cProfile.Profile() as profile:
        list(make(Calls(12, waits), options={"fast_paths": False}))
    assert [each.callcount for each in profile.getstats() if each.code is waits.__code__] == [12]
