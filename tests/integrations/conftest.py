import sys

import pytest


@pytest.fixture(autouse=True)
def no_loop_is_left_open():
    """accelerate remembers an unfinished one, and then cannot pickle any of its loaders."""
    if state := sys.modules.get("accelerate.state"):
        state.GradientState._reset_state()  # noqa: SLF001
