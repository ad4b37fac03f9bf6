import os

import numpy as np
import pytest
import torch

import shim
from shim.steps import summaries
from tests.support import ROOT, assert_same

accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
NAMES = ["loss", "name", "writer", "../x", "/etc/x", "a/b: c", "LOSS", "é" * 300]


def test_any_name_is_written_at_base_step_plus_the_iteration_and_read_back(tmp_path):
    folder = tmp_path / "logs"
    with shim.SummaryWriter(folder, base_step=100) as writer:
        for step in shim.DataExecutor(range(3), writer=writer):
            for number, name in enumerate(NAMES):
                shim.summarize_scalar(
                    name, [step, np.float32(step), torch.tensor([step])][number % 3]
                )
                shim.summarize_tensor(name=name, tensor=torch.full((2,), number + step).bfloat16())
    reader = shim.SummaryReader(folder)
    assert reader.scalar_names() == reader.tensor_names() == sorted(NAMES)
    for number, name in enumerate(NAMES):
        assert reader.read_scalar(name) == {100: 0, 101: 1, 102: 2}
        assert reader.tensor_steps(name) == [100, 101, 102]
        assert_same(reader.read_tensor(name, 101), torch.full((2,), number + 1).bfloat16())
    assert os.listdir(tmp_path) == ["logs"]
    events = accumulator.EventAccumulator(str(folder)).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(100, 0), (101, 1), (102, 2)]


def test_the_newest_value_wins_and_what_is_missing_is_named(tmp_path):
    with shim.SummaryWriter(tmp_path) as writer:
        for value in (1, 2):
            writer.add_tensor("t", torch.arange(1_000_000)[value], 0)
            writer.add_scalar("s", value, 0)
    reader = shim.SummaryReader(tmp_path)
    assert (reader.read_tensor("t", 0).item(), reader.read_scalar("s")) == (2, {0: 2})
    assert all(path.stat().st_size < 5000 for path in tmp_path.rglob("*.pt"))
    with pytest.raises(KeyError, match=r"Its steps are \[0\]"):
        reader.read_tensor("t", 1)
    with pytest.raises(KeyError, match=r"no scalar 'x'.*only \['s'\]"):
        reader.read_scalar("x")


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: shim.summarize_scalar("a", "1"), TypeError, "is a str"),
        (lambda: shim.summarize_scalar(1, 1), TypeError, "name is a string"),
        (lambda: shim.summarize_scalar("a", torch.ones(2)), ValueError, r"shape \(2,\)"),
        (lambda: shim.summarize_tensor("a", [1]), TypeError, "Pass a tensor"),
    ],
)
def test_a_wrong_value_is_an_error(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_a_python_number_is_an_error_where_the_step_is_traced_once(monkeypatch):
    with shim.backend("cpu") as backend:
        monkeypatch.setattr(type(backend), "retrace_every_iteration", False, raising=False)
        with pytest.raises(RuntimeError, match="would never change"):
            shim.summarize_scalar("a", 1.0)


def test_with_no_writer_one_warning_says_how_to_pass_one(monkeypatch):
    monkeypatch.setattr(summaries, "_warned", set())

    def run():
        for step in shim.DataExecutor(range(3)):
            shim.summarize_scalar("a", step)

    with pytest.warns(UserWarning, match=r"writer=shim\.SummaryWriter") as caught:
        run()
    assert len(caught) == 1


class Payload:
    def __reduce__(self):
        return print, ("unpickled",)


@pytest.mark.parametrize(
    ("record", "message"),
    [({"format": 1, "tensor": Payload()}, "damaged"), ({"format": 2}, "format 2")],
)
def test_a_file_is_never_run_and_a_newer_one_is_refused(tmp_path, capsys, record, message):
    with shim.SummaryWriter(tmp_path) as writer:
        writer.add_tensor("t", torch.ones(1), 0)
    torch.save(record, next(tmp_path.rglob("*.pt")))
    with pytest.raises(ValueError, match=message):
        shim.SummaryReader(tmp_path).read_tensor("t", 0)
    assert capsys.readouterr().out == ""


def test_tensor_summaries_of_format_1_still_load():
    reader = shim.SummaryReader(ROOT / "tests/fixtures/summaries-format-1")
    assert reader.tensor_names() == ["layer/weight"]
    assert_same(reader.read_tensor("layer/weight", 5), torch.arange(6.0).view(2, 3))
