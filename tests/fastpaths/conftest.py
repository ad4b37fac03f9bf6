import pytest

from shim.fastpaths import compiler


@pytest.fixture
def unchecked(monkeypatch):
    """The first-batch check would hide a wrong path, by turning it off."""
    start = compiler.FastPath.__init__

    class Everything(set):
        def __contains__(self, signature):
            return True

    def without_a_check(self, dataset, collate_fn, size, checked, *more):
        start(self, dataset, collate_fn, size, Everything(), *more)

    monkeypatch.setattr(compiler.FastPath, "__init__", without_a_check)
