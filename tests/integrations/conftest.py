import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def no_loop_is_left_open():
    """accelerate remembers an unfinished one, and then cannot pickle any of its loaders."""
    if state := sys.modules.get("accelerate.state"):
        state.GradientState._reset_state()  # noqa: SLF001


@pytest.fixture(autouse=True)
def one_thread():
    """These tests train, and torch's threads spin while another test has the other core."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
