import gc
import json
import math
import multiprocessing
import os
import pickle
import types
from multiprocessing.reduction import ForkingPickler

import cloudpickle
import pytest
import torch
from hypothesis import HealthCheck, settings
from torch.utils.data import DataLoader

from shim import Options
from shim.backends import registry
from shim.caching import files, store
from shim.calls.remembered import memo
from shim.fastpaths import race
from tests.support import torchrun

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ.pop("SHIM_DISABLE", None)
# Importing torch once, not in each worker, makes forkserver as quick to test as fork.
multiprocessing.set_forkserver_preload(["tests.support"])


def by_value(pickler, obj):
    """Tests make datasets of lambdas and local classes, which only a fork could inherit."""
    is_local = isinstance(obj, types.FunctionType | type) and "<" in obj.__qualname__
    return (pickle.loads, (cloudpickle.dumps(obj),)) if is_local else NotImplemented


@pytest.fixture(autouse=True)
def start_method(request, monkeypatch):
    """From Python 3.14 on, workers are not forked unless a test says that it needs that."""
    if (default := multiprocessing.get_start_method()) == "fork":
        yield
        return
    if request.node.get_closest_marker("fork"):
        multiprocessing.set_start_method("fork", force=True)
    elif not request.node.get_closest_marker("plain_pickle"):
        monkeypatch.setattr(ForkingPickler, "reducer_override", by_value, raising=False)
    yield
    multiprocessing.set_start_method(default, force=True)


def pytest_collection_finish(session):
    gc.freeze()  # Or each collection walks all of torch and transformers.


def pytest_configure(config):
    config.addinivalue_line("markers", "fork: its workers must inherit what the test has set up")
    config.addinivalue_line("markers", "plain_pickle: it is about what cannot be pickled")
    config.addinivalue_line("markers", "race: the clock may drop a fast path")
    config.addinivalue_line("markers", "release: a slow run that `make test-release` makes")
    config.addinivalue_line("markers", "cuda: needs a GPU, and is skipped without one")


@pytest.fixture(autouse=True)
def default_device(request, monkeypatch):
    """Other tests compare with torch's loader on the host, so they see no accelerator."""
    if request.node.get_closest_marker("cuda"):
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
    elif registry.default_kind(Options()) != "cpu":
        monkeypatch.setattr(registry, "_accelerator", lambda: None)


@pytest.fixture(autouse=True)
def no_race(request, monkeypatch):
    """Tests use tiny batches, on which the clock may well drop the very path that is under test."""
    if not request.node.get_closest_marker("race"):
        monkeypatch.setattr(race, "RACE_AFTER_BATCHES", math.inf)
        monkeypatch.setattr(race, "SEARCH_SHARE", math.inf)


@pytest.fixture
def keeps_everything(monkeypatch):
    """The cache keeps even what is cheaper than a hit, and files that were written just now."""
    monkeypatch.setattr(store, "is_worth_keeping", lambda seconds, size: True)
    monkeypatch.setattr(files, "_TICK_NANOSECONDS", -1)
    monkeypatch.setattr(files, "_COARSE_TICK_NANOSECONDS", -1)
    monkeypatch.setattr(memo, "PATIENCE", math.inf)


@pytest.fixture(autouse=True)
def torch_is_left_as_found():
    before = dict(vars(DataLoader))
    yield
    for name in ("__init__", "__setattr__"):
        assert vars(DataLoader)[name] is before[name]


@pytest.fixture(scope="module")
def failures(tmp_path_factory, request):
    """For each `check_*` function of the module, its traceback on two ranks if it failed."""
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(folder, "-m", "tests.two_ranks", request.module.__name__)
    results = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    return {name: results[0][name] + results[1][name] for name in results[0]}
