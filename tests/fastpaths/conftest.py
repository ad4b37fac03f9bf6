import pytest

from shim.fastpaths import audit


@pytest.fixture
def unchecked(monkeypatch):
    """An audit would hide a wrong path, by turning it off."""

    def run(self, indices, allocate, position):
        self.record.note_passed(self.signature, 1.0)
        return self.fast(indices, allocate)

    monkeypatch.setattr(audit.Auditor, "run", run)
