"""torchdata's StatefulDataLoader: its constructor and its states. torchdata >= 0.8, < 1."""

import copy
import itertools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from shim.patches import call_stack

MODULE = "torchdata.stateful_dataloader"
LAST_ATTRIBUTE = "_initial_iter_for_state_dict"  # Its constructor ends by setting this.
FINISHED = "_iterator_finished"
# On several processes, older releases of accelerate adjust these counters in any loader's state.
# So a loader with this tag has them too, though it never reads them.
NEEDS_COUNTERS = "its states need torchdata's counters"
COUNTERS = {"_sampler_iter_yielded": 0, "_num_yielded": 0, "_index_sampler_state": None}
_ADVICE = (
    "dataloader-shim wrote this state, and torchdata cannot read it. Build the loader in "
    "`with shim.to_device_dataloader():`, with the options that it had."
)


def loader_class() -> Any:
    """An empty tuple, of which nothing is an instance, until torchdata is imported."""
    return getattr(sys.modules.get(f"{MODULE}.stateful_dataloader"), "StatefulDataLoader", ())


def is_making_sampler_of(loader: Any) -> bool:
    """Whether its constructor is running with `shuffle=True`, and so has made the generator."""
    for frame in call_stack.calls_to(["__init__"], MODULE):
        given = call_stack.arguments(frame)
        if given.get("self") is loader:
            return bool(given.get("shuffle")) and given.get("generator") is None
    return False


def take_pending_state(loader: Any) -> dict[str, Any] | None:
    """Where a loader stands that torchdata has been running, or has given a state."""
    state = vars(loader).get("next_iter_state")
    iterator = vars(loader).get("_iterator")
    vars(loader)["next_iter_state"] = None
    is_theirs = type(iterator).__module__.startswith(MODULE)
    return state or (iterator.state_dict() if iterator is not None and is_theirs else None)


def with_their_keys(state: dict[str, Any]) -> dict[str, Any]:
    """accelerate reads and edits these. torchdata quotes the workers' names in its error."""
    counts = dict.fromkeys(("_num_yielded", "_sampler_iter_yielded"), state["batches"])
    theirs = {FINISHED: False, "_index_sampler_state": None, **counts}
    return {"note": _ADVICE, **state, **theirs, "_snapshot": {"_worker_snapshots": {_ADVICE: None}}}


def is_theirs(state: Any) -> bool:
    return isinstance(state, dict) and "format" not in state and FINISHED in state


class Reader(NamedTuple):
    dataset: Any
    iterator: Any
    has_ended: bool | None


class Saved(NamedTuple):
    """One of their states. The `readers` and the `sampler` are from `since` batches ago."""

    batches: int
    since: int
    is_finished: bool
    workers: int
    turn: int
    base_seed: int | None
    sampler: dict[str, Any]
    readers: list[Reader]

    @property
    def has_dataset_state(self) -> bool:
        return any(each.dataset is not None or each.iterator is not None for each in self.readers)


def read(state: dict[str, Any]) -> Saved:
    main = state
    readers = [state]
    since = 0
    turn = 0
    batches = state.get("_num_yielded", 0)
    if (snapshot := state.get("_snapshot")) is not None:
        main = snapshot["_main_snapshot"]
        by_name = snapshot["_worker_snapshots"]
        readers = [by_name[f"worker_{number}"] or {} for number in range(len(by_name))]
        since = state["_steps_since_snapshot"]
        turn = snapshot["_last_yielded_worker_id"] + 1
        batches = snapshot["_snapshot_step"] + since
    sampler = {name: main[f"_{name}"] for name in ("index_sampler_state", "sampler_iter_state")}
    fetchers = [reader.get("fetcher_state") or {} for reader in readers]
    return Saved(
        batches,
        since,
        state[FINISHED],
        main.get("_num_workers", 0),
        turn % len(readers),
        main.get("_base_seed"),
        sampler | {"yielded": batches - since},
        [
            Reader(
                reader.get("dataset_state"), own.get("dataset_iter_state"), own.get("fetcher_ended")
            )
            for reader, own in zip(readers, fetchers, strict=True)
        ],
    )


class RestOfEpoch:
    """A sampler from where a `Saved.sampler` has it, which is `skipped` batches in."""

    def __init__(self, sampler: Any, batch_size: int | None, saved: dict[str, Any]) -> None:
        self._sampler = sampler
        self.batch_size = batch_size
        self._saved = copy.deepcopy(saved)
        self.skipped: int = saved["yielded"]

    def __iter__(self) -> Iterator[Any]:
        own = self._saved["index_sampler_state"]
        iterators = self._saved["sampler_iter_state"]
        if own is not None:
            self._sampler.load_state_dict(own)
        iterator: Any = iter(self._sampler)
        if iterators is not None:
            iterator.load_state_dict(iterators)
        rest = map(next, itertools.repeat(iterator))
        return itertools.islice(rest, self.skipped if own is iterators is None else 0, None)
