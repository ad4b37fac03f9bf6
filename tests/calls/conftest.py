import pytest

from shim import native
from shim.calls import trials


@pytest.fixture(params=["avx2", "portable"])
def each_form(request, monkeypatch):
    if request.param == "avx2" and not native.USE_AVX2:
        pytest.skip("this CPU has no AVX2")
    monkeypatch.setattr(native, "USE_AVX2", request.param == "avx2")


@pytest.fixture
def always_quicker(monkeypatch):
    """The clock keeps every replacement, and compares each kind once in 50 uses."""

    def score(self, our_seconds, their_seconds, audit_seconds):
        self.comparisons += 1
        self.saved_seconds = 1.0
        self.uses_left = 50

    monkeypatch.setattr(trials.Trial, "score", score)
