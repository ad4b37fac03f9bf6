import multiprocessing
import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch.utils.data import DataLoader

from shim.backends import registry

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
