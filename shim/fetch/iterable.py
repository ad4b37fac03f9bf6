"""Making batches from an iterable dataset."""

import functools
import hashlib
import itertools
import pickle
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.utils.data import default_collate, get_worker_info

from shim import interrupts
from shim.batches.padding import filler
from shim.batches.walk import map_leaves, rows_in
from shim.fetch import skipping
from shim.fetch.base import Fetcher
from shim.fetch.result import FetchResult, ResultKind, StreamInfo, state_error
from shim.fetch.seeding import call_watching_entropy, is_watched
from shim.fetch.stream_state import Snapshot
from shim.fetch.worker_state import has_state_methods
from shim.introspection import find_reachable
from shim.memory.serialization import dumps
from shim.options import LastBatch
from shim.patches import hf_datasets, torch_data, webdataset
from shim.sampling import epoch_marks, epochs, generators, opencv, samplers
from shim.sampling.plan import PROBE, BatchTask
from shim.sampling.seeds import EpochSeed, mix, seed_globals, snapshot_globals
from shim.sampling.sharding import SINGLE_PROCESS, Shard

T = TypeVar("T")

# Streams that share this many first rows are taken to be the same. Fewer may be a header.
_COMPARED_ROWS = 16
# Unasked snapshots take one part in this many of a reader's time.
_SNAPSHOT_PERIOD = 25
# Unused time is saved up to this much, so that a cheap state is taken at each of the first batches.
_SAVINGS_SECONDS = 0.2

# A dataset's state is that of the pass that was started last. The keys are the datasets' ids.
_newest: "weakref.WeakValueDictionary[int, IterableFetcher]" = weakref.WeakValueDictionary()


