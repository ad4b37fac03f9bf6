import pytest
from torch.utils.data import DataLoader

import shim
from shim.engines.auto.tuner import Tuner
from tests.support import Calls, Noisy, assert_same, flat, make, own_pid, seed_all


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize("option", [False, True])
def test_it_is_as_if_the_loader_had_been_given_it(asked, option):
    with shim.to_device_dataloader(persistent_workers=option):
        loader = DataLoader(Noisy(4), 2, True, num_workers=1, persistent_workers=asked)
    results = []
    for each in (loader, DataLoader(Noisy(4), 2, True, num_workers=1, persistent_workers=option)):
        seed_all(0)
        results.append([list(each), list(each)])
    assert_same(*results)
    assert shim.adopt(loader, persistent_workers=None).persistent_workers is asked


@pytest.mark.parametrize("workers", [1, "auto"])
def test_it_keeps_workers_that_an_option_has_added(monkeypatch, workers):
    monkeypatch.setattr(Tuner, "note", lambda self, *timings: self.move_to(1))
    options = {"num_workers": workers, "persistent_workers": True}
    loader = make(Calls(8, own_pid), options=options)
    assert flat(loader)[-1:] * 8 == flat(loader)


def test_without_workers_the_report_says_that_it_does_nothing():
    assert flat(loader := make(range(2), options={"persistent_workers": True})) == [0, 1]
    assert "persistent_workers: it does nothing" in loader.report()
