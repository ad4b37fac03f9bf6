"""`python -m shim check`."""

import sys

import pytest
import torch

from shim.cli import main as command_line
from shim.cli.check import checks
from shim.memory import serialization
from tests.cli.test_run import python


@pytest.mark.release
def test_everything_holds_on_the_cpu_with_no_extras(tmp_path):
    for extra in ("accelerate", "datasets", "lightning", "psutil", "tensorboard", "transformers"):
        (tmp_path / f"{extra}.py").write_text("raise ImportError")
    done = python(tmp_path, "-m", "shim", "check")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    lines = done.stdout.splitlines()
    assert sum(line.startswith("ok ") for line in lines) == 22
    assert (sum(line.endswith("x") for line in lines), lines[-1]) == (3, "Everything held.")


@pytest.mark.fork
def test_a_difference_is_named_and_fails_the_command(monkeypatch, capsys):
    sliced = [item for item in checks.for_device(torch.device("cpu")) if "sliced" in item[0]]
    monkeypatch.setattr(checks, "for_device", lambda device: sliced)
    monkeypatch.setattr(
        serialization, "_reduce_strided", lambda t, grad: (torch.clone, (t.contiguous(),))
    )
    monkeypatch.setattr(sys, "argv", ["shim", "check"])
    threads = torch.get_num_threads()
    with pytest.raises(SystemExit, match="1"):
        command_line.main()
    torch.set_num_threads(threads)
    output = capsys.readouterr().out
    assert "ok      torch's batches: expanded and sliced tensors, 0 workers" in output
    assert "2 workers: batch 0 differs from torch's" in output
