import gc

import pytest

from tests.backends.cuda_model import Model


@pytest.fixture
def model(monkeypatch):
    model = Model()
    model.install(monkeypatch)
    yield model
    gc.collect()
