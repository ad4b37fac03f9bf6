"""One epoch of a map-style dataset as a series of tasks, with the last-batch policy applied."""

import contextlib
import copy
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple, Protocol, cast

from shim.batches.padding import filler
from shim.options import LastBatch
from shim.sampling import generators, orders, samplers
from shim.sampling.seeds import EpochSeed, RandomState, call_with_torch_seed, snapshot_globals
from shim.sampling.traits import traits_of

PROBE = -1  # The position of a task that only looks at a stream's first rows.
# An object may refer to a whole dataset, so only its first values are compared.
_COMPARED_VALUES = 256
_COMPARED_DEPTH = 3
_OF_OBJECTS = "objects:"


class BatchTask(NamedTuple):
    """One batch to make. The last `padded` of its indices are filler."""

    position: int
    indices: Any = None
    padded: int = 0


class DropReporter(Protocol):
    """Is given what the caller cannot see in the batches."""

    def drop(self, rows: int, of_any_rank: int | None = None) -> None:
        """This process leaves out `rows`, and all processes together `of_any_rank`."""

    def notify(self, text: str) -> None: ...


class DropCounter:
    """A reporter that only counts."""

    dropped = 0

    def drop(self, rows: int, of_any_rank: int | None = None) -> None:
        self.dropped += rows

    def notify(self, text: str) -> None:
        pass


def digest(indices: object) -> str:
    """A short fingerprint that is the same in every process. Loader states hold it."""

    def plain(value: object) -> Any:
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__

    text = json.dumps(indices, default=plain, skipkeys=True)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def fingerprint(indices: object) -> str:
    """Return the `digest`, or for a sampler's own objects a tagged one of what they hold."""
    items = indices if isinstance(indices, list | tuple) else [indices]
    if not items or not hasattr(items[0], "__dict__") or hasattr(items[0], "tolist"):
        return digest(indices)
    contents = itertools.islice(_names_and_numbers(indices, set()), _COMPARED_VALUES)
    return _OF_OBJECTS + digest(list(contents))


def _names_and_numbers(node: object, seen: set[int], depth: int = 0) -> Iterator[object]:
    if type(node) in (int, str):
        yield node
        return
    if id(node) in seen or depth > _COMPARED_DEPTH:
        return
    seen.add(id(node))
    for part in _lasting_parts(node):
        yield from _names_and_numbers(part, seen, depth + 1)


def _lasting_parts(node: object) -> Iterable[object]:
    """Private and cached attributes are left out, since loading a sample may fill them in."""
    if isinstance(node, list | tuple):
        return node
    if isinstance(node, dict):
        return node.values()
    return [
        value
        for name, value in getattr(node, "__dict__", {}).items()
        if not name.startswith("_")
        and not isinstance(getattr(type(node), name, None), functools.cached_property)
    ]


def _matches(saved: str, indices: object) -> bool:
    """A state from before format 4 has the `digest` even of objects."""
    return saved == (fingerprint if saved.startswith(_OF_OBJECTS) else digest)(indices)


def tasks(
    sampler: Iterable[Any], batched: bool, policy: LastBatch | None, reporter: DropReporter
) -> Iterator[BatchTask]:
    """Start an epoch. The sampler is read when torch reads it, but see `_with_full_size`."""
    if not batched:
        return map(BatchTask, itertools.count(), sampler)
    if samplers.is_regular(sampler):
        start = functools.partial(_regular_tasks, sampler, policy, reporter)
        return start() if traits_of(sampler).starts_at_once else lazily(start)
    batches = map(_kept, sampler)
    if not _may_change_tail(sampler, policy):
        return map(BatchTask, itertools.count(), batches)
    return _with_tail(batches, sampler, policy, reporter)


def _kept(batch: Any) -> Any:
    # A sampler may refill one list, and a task can wait a while before it is sent.
    if isinstance(batch, list):
        return copy.copy(batch)
    return batch if isinstance(batch, Sized) else list(batch)


