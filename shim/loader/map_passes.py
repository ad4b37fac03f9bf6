"""What the sampler and a map-style dataset carry from one epoch to the next, and into a state."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

from shim.fetch.worker_state import WorkerStates, for_next_epoch
from shim.loader import own_state
from shim.loader.passes import Passes
from shim.loader.progress import Progress
from shim.loader.spec import LoaderSpec
from shim.sampling import generators
from shim.sampling.position import Position


class MapPasses(Passes):
    def __init__(self) -> None:
        super().__init__()
        # Whether the sampler has been given a state since it last began an epoch.
        self.has_loaded_sampler = False
        # The next epoch's workers are to load these states into their copies of the dataset.
        self.for_workers: WorkerStates = ()
        self._latest_loop: Progress | None = None
        # These say why a sampler gave no state at the start of the latest epoch.
        self._sampler_errors: list[str] = []
        self._set_by_sampler: set[str] = set()  # See `own_state.load_samplers`.

    def reset(self, position: Position, spec: LoaderSpec, set_epochs: Callable[[], None]) -> None:
        set_by_sampler = own_state.load_samplers(position, spec)
        own_state.load_dataset(position.own, spec)
        set_epochs()
        if not position.is_mid_epoch:
            held = _without(spec.sampler_generators(), set_by_sampler)
            generators.restore(held, position.draws.get("before", {}))
        self.has_loaded_sampler = bool(own_state.stateful_samplers(spec))
        self.for_workers = own_state.for_workers(position.own)
        self._latest_loop = None
        self._load_base_seed(position, spec)

    def next(self, start: Position, spec: LoaderSpec) -> Position:
        errors = self._sampler_errors
        errors.clear()
        self._set_by_sampler = set()
        if start.has_begun:
            self._set_by_sampler = own_state.load_samplers(start, spec)
            self.has_loaded_sampler = "samplers" in start.own
            self.for_workers = own_state.for_workers(start.own)
            if self.has_loaded_sampler or start.is_mid_epoch:
                return start
            return dataclasses.replace(start, own=start.own | own_state.of_samplers(spec, errors))
        self.for_workers = tuple(map(for_next_epoch, self.for_workers))
        latest = self._latest_loop
        if latest is not None and latest.start.own.get("workers") and latest.given[0] is None:
            # A resumed epoch with nothing left has started no worker.
            self.for_workers = self._states_in_workers(spec)
        return self._with_samplers_state(start, spec, errors)

    def get_state(self, position: Position, spec: LoaderSpec, is_between_epochs: bool) -> Position:
        own = {}
        errors = [] if is_between_epochs else list(self._sampler_errors)
        if self._latest_loop is not None and self._latest_loop.state_error is not None:
            errors.append(self._latest_loop.state_error)
        if is_between_epochs:
            position = self.with_base_seed(self._with_samplers_state(position, spec, errors))
            own = own_state.of_workers(self._states_in_workers(spec))
        if spec.has_map_state:
            own |= own_state.of_dataset(spec, errors)
        self._warn_of(errors)
        position = dataclasses.replace(position, own=position.own | own)
        lacks_workers = "dataset" in position.own and "workers" not in position.own
        if lacks_workers and position.is_mid_epoch and spec.num_workers and not errors:
            warnings.warn(
                "This state lacks the dataset's own from the workers, so after a resume they "
                "start from the training process's. Give a fixed number of workers, and pass a "
                "seed or call state_dict() once before training.",
                stacklevel=4,
            )
        return position

    def order_generators(self, spec: LoaderSpec) -> dict[str, Any]:
        """Return the sampler's generators that are ours to record, or to put back for a resume."""
        return _without(spec.sampler_generators(), self._set_by_sampler)

    def asks_workers(self, spec: LoaderSpec) -> bool:
        """Whether the workers send the states of their copies of the dataset."""
        is_fixed = spec.num_workers > 0 and not spec.is_tuned
        return spec.has_map_state and is_fixed and self.may_take_states(spec)

    def first_worker_states(self, spec: LoaderSpec) -> WorkerStates:
        """Return the workers' states at the start of the next epoch, as far as they are known."""
        if not self.asks_workers(spec):
            return ()
        return self.for_workers or self._states_in_workers(spec) or (None,) * spec.num_workers

    def note_loop(self, loop: Progress) -> None:
        """The epoch has its iterator, so what was loaded for it has been used."""
        self.has_loaded_sampler = False
        self.for_workers = ()
        self._latest_loop = loop

    def _states_in_workers(self, spec: LoaderSpec) -> WorkerStates:
        """Only persistent workers keep their states for another epoch."""
        if self._latest_loop is None or not spec.keeps_dataset:
            return ()
        return tuple(map(for_next_epoch, self._latest_loop.reached.dataset_states))

    def _with_samplers_state(
        self, start: Position, spec: LoaderSpec, errors: list[str]
    ) -> Position:
        before = generators.encoded(generators.states(spec.sampler_generators()))
        own = start.own | own_state.of_samplers(spec, errors)
        return dataclasses.replace(start, draws={"before": before}, own=own)


def _without(held: dict[str, Any], paths: set[str]) -> dict[str, Any]:
    return {path: generator for path, generator in held.items() if path not in paths}
