"""The contract that the epochs of map-style and of iterable datasets both meet.

The tracker knows which epoch and which batch come next. `Passes` has all else that one epoch hands
on to the next: the workers' base seed, and the states that the sampler and the dataset keep.
"""

import abc
import dataclasses
import warnings
from collections.abc import Callable

import torch

from shim.fetch import stream_state
from shim.loader.spec import LoaderSpec
from shim.patches import torch_data
from shim.sampling.base_seed import BaseSeed
from shim.sampling.position import Position


class Passes(abc.ABC):
    """One loader's passes over its dataset."""

    # Whether we split a partitioned stream's rows. It is None until such a stream has been read.
    is_sharded: bool | None = None

    def __init__(self) -> None:
        self.base_seed: BaseSeed | None = None
        self.saves_states = False  # The program has shown that it saves the loader's state.

    @abc.abstractmethod
    def reset(self, position: Position, spec: LoaderSpec, set_epochs: Callable[[], None]) -> None:
        """Go to a saved position. Call `set_epochs` once the user's own states are loaded."""

    @abc.abstractmethod
    def next(self, start: Position, spec: LoaderSpec) -> Position:
        """Prepare the pass that begins at `start`. Return that with the states it begins from."""

    @abc.abstractmethod
    def get_state(self, position: Position, spec: LoaderSpec, is_between_epochs: bool) -> Position:
        """Return the tracker's `position`, with all else that a resume from there needs."""

    def may_take_states(self, spec: LoaderSpec) -> bool:
        """torch never takes a dataset's state, so there has to be a sign that it will be wanted."""
        return self.saves_states or spec.options.seed is not None

    def choose_base_seed(
        self, start: Position, spec: LoaderSpec, generator: torch.Generator | None
    ) -> bool:
        """Choose it for an epoch with no seed. Return whether that took a draw, as in torch."""
        saved = start.base_seed
        if start.has_begun and saved is not None:
            # The unbroken run drew long ago. A replay needs its draws, and anything else new ones.
            is_replayed = spec.is_stream and stream_state.keeps_draws(start.stream)
            if start.is_mid_epoch and not is_replayed:
                self.base_seed = BaseSeed.resumed(saved, start.batches)
            else:
                self.base_seed = BaseSeed(saved)
            return False
        if spec.draws_one_base_seed and self.base_seed is not None:
            return False
        self.base_seed = BaseSeed(torch_data.draw_base_seed(generator))
        return True

    def with_base_seed(self, position: Position) -> Position:
        value = None if self.base_seed is None else self.base_seed.value
        return dataclasses.replace(position, base_seed=value)

    def _warn_of(self, state_errors: list[str]) -> None:
        for text in dict.fromkeys(state_errors):
            warnings.warn(
                f"{text}, so the loader's state lacks that one. If it had anything to save at this "
                "point, a resume may give other rows.",
                stacklevel=5,
            )

    def _load_base_seed(self, position: Position, spec: LoaderSpec) -> None:
        if spec.draws_one_base_seed and position.base_seed is not None:
            # torch's persistent loader draws this once in its life, and the run has done so.
            self.base_seed = BaseSeed.resumed(position.base_seed, position.epoch)
