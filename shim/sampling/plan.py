"""One epoch of a map-style dataset as a series of tasks, with the last-batch policy applied."""

import copy
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple, Protocol

from shim.batches.padding import filler
from shim.options import LastBatch
from shim.sampling import generators, orders, samplers
from shim.sampling.seeds import EpochSeed, RandomState, call_with_torch_seed
from shim.sampling.traits import traits_of

PROBE = -1  # The position of a task that only looks at a stream's first rows.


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


def tasks(
    sampler: Iterable[Any], batched: bool, policy: LastBatch | None, reporter: DropReporter
) -> Iterator[BatchTask]:
    """Start an epoch. With no `policy`, the sampler is read at the very moments torch reads it."""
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
    size = batch_sampler.batch_size
    batches = orders.chunks(batch_sampler.sampler, size)
    # Reading one batch ahead counts a dropped tail even if the loop stops at len(loader).
    ahead = policy is LastBatch.DROP
    if policy is None and batch_sampler.drop_last:
        policy = LastBatch.DROP
    return _fitted_tasks(_pairs(batches, ahead), size, policy, reporter)


def _fitted_tasks(
    pairs: Iterator[tuple[Any, Any]], size: int, policy: LastBatch | None, reporter: DropReporter
) -> Iterator[BatchTask]:
    for position, (batch, following) in enumerate(pairs):
        if following is not None and len(following) < size:
            reporter.drop(len(following))
            yield BatchTask(position, batch)
            return
        yield from _fitted(position, batch, size, policy, reporter)


def _with_tail(
    batches: Iterator[Any], sampler: Iterable[Any], policy: LastBatch | None, reporter: DropReporter
) -> Iterator[BatchTask]:
    """Apply `policy` to the one batch that is shorter than all the others, if those are equal.

    Bucketing samplers shuffle it in among the rest, so at the first odd size, read on to the end.
    """
    rest, position = list(itertools.islice(batches, 2)), 0
    while len(rest) == 2 and len(rest[0]) == len(rest[1]):
        yield BatchTask(position, rest.pop(0))
        position += 1
        rest += itertools.islice(batches, 1)
    most = len(sampler) if isinstance(sampler, Sized) else 0
    rest += itertools.islice(batches, most + 1)
    sizes = sorted(map(len, rest))
    full = 0
    if len(rest) == 1 and not position:
        full = samplers.declared_size(sampler) or 0
    elif len(rest) > 1 and sizes[1] == sizes[-1] and (not position or len(rest[0]) == sizes[-1]):
        full = sizes[-1] if len(rest) <= most + 2 else 0
    for batch in itertools.chain(rest, batches):
        own_full = batch.full_size if isinstance(batch, samplers.ShortBatch) else 0
        fitted = _fitted(position, batch, full or own_full, policy, reporter)
        position += len(fitted)
        yield from fitted


def _pairs(batches: Iterator[Any], ahead: bool) -> Iterator[tuple[Any, Any]]:
    """Pair each batch with the one after it, or with None if there is none or not `ahead`."""
    if ahead:
        return itertools.pairwise(itertools.chain(batches, [None]))
    return zip(batches, itertools.repeat(None))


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
    start: Callable[[], Iterator[BatchTask]], sampler: Iterable[Any], seed: EpochSeed
) -> Iterator[BatchTask]:
    """Run a plan so that its sampler's draws from the global generators come from `seed`."""
    call, is_known = RandomState({}).call, orders.is_known(sampler)
    if is_known:
        call = orders.call_with_seed
    elif samplers.draws_from_torch_alone(sampler):
        call = call_with_torch_seed
    # Ranks must agree on the order, since a framework may be splitting it between them.
    plan = lazily(start)
    steps = range(1) if is_known else itertools.count()
    draws = (call(seed.shared("order", step), next, plan, None) for step in steps)
    pulls = itertools.chain(draws, plan)
    # Reading one ahead runs the sampler to its end with the last batch, as prefetching would.
    for task, _ in _pairs(itertools.takewhile(lambda task: task is not None, pulls), ahead=True):
        yield task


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
        if last_digest and task.position == first - 1 and digest(task.indices) != last_digest:
            reporter.notify(
                "The sampler has not repeated the order that the state was saved in, so this "
                "epoch may repeat some rows and miss others. Pass a seed, and use a sampler whose "
                "order depends only on its generators and on set_epoch."
            )
        if task.position >= first and task.position not in done:
            yield task
