"""Files that are open when workers are forked."""

import os
import tempfile
import time

import pytest

from tests.support import Calls, flat, make


class Records:
    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 60

    def __getitem__(self, index):
        self.file.seek(index)
        time.sleep(0.001)  # Another worker seeks meanwhile.
        return self.file.read(1)[0]


@pytest.mark.parametrize("mode", ["rb", "r+b", "a+b", "unnamed"])
@pytest.mark.fork
def test_each_worker_has_its_own_offset(tmp_path, mode):
    (tmp_path / "rows").write_bytes(bytes(range(60)))
    is_unnamed = mode == "unnamed"
    with (
        tempfile.TemporaryFile(buffering=0)
        if is_unnamed
        else open(tmp_path / "rows", mode, 0) as file
    ):
        if is_unnamed:
            file.write(bytes(range(60)))
        file.seek(7)
        assert flat(make(Records(file), 5, num_workers=3)) == list(range(60))
        assert file.tell() == 7


@pytest.mark.fork
def test_a_log_keeps_its_shared_offset(tmp_path):
    log = os.open(tmp_path / "log", os.O_RDWR | os.O_CREAT)
    list(make(Calls(6, lambda index: os.write(log, b"%d" % index)), num_workers=3))
    os.close(log)
    assert sorted((tmp_path / "log").read_text()) == list("012345")
