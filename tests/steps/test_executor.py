import dataclasses

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import shim
from shim import DataExecutor
from tests.support import Calls, make


def test_steps_run_across_epochs_and_know_their_place():
    executor = DataExecutor(make(range(10), 4), num_steps=7, checkpoint_steps=3)
    steps = [
        (len(b), executor.iteration, executor.is_checkpoint_step, executor.is_final_step)
        for b in executor
    ]
    sizes, iterations, checkpoints, finals = zip(*steps, strict=True)
    assert (sizes, iterations) == ((4, 4, 2, 4, 4, 2, 4), tuple(range(7)))
    assert [i + 1 for i in iterations if checkpoints[i]] == [3, 6, 7]
    assert finals == (False,) * 6 + (True,)
    assert executor.samples_per_second > 0
    assert executor.wait_seconds > 0


def test_the_default_is_one_epoch_with_no_checkpoint_and_a_bar_only_if_asked(capsys):
    executor = DataExecutor([torch.ones(2)] * 3)
    assert [executor.is_checkpoint_step for _ in executor] == [False] * len(executor)
    assert capsys.readouterr().err == ""
    list(DataExecutor([torch.ones(2)] * 3, progress=True))
    assert "3/3" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "is empty"),
        ((iter([1]),), "Pass num_steps"),
        ((iter([1]), 2), "no batch for step 1 of 2"),
        (([1], 0), "num_steps=0"),
        (([1], 1, -1), "checkpoint_steps=-1"),
    ],
)
def test_a_run_that_cannot_be_made_is_an_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        list(DataExecutor(*arguments))


@shim.step_closure
def note(log, value):
    log.append(value)


def test_a_closure_runs_at_the_steps_end_in_order_with_its_tensors_as_they_were():
    log, weight = [], torch.zeros(1, requires_grad=True)
    note = shim.step_closure(
        lambda value, **more: log.append((value, *more.values()) if more else value)
    )
    for step in DataExecutor("ab"):
        note(step, nested={"weight": [weight]})
        note("second")
        weight.data += 1
        log.append("body")
    assert [entry for entry in log if isinstance(entry, str)] == ["body", "second"] * 2
    assert [(log[i][0], log[i][1]["weight"][0].item()) for i in (1, 4)] == [("a", 0), ("b", 1)]
    assert not log[1][1]["weight"][0].requires_grad
    note("at once")
    assert log[-1] == "at once"


def test_break_and_exceptions_lose_no_call():
    log = []
    for step in DataExecutor(range(5)):
        note(log, step)
        break

    def fail_in_the_body():
        for _ in DataExecutor(range(5)):
            note(log, "before the error")
            raise KeyError

    def fail_in_a_closure():
        for _ in DataExecutor(range(5)):
            shim.step_closure({}.pop)("missing")
            note(log, "after the error")

    for fail in (fail_in_the_body, fail_in_a_closure):
        with pytest.raises(KeyError):
            fail()
    assert log == [0, "before the error", "after the error"]


def test_checkpoint_closures_run_on_checkpoint_steps_of_the_innermost_executor():
    saved = []
    save = shim.checkpoint_closure(saved.append)
    for step in DataExecutor(range(7), checkpoint_steps=3):
        for _ in DataExecutor(range(2)):
            save("evaluation")
        save(step)
    assert saved == [2, 5, 6]


def test_only_the_main_rank_runs_closures(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    log = []
    for step in DataExecutor(range(2)):
        note(log, step)
    assert log == []


@pytest.mark.cuda
def test_a_gpu_tensor_arrives_on_the_host_as_it_was():
    log, value = [], torch.zeros(1, device="cuda")
    for _ in DataExecutor(range(3)):
        shim.step_closure(log.append)(value)
        value += 1
    assert [(each.item(), each.is_cpu) for each in log] == [(0, True), (1, True), (2, True)]


def test_update_dataclass_from_dict_sets_and_adds_or_changes_nothing():
    @dataclasses.dataclass
    class Config:
        rate: float = 0.1
        fixed = property(lambda self: 1)

    config = Config()
    shim.update_dataclass_from_dict(config, {"rate": 0.2, "extra": 3})
    assert vars(config) == {"rate": 0.2, "extra": 3}
    with pytest.raises(TypeError, match="'fixed' cannot be set"):
        shim.update_dataclass_from_dict(config, {"rate": 9, "new": 1, "fixed": 2})
    assert vars(config) == {"rate": 0.2, "extra": 3}


def test_a_change_to_a_copied_argument_is_an_error_but_a_method_keeps_its_object():
    @dataclasses.dataclass
    class Meter:
        total: torch.Tensor

        @shim.step_closure
        def add(self, value):
            self.total = self.total + value

    meter = Meter(torch.zeros(()))
    for step in DataExecutor(range(3)):
        meter.add(step)
    assert meter.total == 3
    with pytest.raises(TypeError, match="the change is lost"):
        note([torch.zeros(1)], 1)


def test_a_with_block_raises_the_error_of_a_call_that_break_left():
    def run():
        with DataExecutor(range(5)) as executor:
            for _ in executor:
                shim.step_closure({}.pop)("missing")
                break

    with pytest.raises(KeyError):
        run()


def test_the_caller_may_go_on_after_the_loader_raises():
    steps = iter(DataExecutor(make(Calls(4, lambda i: 6 // (i - 1)), None), 3))
    first = next(steps)
    with pytest.raises(ZeroDivisionError):
        next(steps)
    assert [first, *steps] == [-6, 6, 3]


@pytest.mark.parametrize("build", [make, DataLoader])
def test_a_distributed_sampler_reshuffles_in_each_epoch(build):
    loader = build(range(20), 10, sampler=DistributedSampler(range(20), 2, 0))
    assert len({tuple(batch.tolist()) for batch in DataExecutor(loader, 3)}) == 3


def test_a_loader_resumed_at_its_last_batch_goes_on_with_the_next_epoch():
    first, second = make(range(2), None), make(range(2), None)
    list(DataExecutor(first))
    second.load_state_dict(first.state_dict())
    second.set_epoch(0)
    assert list(DataExecutor(second, 3)) == [0, 1, 0]


def test_a_plain_loader_that_does_not_batch_is_shuffled_anew_for_each_epoch():
    sampler = torch.utils.data.DistributedSampler(range(12), 1, 0)
    loader = torch.utils.data.DataLoader(range(12), None, sampler=sampler)
    rows = list(shim.DataExecutor(loader, 24))
    assert (rows[12:], sampler.epoch) == (list(sampler), 1)
