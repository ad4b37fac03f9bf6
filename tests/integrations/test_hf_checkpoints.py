"""A stream's state in the Trainer's checkpoints."""

import fractions

import numpy as np
import pytest
import torch
from torch.utils import data

import shim
from tests.stored import TRAINERS_FILE

transformers = pytest.importorskip("transformers", "5")


class Passes(data.IterableDataset):
    """Each pass has six rows of its own."""

    def __init__(self, extra=None):
        self.state = {"passes": np.int64(0), "at": 0, "extra": extra}

    def __iter__(self):
        state = self.state
        while state["at"] < 6:
            state["at"] += 1
            yield {"row": 10 * int(state["passes"]) + state["at"]}
        state.update(passes=state["passes"] + 1, at=0)

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state.update(state)


class Sized(Passes):
    def __len__(self):
        return 6


class Overstated(Passes):
    def __len__(self):
        return 8


def train(folder, stream, step=None):
    seen = []

    class Model(torch.nn.Linear):
        def forward(self, row):
            seen.append(row.tolist())
            return {"loss": self.weight.sum()}

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        max_steps=9,
        save_steps=1 if step is None else 100,
        report_to=[],
        use_cpu=True,
    )
    trainer = transformers.Trainer(Model(1, 1), arguments, train_dataset=stream)
    shim.adopt(trainer, seed=0).train(step and str(folder / f"checkpoint-{step}"))
    return seen


@pytest.mark.parametrize("cls", [Passes, Sized, Overstated])
@pytest.mark.filterwarnings("error:.*stream")
def test_a_stream_with_numpy_in_its_state_resumes_from_any_step(tmp_path, cls):
    def new():
        return cls(np.random.RandomState(0).get_state())

    whole = train(tmp_path, new())
    for step in range(1, 8):
        assert train(tmp_path, new(), step) == whole[step:], step


def test_a_state_that_cannot_be_read_back_is_reported_when_it_is_saved(tmp_path):
    with pytest.warns(UserWarning, match=f"{TRAINERS_FILE} holds more than plain values"):
        train(tmp_path, Passes(fractions.Fraction(1, 3)))


@pytest.mark.parametrize("size", [0, 700])
def test_a_file_that_is_cut_off_is_named_and_the_stream_is_read_again(tmp_path, size):
    whole = train(tmp_path, Passes())
    path = tmp_path / "checkpoint-2" / TRAINERS_FILE
    path.write_bytes(path.read_bytes()[:size])
    with pytest.warns(UserWarning, match=f"{TRAINERS_FILE} cannot be used"):
        assert train(tmp_path, Passes(), 2)[0] == whole[2]
