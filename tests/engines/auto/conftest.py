import itertools

import pytest

from shim.engines.auto.tuner import Tuner
from shim.memory import limits


@pytest.fixture
def restless(monkeypatch):
    """A tuner that tries every count that it may, two batches at a time."""
    monkeypatch.setattr(limits, "cpus", lambda: 2)
    ticks = itertools.count(1)

    def note(self, *timings):
        if next(ticks) % 2 == 0:
            counts = [count for count in self._counts if count <= 2]
            self.move_to(counts[(counts.index(self.count) + 1) % len(counts)])

    monkeypatch.setattr(Tuner, "note", note)