def _may_change_tail(sampler: Iterable[Any], policy: LastBatch | None) -> bool:
    return policy in (LastBatch.DROP, LastBatch.PAD) and not getattr(sampler, "drop_last", False)


def _regular_tasks(
    batch_sampler: Any, policy: LastBatch | None, reporter: DropReporter
) -> Iterator[BatchTask]:
    size = samplers.size_of_next_batch(batch_sampler)
    batches = orders.chunks(batch_sampler.sampler, size)
    if policy is LastBatch.DROP:
        return _without_tail(batches, batch_sampler.sampler, size, reporter)
    if policy is None and batch_sampler.drop_last:
        policy = LastBatch.DROP
    return _fitted_tasks(batches, size, policy, reporter)


def _fitted_tasks(
    batches: Iterator[Any],
    size: Callable[[], int],
    policy: LastBatch | None,
    reporter: DropReporter,
) -> Iterator[BatchTask]:
    for position, batch in enumerate(batches):
        yield from _fitted(position, batch, size(), policy, reporter)


def _without_tail(
    batches: Iterator[Any], sampler: Any, size: Callable[[], int], reporter: DropReporter
) -> Iterator[BatchTask]:
    """The tail is counted from the sampler's length, since a loop may stop at `len(loader)`."""
    left = 0
    with contextlib.suppress(TypeError, NotImplementedError):
        left = len(sampler)
    counted = 0
    tail = 0
    for position, batch in enumerate(batches):
        if len(batch) < size():
            tail = len(batch)
            break
        left -= len(batch)
        if not counted and 0 < left < size():
            counted = left
            reporter.drop(counted)
        yield BatchTask(position, batch)
    reporter.drop(tail - counted)


def _with_tail(
    batches: Iterator[Any], sampler: Iterable[Any], policy: LastBatch | None, reporter: DropReporter
) -> Iterator[BatchTask]:
    position = 0
    for batch, full in _with_full_size(batches, sampler):
        own_full = batch.full_size if isinstance(batch, samplers.ShortBatch) else 0
        fitted = _fitted(position, batch, full or own_full, policy, reporter)
        position += len(fitted)
        yield from fitted


def _with_full_size(batches: Iterator[Any], sampler: Iterable[Any]) -> Iterator[tuple[Any, int]]:
    """Pair each batch with the size that it should have, or with 0 where that is not known.

    A batch is short if all the others are longer and equal. Bucketing samplers shuffle it in among
    the rest. So the sampler is read ahead, but only while a batch may prove to be that one.
    """
    declared = samplers.declared_size(sampler) or 0
    held = list(itertools.islice(batches, 1))
    if held and len(held[0]) != declared:
        held += itertools.islice(batches, 1)
    full = max(map(len, held), default=0) if len(held) > 1 else declared
    while held and all(len(batch) == full for batch in held):
        yield from zip(held, itertools.repeat(0))
        held = list(itertools.islice(batches, 1))
    most = len(held) + (len(sampler) if isinstance(sampler, Sized) else 0)
    is_short = bool(held) and all(len(batch) <= full for batch in held)
    while is_short and (following := list(itertools.islice(batches, 1))):
        held += following
        is_short = len(following[0]) == full and len(held) <= most
    yield from zip(held, itertools.repeat(full if is_short else 0))
    yield from zip(batches, itertools.repeat(0))


def _fitted(
    position: int, batch: Any, full: int, policy: LastBatch | None, reporter: DropReporter
) -> list[BatchTask]:
    missing = full - len(batch)
    if missing > 0 and policy is LastBatch.DROP:
        reporter.drop(len(batch))
        return []
    if missing > 0 and policy is LastBatch.PAD:
        return [BatchTask(position, [*batch, *filler(batch, missing)], missing)]
    return [BatchTask(position, batch)]


