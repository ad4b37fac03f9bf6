"""A loop that the default device breaks. torch's `meta` device stands for the accelerator."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, TensorDataset

import shim
from shim.backends import registry

DATA = TensorDataset(torch.rand(4, 5, 3), torch.tensor([5, 4, 3, 1]))
STEPS = {
    "a model on the host": lambda x, lengths: x + torch.zeros(3),
    "numpy": lambda x, lengths: lengths.numpy(),
    "lengths": lambda x, lengths: pack_padded_sequence(x, lengths, batch_first=True),
}


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    monkeypatch.setattr(registry, "_accelerator", lambda: "meta")


def loop(step):
    for batch in DataLoader(DATA, 2):
        step(*batch)


def in_a_block(step, **options):
    with shim.to_device_dataloader(**options):
        loop(step)


def in_a_function(step, **options):
    shim.to_device_dataloader(**options)(loop)(step)


def in_both(step, **options):
    with shim.to_device_dataloader(**options):
        in_a_function(step)


def notes_of(run, *args, **options):
    with pytest.raises((RuntimeError, TypeError)) as caught:
        run(*args, **options)
    return getattr(caught.value, "__notes__", [])


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("run", [in_a_block, in_a_function, in_both])
def test_the_error_names_the_way_out_once_and_that_works(run, step):
    [note] = notes_of(run, STEPS[step])
    assert 'pass backend="cpu"' in note
    run(STEPS[step], backend="cpu")


def test_an_error_about_something_else_gets_no_note():
    assert not notes_of(in_a_block, lambda x, lengths: len(None))


def test_a_device_that_was_asked_for_gets_no_note():
    in_a_block(lambda x, lengths: None)
    assert not notes_of(in_a_block, STEPS["numpy"], device="meta")
