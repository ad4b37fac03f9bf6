"""`Accelerator.save_state` and `load_state`, with seeded loaders."""

import itertools
import json
import pickle
import shutil
import weakref

import pytest
from torch.utils.data import DataLoader

import shim
from tests.support import ROOT, is_before, lists

accelerate = pytest.importorskip("accelerate")


def build():
    accelerator = accelerate.Accelerator(cpu=True)
    with shim.to_device_dataloader(seed=0):
        return accelerator, accelerator.prepare(DataLoader(range(12), 4, shuffle=True))


def run(folder, first_step=0):
    """This is accelerate's own recipe. It saves at every step, and never calls set_epoch."""
    accelerator, loader = build()
    loops = [loader] * (3 - first_step // 3)
    if first_step:
        accelerator.load_state(folder / str(first_step))
        with shim.to_device_dataloader():
            loops[0] = accelerator.skip_first_batches(loader, first_step % 3)
    seen = []
    for batch in itertools.chain(*loops):
        seen.append(batch.tolist())
        accelerator.save_state(folder / str(first_step + len(seen)))
    return seen


def test_a_run_that_is_resumed_again_and_again_has_the_unbroken_runs_batches(tmp_path):
    whole = run(tmp_path)
    for step in range(1, 9):
        assert run(tmp_path, step) == whole[step:], step


def test_a_file_of_format_1_loads_and_a_missing_one_is_reported(tmp_path):
    accelerator, loader = build()
    accelerator.save_state(tmp_path)
    epochs = [lists(loader) for _ in range(3)]
    shutil.copy(
        ROOT / "tests/fixtures/accelerate-epochs-format-1.json", tmp_path / "shim_epochs.json"
    )
    accelerator.load_state(tmp_path)
    assert lists(loader) == epochs[2]
    (tmp_path / "shim_epochs.json").unlink()
    with pytest.warns(UserWarning, match="epochs are not restored"):
        accelerator.load_state(tmp_path)


@pytest.mark.skipif(is_before("accelerate", 1, 7), reason="It fails on any empty loader.")
def test_skipping_a_whole_epoch_does_not_use_up_the_next(tmp_path):
    whole = run(tmp_path)
    accelerator, loader = build()
    accelerator.load_state(tmp_path / "3")
    with shim.to_device_dataloader():
        rest = accelerator.skip_first_batches(loader, 3)
    assert list(rest) == []
    assert lists(loader) == whole[3:6]


def test_the_accelerator_still_pickles_and_is_freed_at_once(tmp_path):
    accelerator, loader = build()
    list(loader)
    pickle.loads(pickle.dumps(accelerator)).save_state(tmp_path)
    assert json.loads((tmp_path / "shim_epochs.json").read_text())["epochs"] == {"0": 1}
    watched = weakref.ref(accelerator)
    del accelerator, loader
    assert watched() is None
