"""torchdata's StatefulDataLoader: which classes it concerns, and resuming from its states."""

import collections
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from torch.utils.data import DataLoader

from shim.errors import StateError
from shim.fetch import stream_state
from shim.fetch.stream_state import ReaderState, Snapshot, StreamState
from shim.loader import checkpoint, framework
from shim.loader.dataloader import runtime_of
from shim.loader.spec import LoaderSpec
from shim.memory.serialization import dumps
from shim.options import batch_factor
from shim.patches import torchdata
from shim.sampling.position import Position
from shim.sampling.traits import Traits


def checked(state: dict[str, Any], spec: LoaderSpec) -> torchdata.Saved:
    try:
        saved = torchdata.read(state)
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise StateError(f"This is a state of torchdata's, but a damaged one: {error!r}.") from None
    if batch_factor(spec.options) > 1 or spec.own_shard is not None:
        raise StateError(
            "A state of torchdata's counts its own batches, so it cannot resume a loader with "
            "partition=True or a batch factor. Leave those out until the epoch has ended."
        )
    if spec.is_stream and not saved.is_finished:
        why = " Each worker has its own place in a stream."
        checkpoint.require_equal("num_workers", saved.workers or 1, spec.num_workers or 1, why)
    return saved


def resume(loader: DataLoader[Any], state: dict[str, Any]) -> Iterator[Any]:
    runtime = runtime_of(loader)
    spec = runtime.spec(loader)
    saved = checked(state, spec)
    earlier = _at_snapshot(saved, spec)
    iterator = runtime.iterate(loader, rolls_over=False, place=_place(earlier or saved, spec))
    if earlier is None:
        return iterator
    collections.deque(itertools.islice(iterator, None if saved.is_finished else saved.since), 0)
    if not saved.is_finished:
        return iterator
    # That pass was of an epoch before the one that is due.
    runtime.repeat_epoch()
    return runtime.iterate(loader)


def _at_snapshot(saved: torchdata.Saved, spec: LoaderSpec) -> torchdata.Saved | None:
    """The state to start from, if the batches since then must be made again to move the dataset.

    Nothing says which workers made them: one may have ended meanwhile.
    """
    is_needed = _is_carried(saved, spec) or not saved.is_finished
    if not (saved.since and saved.has_dataset_state and is_needed):
        return None
    return saved._replace(batches=saved.batches - saved.since, since=0, is_finished=False)


def _is_carried(saved: torchdata.Saved, spec: LoaderSpec) -> bool:
    """Whether the next epoch reads the same copies of the dataset."""
    return spec.keeps_dataset and len(saved.readers) == (spec.num_workers or 1)


def _place(saved: torchdata.Saved, spec: LoaderSpec) -> Position:
    """Their state has no epoch, so this is a place within whichever epoch is due."""
    stream = _stream(saved, spec) if spec.is_stream else None
    own = {} if spec.is_stream else _own(saved, spec)
    if not saved.is_finished:
        return Position(
            batches=saved.batches,
            draws={"first": {}},
            base_seed=saved.base_seed or 0,
            workers=saved.workers,
            stream=stream,
            own=own,
        )
    if not spec.is_stream:  # This leaves the sampler and its generator as the epoch did.
        rest = iter(torchdata.RestOfEpoch(spec.sampler, None, saved.sampler))
        collections.deque(rest if saved.workers else (), 0)
    return Position(base_seed=saved.base_seed, stream=stream, own=own)


def _own(saved: torchdata.Saved, spec: LoaderSpec) -> dict[str, Any]:
    own: dict[str, Any] = {} if saved.is_finished else {"torchdata": saved.sampler}
    states = [reader.dataset for reader in saved.readers]
    if any(state is not None for state in states):
        if not saved.workers:
            own["dataset"] = states[0]
        elif spec.persistent_workers or not saved.is_finished:
            own["workers"] = states
    return own


def _stream(saved: torchdata.Saved, spec: LoaderSpec) -> dict[str, Any] | None:
    readers = saved.readers
    if not saved.has_dataset_state or (saved.is_finished and not _is_carried(saved, spec)):
        return None
    active = [not each.has_ended or saved.is_finished for each in readers]
    snapshots = [
        # They take a dataset that is its own iterator for the iterator alone.
        Snapshot(dumps(each.iterator), is_final=True)
        if saved.is_finished and each.dataset is None
        else Snapshot(
            dumps(each.dataset),
            is_final=saved.is_finished,
            iterator=None if each.iterator is None else dumps(each.iterator),
        )
        for each in readers
    ]
    states = tuple(ReaderState(0, 0, *each) for each in zip(active, snapshots, strict=True))
    return stream_state.stored(StreamState(states, 0 if saved.is_finished else saved.turn))


class Torchdata(framework.Framework):
    known_classes: ClassVar[Mapping[str, Traits]] = {
        f"{torchdata.MODULE}.sampler.BatchSampler": Traits(is_regular=True, starts_at_once=True),
        f"{torchdata.MODULE}.sampler.RandomSampler": Traits(can_dry_run=True, starts_at_once=True),
    }

    def bases_for(self, cls: type) -> tuple[type, ...] | None:
        theirs = torchdata.loader_class()
        if not issubclass(cls, theirs):
            return None
        ours: type = sys.modules["shim"]._StatefulDataLoader  # noqa: SLF001
        return (ours,) if cls is theirs else (cls, ours)


framework.register(Torchdata())
