"""What Windows lacks, taken away here. Nothing has been run on Windows itself."""

import os
import signal

import pytest

from shim.memory import arena
from tests.support import Calls, Filled, holds, make


def test_a_terminated_worker_is_described_without_sigkill(monkeypatch):
    def terminate(index):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)

    class Signals:
        """The module, as the code that describes a death sees it there."""

        def __getattr__(self, name):
            return getattr(signal, name if name != "SIGKILL" else "no SIGKILL")

    monkeypatch.setattr("shim.engines.process.handle.signal", Signals())
    with pytest.raises(RuntimeError, match="was killed by SIGTERM while loading"):
        list(make(Calls(1, terminate), num_workers=1, options={"max_restarts": 0}))


def test_without_shared_memory_batches_arrive_and_the_report_says_how(monkeypatch):
    monkeypatch.setattr(arena, "CAN_SHARE", False)
    arguments = {"multiprocessing_context": "forkserver", "options": {"cache": True}}
    loader = make(Filled(4, 100_000), 2, num_workers=1, **arguments)
    assert all(holds(batch, (2 * n, 2 * n + 1)) for n, batch in enumerate(loader))
    assert "batches are copied through a socket" in loader.report()
    assert "it is off, since it has no room in shared memory" in loader.report()
