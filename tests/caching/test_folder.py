"""The option `cache_dir`, with several writers. See Note [The cache's folder]."""

import contextlib
import errno
import os
import random
import shutil
import signal
import stat
import types
import warnings

import numpy as np
import pytest
import torch

import shim
from shim.caching import folder, store, values
from shim.calls.remembered import memo
from shim.reporting import figures
from tests.support import ROOT, assert_same, flat, make, run_script

pytestmark = [pytest.mark.usefixtures("keeps_everything"), pytest.mark.fork]
ROWS = 12
FIXTURE = ROOT / "tests/fixtures/cache-1"


class Texts:
    """Each sample parses a file, and draws. `before` is called first, with its index."""

    def __init__(self, root, before=int):
        self.root = root
        self.before = before
        for index in range(ROWS):
            if not (path := root / f"{index}.txt").exists():
                np.savetxt(path, np.full(1000, index))

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.before(index)
        return int(np.loadtxt(self.root / f"{index}.txt").mean() + random.random())


@pytest.fixture
def run(tmp_path):
    """It runs a new loader, and returns that loader's figures and warnings."""

    def run(epochs=1, before=int, **options):
        options = {"cache_dir": tmp_path / "cache", **options}
        loader = make(Texts(tmp_path, before), num_workers=3, options=options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(epochs):
                assert flat(loader) == list(range(ROWS))
        texts = [str(each.message) for each in caught if "cache" in str(each.message).lower()]
        return figures.as_data(loader.stats), texts

    return run


def entries(tmp_path):
    return sorted((tmp_path / "cache/shim-1").glob("??/" + "?" * 62))


def test_a_second_run_starts_warm_in_a_private_folder(run, tmp_path):
    (first, _), (second, texts) = run(), run()
    assert (first["cache_hits"], second["cache_hits"], texts) == (0, ROWS, [])
    for path in [tmp_path / "cache", *(tmp_path / "cache").rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_the_flag_warms_another_process_from_another_directory(tmp_path):
    np.savetxt(tmp_path / "x.txt", np.arange(50_000))
    source = """
    import os, time, numpy as np, torch
    time.sleep(0.05)
    path = os.path.abspath("x.txt")
    os.chdir("..")
    print(*torch.utils.data.DataLoader([0], collate_fn=lambda rows: np.loadtxt(path).sum()))
    """
    command = "-m", "shim", "run", "--cache-dir", "kept"
    cold, warm = (run_script(tmp_path, source, *command) for _ in range(2))
    assert cold.stdout == warm.stdout
    assert "cached arrays: 1 hits of 1" in warm.stderr
    assert (tmp_path / "kept/shim-1").is_dir()


def test_another_release_of_the_library_is_a_miss(run, monkeypatch):
    run()
    monkeypatch.setattr(memo, "_release_of", lambda package: "99")
    assert run()[0]["cache_hits"] == 0


DAMAGE = {
    "cut off": lambda data: data[:-9],
    "empty": lambda data: b"",
    "one bit": lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
    "overwritten": lambda data: data[:100].ljust(len(data), b"x"),
    "longer": lambda data: data + b"x",
}


@pytest.mark.parametrize("name", [*DAMAGE, "another entry"])
def test_damaged_entries_cost_one_warning_and_are_made_again(run, tmp_path, name):
    run()
    first, *others = entries(tmp_path)
    for path in others:
        path.write_bytes(DAMAGE.get(name, lambda data: first.read_bytes())(path.read_bytes()))
    found, [warning] = run(epochs=2)
    assert "was damaged" in warning
    assert found["cache_hits"] == 1 + ROWS


def test_writers_that_are_killed_leave_no_wrong_entry(run, tmp_path, monkeypatch):
    replace = os.replace

    def die_once(source, target):
        with contextlib.suppress(FileExistsError):
            (tmp_path / f"{len(entries(tmp_path)) // 4} died").touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    monkeypatch.setattr(os, "replace", die_once)
    assert run(max_restarts=9)[0]["restarts"] >= 2
    monkeypatch.undo()
    assert len(entries(tmp_path)) == ROWS


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, errno.EACCES, errno.EDQUOT])
def test_a_full_disk_or_a_read_only_folder_costs_one_warning(run, tmp_path, monkeypatch, number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    run()
    for path in entries(tmp_path)[4:]:
        path.unlink()
    monkeypatch.setattr(os, "replace", fail)
    found, [warning] = run(epochs=2)
    assert os.strerror(number) in warning
    assert found["cache_hits"] == 2 * 4
    assert not list((tmp_path / "cache").rglob("*.part"))


def test_a_file_in_the_folders_place_costs_one_warning_and_is_left(run, tmp_path):
    (tmp_path / "cache").write_text("mine")
    _, [warning] = run(epochs=2)
    assert str(tmp_path / "cache") in warning
    assert (tmp_path / "cache").read_text() == "mine"


def test_deleting_the_folder_in_mid_run_costs_one_warning(run, tmp_path):
    def delete(index):
        if index == 7:
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)

    run()
    _, [warning] = run(epochs=2, before=delete)
    assert "was deleted" in warning
    run()
    assert run()[0]["cache_hits"] == ROWS


def test_a_number_bounds_the_folder_over_all_writers_and_runs(run, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/notes.txt").write_text("mine")
    for _ in range(2):
        found, texts = run(epochs=2, cache=45_000)
        assert 30_000 < sum(path.stat().st_size for path in entries(tmp_path)) <= 45_000
        assert ("it is full" in found["notes"]["cache"], texts) == (True, [])
    assert 8000 * ROWS < found["cache_needed_bytes"] < 9000 * ROWS
    assert (tmp_path / "cache/notes.txt").read_text() == "mine"


def test_by_default_a_fifth_of_the_disk_stays_free(run, tmp_path, monkeypatch):
    disk = types.SimpleNamespace(total=1 << 30, free=(1 << 30) // 5)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    assert "it is full" in run()[0]["notes"]["cache"]
    assert not entries(tmp_path)


def test_cache_false_turns_it_off(run, tmp_path):
    run(cache=False)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("value", ["", " ", "s3://bucket/cache", "a\0b", 5, True])
def test_a_bad_path_is_an_error(value):
    with pytest.raises(shim.OptionsError, match="cache_dir="):
        shim.Options(cache_dir=value)


STORED = {
    "pixels": np.arange(6000).reshape(20, 100, 3).astype(np.uint8),
    "samples": (torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T, 16000),
    "others": [None, True, 2.5, "\u00e9", b"\x00", np.float32(0.5)],
}


def test_format_1_is_read_and_written_as_it_was_released(tmp_path):
    key = store.key_of(("library.read", ["1.0"]), "arguments", [("/data/file", 1, 2, 3)])
    entry = store.Store(True, str(FIXTURE), None).get(key)
    assert entry.seconds == 0.25
    assert_same(values.decode(entry.value), STORED)
    store.Store(1 << 20, str(tmp_path), None).put("images", key, 0.25, values.encode(STORED))
    (written,) = (tmp_path / f"shim-{folder.FORMAT}").glob("??/*")
    assert written.read_bytes() == (FIXTURE / written.relative_to(tmp_path)).read_bytes()
