import json
import multiprocessing
import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch.utils.data import DataLoader

from shim.backends import registry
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


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU, and is skipped without one")


@pytest.fixture(autouse=True)
def default_device(request, monkeypatch):
    """Other tests compare with torch's loader on the host, so for them there is no accelerator."""
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr(registry, "_accelerator", lambda: None)
    elif not torch.cuda.is_available():
        pytest.skip("no GPU")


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