def length(sampler: Any, batched: bool, policy: LastBatch | None) -> int:
    """The number of tasks in an epoch."""
    count = len(sampler)
    if not batched or policy is not LastBatch.DROP or not _may_change_tail(sampler, policy):
        return count

    # Only reading a caller's batch sampler shows whether its last batch is short. Read copies,
    # so that counters inside it stay as they are, and put back every generator that it drew from.
    def dry_run() -> int:
        epoch = tasks(samplers.clone(sampler), True, policy, DropCounter())
        return sum(1 for _ in itertools.islice(epoch, count))

    return RandomState(generators.reachable(sampler, "sampler")).call(0, dry_run)


def seeded(
    start: Callable[[], Iterator[BatchTask]],
    sampler: Iterable[Any],
    seed: EpochSeed,
    policy: LastBatch | None,
) -> Iterator[BatchTask]:
    """Start a plan so that its sampler's draws from the global generators come from `seed`."""
    # Ranks must agree on the order, since a framework may be splitting it between them.
    seeds = (seed.shared("order", step) for step in itertools.count())
    pulls: Iterator[BatchTask | None]
    if orders.is_known(sampler):
        plan = lazily(start)
        first = (orders.call_with_seed(each, next, plan, None) for each in [next(seeds)])
        pulls = itertools.chain(first, plan)
    elif samplers.draws_from_torch_alone(sampler):
        plan = lazily(start)
        pulls = (call_with_torch_seed(each, next, plan, None) for each in seeds)
    else:
        pulls = _started_under(seeds, start)
    tasks = cast(Iterator[BatchTask], itertools.takewhile(lambda task: task is not None, pulls))
    if samplers.can_dry_run(sampler) and not samplers.is_fixed(sampler):
        return _ending_with_the_last_batch(tasks, sampler, policy)
    return tasks


def _started_under(
    seeds: Iterator[int], start: Callable[[], Iterator[BatchTask]]
) -> Iterator[BatchTask | None]:
    """Start the sampler now, as torch does. Its start and its first batch share the first seed."""
    call = RandomState({}).call
    plan, after_start = call(next(seeds), lambda: (start(), snapshot_globals()))

    def first_task() -> BatchTask | None:
        for put_back in after_start:
            put_back()
        return next(plan, None)

    def pulls() -> Iterator[BatchTask | None]:
        yield call(0, first_task)
        for seed in seeds:
            yield call(seed, next, plan, None)

    return pulls()


def _ending_with_the_last_batch(
    plan: Iterator[BatchTask], sampler: Any, policy: LastBatch | None
) -> Iterator[BatchTask]:
    """Run a known sampler to its end when its last batch is read, as prefetching would.

    Its end may move its generator or its epoch. So a loop that stops at `len(loader)` gets the
    same next epoch with any number of workers.
    """

    def count() -> int:
        is_cut = policy is LastBatch.DROP and samplers.is_regular(sampler)
        return len(sampler.sampler) // int(sampler.batch_size) if is_cut else len(sampler)

    last = count() - 1
    for task in plan:
        is_last = task.position == last and count() - 1 == last
        following = list(itertools.islice(plan, 1)) if is_last else []
        yield task
        yield from following


def lazily(start: Callable[[], Iterator[BatchTask]]) -> Iterator[BatchTask]:
    yield from start()


def resumed(
    plan: Iterator[BatchTask],
    first: int,
    done: frozenset[int],
    last_digest: str | None,
    reporter: DropReporter,
) -> Iterator[BatchTask]:
    """Leave out the tasks before `first`, and those in `done`."""
    for task in plan:
        if last_digest and task.position == first - 1 and not _matches(last_digest, task.indices):
            reporter.notify(
                "The sampler has not repeated the order that the state was saved in, so this "
                "epoch may repeat some rows and miss others. Pass a seed, and use a sampler whose "
                "order depends only on its generators and on set_epoch."
            )
        if task.position >= first and task.position not in done:
            yield task