class IterableFetcher(Fetcher):
    """A task's `indices` is the `Shard` of the rows to keep, or None to keep them all."""

    _stream: Iterator[Any] = iter(())
    _has_state = False
    _is_resuming = False
    _may_be_spent = False
    _is_exhausted = False
    takes_snapshots = False
    _left: list[Callable[[], object]]
    _settled_at: int | None = None  # The tasks done, unless rows have been read beyond them.
    _snapshot_due = float("-inf")

    @functools.cached_property
    def state_errors(self) -> list[str]:
        """It says why the latest attempt at a snapshot failed, if it did."""
        return []

    def open(self, snapshot: Snapshot | None) -> None:
        """Start iterating over the dataset, from `snapshot` if there is one.

        Note [Generators of a stream]
        Workers often split a stream by shuffling alike, with a generator that the dataset holds,
        and then taking every n-th item. Seeding that generator for each worker would lose some
        rows and repeat others. So it gets one new seed for each epoch, the same everywhere, unless
        the dataset has set_epoch to see to that. For the same reason the global generators are
        seeded once and left to run: the stream may seed them itself. Only a stream that can resume
        from a state of its own needs them seeded for each batch.
        """
        config = self._config
        dataset = config.dataset
        self._has_state = has_state_methods(dataset) and not config.worker_chunk_size
        is_torchs = config.collate_fn is default_collate and torch_data.collates_as_released()
        self._collate_may_draw = not is_torchs
        self._is_resuming = snapshot is not None
        self._may_be_spent = snapshot is not None and snapshot.is_final
        within = snapshot
        if snapshot is not None and (snapshot.is_final or snapshot.is_cut):
            self._load_end_of_last_pass(snapshot)
            within = None
        if self._seed is not None and not any(True for _ in epochs.dataset_targets(dataset)):
            for path, generator in generators.reachable(dataset, "dataset").items():
                generators.reseed(generator, mix(self._seed.shared("stream"), path))
        iterator = self._reading("open", self._iterator, within)
        is_stateful = iterator is not dataset and has_state_methods(iterator)
        self._stateful_iterator = iterator if is_stateful and not config.worker_chunk_size else None
        has_any = self._has_state or self._stateful_iterator is not None
        self.takes_snapshots = has_any and has_complete_state(dataset)
        if self.takes_snapshots:
            _newest[id(dataset)] = self
        self._stream = samplers.rest_of(iterator)
        self._unbatched: list[Any] = []
        self._skipped: list[skipping.Skipped] = []
        if config.max_skipped is not None:
            self._stream = skipping.skip_errors(self._stream, self._skipped, config.max_skipped)
        info = get_worker_info() if self._worker is not None else None
        is_compared = within is None and info is not None and info.num_workers > 1
        self._first_rows: list[str | None] | None = [] if is_compared else None

    def _iterator(self, snapshot: Snapshot | None) -> Any:
        dataset = self._config.dataset
        if snapshot is not None:
            self._load_before_iter(snapshot)
        if self._seed is None:
            iterator: Any = iter(dataset)
        else:
            iterator = iter(self._with_seeded_stages(dataset, self._seed))
        if snapshot is not None:
            if iterator is dataset:  # Its __iter__ may have rewound it.
                self._load(snapshot)
            if snapshot.iterator is not None:
                iterator.load_state_dict(pickle.loads(snapshot.iterator))
            if self._worker is not None or self._seed is not None:
                generators.set_states(generators.GLOBALS, snapshot.draws or {})
        return iterator

    def _load_before_iter(self, snapshot: Snapshot) -> None:
        """A dataset that is its own iterator may make its cursor only in `__iter__`.

        An error that has another cause is raised by the second attempt.
        """
        try:
            self._load(snapshot)
        except Exception:
            interrupts.pass_on()
            if not isinstance(self._config.dataset, Iterator):
                raise
            iter(self._config.dataset)
            self._load(snapshot)

    def _with_seeded_stages(self, dataset: Any, seed: EpochSeed) -> Any:
        if not self._config.seeds_stages:
            return webdataset.copy_of(dataset)
        derive = seed.shared if self._config.read_by_all else seed.own
        seeds = seed.shared("stages"), derive("stages", self._worker or 0)
        seeded, remedy = webdataset.seeded(dataset, seed.epoch, *seeds)
        if remedy is not None:
            self.warn(f"The seed does not reach webdataset's {remedy}")
        return seeded

    def _load(self, snapshot: Snapshot) -> None:
        """An epoch that comes back with the state must not pass for the caller's `set_epoch`."""
        state = pickle.loads(snapshot.state)
        if self._has_state and not (state is None and snapshot.iterator):
            marked = epoch_marks.marked_among(epochs.dataset_targets(self._config.dataset))
            self._config.dataset.load_state_dict(state)
            epoch_marks.mark_again(marked)

    def _load_end_of_last_pass(self, snapshot: Snapshot) -> None:
        """The state is from before this epoch's `set_epoch`, and must not undo that."""
        dataset = self._config.dataset
        epoch_targets = list(epochs.dataset_targets(dataset))
        before = [getattr(each, "epoch", self._seed and self._seed.epoch) for each in epoch_targets]
        marked = epoch_marks.marked_among(epoch_targets)
        self._load_before_iter(snapshot)
        if snapshot.is_cut and self._has_state:
            self._reading("open", self._leave_pass, snapshot)
        for target, epoch in zip(epoch_targets, before, strict=True):
            if isinstance(epoch, int):
                target.set_epoch(epoch)
        epoch_marks.mark_again(marked)
        if self._worker is not None:
            generators.set_states(generators.GLOBALS, snapshot.draws or {})

    def _leave_pass(self, snapshot: Snapshot) -> None:
        """Be as if a pass had been left at `snapshot`, which has just been loaded.

        Some streams go on from there in their next pass. Others start again, but would not after
        a load. Only trying shows which this is.
        """
        dataset = self._config.dataset

        def state_after_a_row() -> bytes:
            rows = iter(dataset)  # It stays open, since closing it may change the state.
            next(rows, None)
            return dumps(dataset.state_dict())

        def go_back_to(state: Snapshot) -> None:
            # A state need not mention an attribute that was still at its class's default.
            for name in attributes.keys() - names:
                del attributes[name]
            self._load_before_iter(state)

        attributes = getattr(dataset, "__dict__", {})
        names = set(attributes)
        after_one_row = Snapshot(state_after_a_row())
        after_leaving_again = state_after_a_row()
        go_back_to(after_one_row)
        goes_on = state_after_a_row() == after_leaving_again
        go_back_to(snapshot)
        if not goes_on:
            state_after_a_row()

    def snapshot(self, taken: int, checksum: int = 0) -> Snapshot | None:
        """Return None unless the dataset has given just the rows of its first `taken` tasks."""
        dataset = self._config.dataset
        started = time.perf_counter()
        if self._settled_at != taken or _newest.get(id(dataset)) is not self:
            return None
        # With a seed, only a dataset that has a state of its own is seeded for each batch.
        draws_run_on = not self._has_state if self._seed else self._worker is not None
        owner = dataset
        own = None
        try:
            state = dumps(dataset.state_dict() if self._has_state else None)
            if self._stateful_iterator is not None:
                owner = self._stateful_iterator
                own = dumps(owner.state_dict())
        except Exception as error:
            interrupts.pass_on()
            self.state_errors[:] = [state_error(owner, error)]
            return None
        else:
            self.state_errors.clear()
            draws = (
                self._reading(taken, generators.states, generators.GLOBALS)
                if draws_run_on
                else None
            )
            return Snapshot(state, taken, checksum, draws, self._is_exhausted, iterator=own)
        finally:
            self._snapshot_due = max(self._snapshot_due, started - _SAVINGS_SECONDS)
            self._snapshot_due += (time.perf_counter() - started) * _SNAPSHOT_PERIOD

    def snapshot_if_due(self, taken: int, checksum: int = 0) -> Snapshot | None:
        """Take a snapshot if there is time for one, or if the next pass will start from it."""
        is_due = time.perf_counter() >= self._snapshot_due
        if (interval := self._config.snapshot_interval) is not None:
            is_due = taken % interval == 0
        is_needed = self._is_exhausted and self._config.keeps_dataset
        return self.snapshot(taken, checksum) if is_due or is_needed else None

    def _reading(self, step: int | str, function: Callable[..., T], *args: Any) -> T:
        """Call `function` with the global generators as the stream left them."""
        if self._seed is None:
            return function(*args)
        derive = self._seed.shared if self._config.read_by_all else self._seed.own
        seed_of_step = functools.partial(derive, "stream", self._worker or 0, step)
        callers = snapshot_globals() if self._worker is None else []
        try:
            if step == "open" or self._has_state:
                seed_globals(seed_of_step())
            else:
                for put_back in self._left:
                    put_back()
            if step == "open" or (isinstance(step, int) and is_watched(step + 1)):
                function = functools.partial(call_watching_entropy, self.warn, function)
            if opencv.is_imported():  # It cannot run on from a state, so each step seeds it.
                return opencv.call(seed_of_step(), function, *args)
            return function(*args)
        finally:
            self._left = snapshot_globals() if callers and not self._has_state else []
            for put_back in callers:
                put_back()

    def _fetch(self, task: BatchTask) -> FetchResult:
        result = self._with_faster_calls(task, self._next, task)
        if self._skipped and task.position != PROBE:
            result.skipped = list(self._skipped)
            self._skipped[:] = []
        return result

    def _next(self, task: BatchTask) -> FetchResult:
        if task.position == PROBE:
            return self._reading(PROBE, self._probe)
        shard = task.indices or SINGLE_PROCESS
        self._settled_at = None
        samples, info = self._reading(task.position, self._read, shard)
        if self._may_be_spent and not samples:
            # Some datasets take a state from their end to mean that nothing is left, just once.
            self.open(None)
            samples, info = self._reading(task.position, self._read, shard)
        is_past_the_end = self._is_exhausted
        self._is_exhausted = info.exhausted
        self._may_be_spent = False
        self._settled_at = None if is_past_the_end else task.position + 1
        if self._seed is None or not self._collate_may_draw:
            return self._finish(samples, info, shard)
        finish = functools.partial(self._finish, samples, info, shard)
        return self._seeded(("collate", self._worker or 0, task.position), finish)

    def _probe(self) -> FetchResult:
        # A state would count rows that are read ahead, so such a stream shows one batch only.
        has_state = self._has_state or self.takes_snapshots
        wanted = max(self._config.batch_size, 0 if has_state else _COMPARED_ROWS)
        samples = list(itertools.islice(self._stream, wanted))
        self._stream = itertools.chain(samples, self._stream if len(samples) == wanted else ())
        return FetchResult(ResultKind.ROWS, [], info=StreamInfo(digest_of(samples)))

    def _read(self, shard: Shard) -> tuple[list[Any], StreamInfo]:
        config = self._config
        wanted = (config.worker_chunk_size or config.batch_size) * shard.world
        samples = self._unbatched
        rows: Iterator[Any] = itertools.islice(self._stream, wanted - len(samples))
        if shard.world > 1 and not config.worker_chunk_size:
            # Other ranks' rows are let go at once. The first may be needed as filler.
            rows = (
                row if i == 0 or i % shard.world == shard.rank else None
                for i, row in enumerate(rows, len(samples))
            )
        samples.extend(rows)  # If the stream raises, the rows before that wait for the next task.
        self._unbatched = []
        if self._is_resuming:
            self._is_resuming = False
            hf_datasets.forget_loaded_state(config.dataset)
        info = StreamInfo(exhausted=len(samples) < wanted)
        if info.exhausted:
            self._stream = iter(())  # Some iterators start again when asked after their end.
        if (first := self._first_rows) is not None:
            first += map(digest_of, samples[: _COMPARED_ROWS - len(first)])
            if len(first) == _COMPARED_ROWS or info.exhausted:
                self._first_rows = None
                info.digest = digest_of(first) if first and all(first) else None
        return samples, info

    def _finish(self, samples: list[Any], info: StreamInfo, shard: Shard) -> FetchResult:
        config = self._config
        if samples and config.worker_chunk_size and len(samples) != config.batch_size * shard.world:
            return FetchResult(ResultKind.ROWS, samples, info=info)
        return self._batch_of(samples, info, shard)

    def join(self, samples: list[Any], task: BatchTask) -> FetchResult:
        """Make a batch of samples that workers have read."""
        work = functools.partial(
            self._batch_of, samples, StreamInfo(), task.indices or SINGLE_PROCESS
        )
        seeded_work = functools.partial(self._seeded, ("joined", task.position), work)
        result: FetchResult = self._with_faster_calls(task, seeded_work)
        result.diagnostics = self.diagnostics
        return result

    def _batch_of(self, samples: list[Any], info: StreamInfo, shard: Shard) -> FetchResult:
        size = self._config.batch_size
        policy = self._config.last_batch
        own = samples[shard.rank :: shard.world]
        rows = len(own)
        is_short = len(samples) < size * shard.world
        info.uneven = policy is LastBatch.KEEP and len(samples) % shard.world > 0
        if is_short and policy is LastBatch.DROP:
            info.dropped = rows
            info.dropped_by_all = len(samples)
            result = FetchResult(ResultKind.END)
        elif samples and is_short and policy is LastBatch.PAD:
            # Many collators edit their samples, so each repeat gets containers of its own.
            repeats = [
                map_leaves(lambda x: x, row) for row in filler(own or samples[:1], size - rows)
            ]
            result = self._collate(own + repeats, rows, size - rows)
        elif own:
            result = self._collate(own if self._config.batched else own[0], rows, 0)
            if not self._config.batched:
                result.rows = rows_in(result.value)
        else:
            result = FetchResult(ResultKind.END)
        result.info = info
        return result


def digest_of(samples: object) -> str | None:
    try:
        return hashlib.blake2b(dumps(samples), digest_size=16).hexdigest()
    except Exception:
        interrupts.pass_on()
        return None


def has_complete_state(dataset: object) -> bool:
    """Return False if it is, or reads from, a stream whose own state leaves rows out."""
    streams = find_reachable(hf_datasets.is_stream, dataset, "")
    return all(hf_datasets.has_complete_state(stream) for _, stream in streams)
