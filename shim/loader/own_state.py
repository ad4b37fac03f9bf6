"""The states that a sampler and a map-style dataset keep themselves: a position's `own`.

Note [A sampler's own state]
A sampler runs ahead of the loop, so its present state is of no use in mid-epoch. The one from the
epoch's start is saved instead, and a resume reads the indices again from there. Some samplers take
a loaded state to say how many indices to leave out, just once, and that count is then the last
epoch's. They show it by a wrong first batch, or by none, and are started a second time.
"""

import contextlib
import copy
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from shim import interrupts
from shim.fetch.result import state_error
from shim.fetch.worker_state import WorkerState, WorkerStates, has_state_methods
from shim.loader.spec import LoaderSpec
from shim.memory.serialization import dumps
from shim.sampling import epoch_marks, generators, samplers
from shim.sampling.plan import BatchTask, digest
from shim.sampling.position import Position


def state_of(part: Any, errors: list[str]) -> Any:
    """Return None if it has none to give, and add the reason to `errors`."""
    try:
        return copy.deepcopy(part.state_dict())
    except Exception as error:
        interrupts.pass_on()
        errors.append(state_error(part, error))
        return None


def stateful_samplers(spec: LoaderSpec) -> list[Any]:
    return list(filter(has_state_methods, samplers.layers(spec.sampler)))


def of_samplers(spec: LoaderSpec, errors: list[str]) -> dict[str, Any]:
    states = [state_of(sampler, errors) for sampler in stateful_samplers(spec)]
    return {"samplers": states} if any(state is not None for state in states) else {}


def load_samplers(position: Position, spec: LoaderSpec) -> set[str]:
    """Return the paths of the generators that the samplers have made anew in loading.

    Those are left to the sampler. It makes one for each epoch, so the state that we saved at the
    epoch's start is that of the last epoch's.
    """
    layers = stateful_samplers(spec)
    states = position.own.get("samplers", [])
    if not states or len(layers) != len(states):
        return set()
    before = spec.sampler_generators()
    marked = epoch_marks.marked_among(layers)
    for layer, state in zip(layers, states, strict=True):
        if state is not None:
            layer.load_state_dict(copy.deepcopy(state))
    # An epoch that comes back with the state must not pass for the caller's `set_epoch`.
    epoch_marks.mark_again(marked)
    after = spec.sampler_generators()
    return {path for path, generator in after.items() if generator is not before.get(path)}


@contextlib.contextmanager
def undone_on_error(spec: LoaderSpec) -> Iterator[None]:
    """If the block raises, put the samplers and the dataset back as they were."""
    stateful = [] if spec.is_stream else stateful_samplers(spec)
    if spec.has_map_state:
        stateful.append(spec.dataset)
    states = [state_of(part, errors=[]) for part in stateful]
    parts = [part for part in (*stateful, *spec.targets()) if hasattr(part, "__dict__")]
    attributes = [dict(vars(part)) for part in parts]
    held = {} if spec.is_stream else spec.sampler_generators()
    put_backs = list(map(generators.snapshot, held.values()))
    try:
        yield
    except BaseException:
        for part, state in zip(stateful, states, strict=True):
            try:
                if state is not None:
                    part.load_state_dict(state)
            except Exception:  # The first error is the one to report.
                interrupts.pass_on()
        # Loading may have left a note in an attribute, such as how many indices to skip.
        for part, before in zip(parts, attributes, strict=True):
            vars(part).clear()
            vars(part).update(before)
        for put_back in put_backs:
            put_back()
        raise


def from_the_start(
    begin: Callable[[], Iterator[BatchTask]], expected: str | None, held: dict[str, Any]
) -> Iterator[BatchTask]:
    """Start a sampler that has just been given a state. See Note [A sampler's own state]."""

    def checked(tasks: Iterator[BatchTask]) -> Iterator[BatchTask]:
        undo = list(map(generators.snapshot, (generators.GLOBALS | held).values()))
        first = next(tasks, None)
        if first is None or expected not in (None, digest(first.indices)):
            for put_back in undo:
                put_back()
            tasks = begin()
        else:
            yield first
        yield from tasks

    return checked(begin())


def of_dataset(spec: LoaderSpec, errors: list[str]) -> dict[str, Any]:
    state = state_of(spec.dataset, errors)
    return {} if state is None else {"dataset": state}


def of_workers(states: WorkerStates) -> dict[str, Any]:
    """Return the workers' states as a position's `own` holds them."""
    if not any(states):
        return {}
    own = {"workers": [None if each is None else pickle.loads(each.snapshot) for each in states]}
    since = list(map(_stored_since, states))
    return own | {"workers_since": since} if any(since) else own


def _stored_since(state: WorkerState | None) -> dict[str, Any] | None:
    if state is None or not (state.since or state.is_of_this_epoch):
        return None
    tasks = [
        [position, indices.tolist() if hasattr(indices, "tolist") else indices, padded]
        for position, indices, padded in state.since
    ]
    return {"epoch": state.epoch, "tasks": tasks, "is_of_this_epoch": state.is_of_this_epoch}


def without_workers(own: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in own.items() if name not in ("workers", "workers_since")}


def for_workers(own: dict[str, Any]) -> WorkerStates:
    """Undo `of_workers`."""
    snapshots = own.get("workers", [])
    states: list[WorkerState | None] = []
    for snapshot, since in itertools.zip_longest(snapshots, own.get("workers_since", [])):
        if snapshot is None:
            states.append(None)
        elif since is None:
            states.append(WorkerState(dumps(snapshot)))
        else:
            tasks = tuple(BatchTask(*task) for task in since["tasks"])
            is_of_this_epoch = since["is_of_this_epoch"]
            states.append(WorkerState(dumps(snapshot), since["epoch"], tasks, is_of_this_epoch))
    return tuple(states)


def load_dataset(own: dict[str, Any], spec: LoaderSpec) -> None:
    if spec.has_map_state and "dataset" in own:
        spec.dataset.load_state_dict(copy.deepcopy(own["dataset"]))
