import os
import pickle
import threading

import pytest
from torch.utils.data import DataLoader

import shim
from tests.support import ROOT, flat


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    shim.uninstall()


def two_epochs_of_two_loaders():
    loaders = DataLoader(range(20), 4, True), DataLoader(range(20), 4, True)
    return [flat(loader) for loader in loaders * 2]


def test_installing_again_starts_afresh():
    runs = []
    for _ in range(2):
        scope = shim.install(seed=0)
        runs.append(two_epochs_of_two_loaders())
        assert "2 loaders taken over" in scope.report()
    assert runs[0] == runs[1]
    assert len(set(map(tuple, runs[0]))) == 4


def test_it_covers_every_thread_and_lies_under_other_scopes():
    shim.install(last_batch="drop")
    built = []
    (thread := threading.Thread(target=lambda: built.append(DataLoader(range(5), 2)))).start()
    thread.join()
    with shim.to_device_dataloader(seed=1):
        assert DataLoader([1]).options == shim.Options(last_batch="drop", seed=1)
    shim.install(prefetch=3)
    assert DataLoader([1]).options == shim.Options(prefetch=3)
    shim.uninstall()
    assert type(DataLoader([1])) is DataLoader
    assert len(list(built[0])) == 2


def test_a_bad_option_leaves_the_earlier_install_in_force():
    shim.install(seed=1)
    with pytest.raises(shim.OptionsError):
        shim.install(threads=0)
    assert DataLoader([1]).options.seed == 1


def test_a_scope_that_is_never_used_warns(recwarn):
    shim.to_device_dataloader(seed=0)(len)
    with shim.to_device_dataloader():
        pass
    assert not recwarn
    with pytest.warns(match=r"test_install\.py:\d+: .* does nothing by itself"):
        shim.to_device_dataloader(seed=0)


def test_a_report_is_stored_as_plain_text():
    assert type(pickle.loads(pickle.dumps(shim.install().report()))) is str


def test_in_a_real_kernel_it_lasts_from_cell_to_cell_and_reports_in_a_table():
    manager = pytest.importorskip("jupyter_client.manager")
    kernel, client = manager.start_new_kernel(env=os.environ | {"PYTHONPATH": str(ROOT)})

    def cell(source):
        messages = []
        reply = client.execute_interactive(source, output_hook=messages.append, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        return next((m["content"]["data"] for m in messages if "data" in m["content"]), None)

    try:
        cell("import shim; from torch.utils.data import DataLoader")
        cell("Odd = type('<b>Odd</b>', (DataLoader,), {})")
        runs = []
        for _ in range(2):
            cell("scope = shim.install(seed=0, backend='cpu')")
            runs.append(cell("[b.tolist() for b in Odd(range(8), 4, True, num_workers=1)]"))
        assert runs[0] == runs[1]
        table = cell("scope.report()")["text/html"]
        assert table.startswith("<table>")
        assert "&lt;b&gt;Odd&lt;/b&gt; at " in table
        assert "<b>" not in table
        assert "does nothing by itself" in cell("shim.to_device_dataloader()")["text/html"]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


@pytest.mark.parametrize("persistent", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_loader_from_before_the_install_is_reported_once_when_it_is_read(persistent):
    earlier = DataLoader(range(8), 4, **persistent)
    list(earlier)
    scope = shim.install(seed=0, strict=True)
    assert "built outside" not in scope.report()
    with pytest.warns(UserWarning, match="built outside the scope.*shim.adopt") as caught:
        assert flat(earlier) == flat(earlier)
    assert len([each for each in caught if "outside" in str(each.message)]) == 1
    assert scope.report().count("built outside the scope\n    4 batches") == 1


@pytest.mark.filterwarnings("error")
def test_under_default_options_an_earlier_loader_is_in_the_report_alone():
    earlier = DataLoader(range(8), 4)
    scope = shim.install()
    list(earlier)
    assert "built outside the scope" in scope.report()
