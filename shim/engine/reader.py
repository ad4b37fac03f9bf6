"""Making batches from an iterable dataset."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from shim.batches.padding import filler
from shim.batches.walk import map_leaves
from shim.engine import skipping, wire
from shim.engine.outcome import Kind, Outcome, StreamFacts
from shim.engine.producer import Producer, Recipe
from shim.engine.streams import PROBE
from shim.options import LastBatch
from shim.patches import datasets
from shim.sampling import epochs, generators, samplers
from shim.sampling.partition import ALONE, Share
from shim.sampling.plan import Job
from shim.sampling.seeds import EpochSeed, mix, seed_globals

T = TypeVar("T")


class StreamReader(Producer):
    """A job's `indices` is the `Share` of the rows to keep, or None to keep them all."""

    _stream: Iterator[Any] = iter(())
    _has_state = _is_resuming = False
    _left: list[Callable[[], object]]

    def open(self, state: bytes | None) -> None:
        """Start iterating over the dataset, from its own saved `state` if there is one.

        Note [Generators of a stream]
        Workers often split a stream by shuffling alike, with a generator that the dataset holds,
        and then taking every n-th item. Seeding that generator for each worker would lose some
        rows and repeat others. So it gets one new seed for each epoch, the same everywhere, unless
        the dataset has set_epoch to see to that. For the same reason the global generators are
        seeded once and left to run: the stream may seed them itself. Only a stream that can resume
        from a state of its own needs them seeded for each batch.
        """
        recipe, dataset = self._recipe, self._recipe.dataset
        if self._seed is not None and not any(True for _ in epochs.dataset_listeners(dataset)):
            for path, generator in generators.held_by(dataset, "dataset").items():
                generators.reseed(generator, mix(self._seed.shared("stream"), path))
        self._has_state, self._is_resuming = has_own_state(recipe), state is not None
        if state is not None:
            dataset.load_state_dict(wire.loads(state))
        self._stream = self._reading("open", samplers.started, dataset)
        self._in_hand: list[Any] = []
        self._skipped: list[skipping.Skipped] = []
        if recipe.max_skipped is not None:
            self._stream = skipping.lenient(self._stream, self._skipped, recipe.max_skipped)

    def _reading(self, step: int | str, function: Callable[..., T], *args: Any) -> T:
        """Call `function` with the global generators as the stream left them."""
        if self._seed is None:
            return function(*args)
        is_inline = self._worker is None
        with generators.preserved(generators.GLOBALS if is_inline else {}):
            if step == "open" or self._has_state:
                derive = self._seed.shared if self._recipe.read_by_all else self._seed.own
                seed_globals(derive("stream", self._worker or 0, step))
            else:
                for put_back in self._left:
                    put_back()
            try:
                return function(*args)
            finally:
                self._left = (
                    list(map(generators.snapshot, generators.GLOBALS.values())) if is_inline else []
                )

    def _make(self, job: Job) -> Outcome:
        outcome = self._next(job)
        if self._skipped and job.position != PROBE:
            outcome.skipped, self._skipped[:] = list(self._skipped), []
        return outcome

    def _next(self, job: Job) -> Outcome:
        if job.position == PROBE:
            return self._reading(PROBE, self._probe)
        share = job.indices or ALONE
        samples, facts = self._reading(job.position, self._read, job, share)
        return self._run(
            ("collate", self._worker or 0, job.position), self._finish, samples, facts, share
        )

    def _probe(self) -> Outcome:
        samples = list(itertools.islice(self._stream, self._recipe.batch_size))
        rest = self._stream if len(samples) == self._recipe.batch_size else ()
        self._stream = itertools.chain(samples, rest)
        return Outcome(Kind.ROWS, [], facts=StreamFacts(_digest(samples)))

    def _read(self, job: Job, share: Share) -> tuple[list[Any], StreamFacts]:
        recipe = self._recipe
        wanted = (recipe.loose_rows or recipe.batch_size) * share.world
        samples = self._in_hand
        rows: Iterator[Any] = itertools.islice(self._stream, wanted - len(samples))
        if share.world > 1 and not recipe.loose_rows:
            # Other ranks' rows are let go at once. The first may be needed as filler.
            rows = (
                row if i == 0 or i % share.world == share.rank else None
                for i, row in enumerate(rows, len(samples))
            )
        samples.extend(rows)  # If the stream raises, the rows before that wait for the next job.
        self._in_hand = []
        if self._is_resuming:
            self._is_resuming = False
            datasets.forget_loaded_state(recipe.dataset)
        facts = StreamFacts(exhausted=len(samples) < wanted)
        if facts.exhausted:
            self._stream = iter(())  # Some iterators start again when asked after their end.
        if job.position == 0 and self._worker is not None and samples:
            facts.digest = _digest(samples)
        if self._has_state:
            # A state that cannot be had only means that a resume has to replay.
            with contextlib.suppress(Exception):
                facts.state = wire.dumps(recipe.dataset.state_dict())
        return samples, facts

    def _finish(self, samples: list[Any], facts: StreamFacts, share: Share) -> Outcome:
        recipe = self._recipe
        if samples and recipe.loose_rows and len(samples) != recipe.batch_size * share.world:
            return Outcome(Kind.ROWS, samples, facts=facts)
        return self._collate(samples, facts, share)

    def join(self, samples: list[Any], job: Job) -> Outcome:
        """Make a batch of samples that workers have read."""
        share = job.indices or ALONE
        return self._run(("joined", job.position), self._collate, samples, StreamFacts(), share)

    def _collate(self, samples: list[Any], facts: StreamFacts, share: Share) -> Outcome:
        size, policy = self._recipe.batch_size, self._recipe.last_batch
        own = samples[share.rank :: share.world]
        rows, is_short = len(own), len(samples) < size * share.world
        facts.uneven = policy is LastBatch.KEEP and len(samples) % share.world > 0
        if is_short and policy is LastBatch.DROP:
            facts.dropped, facts.dropped_by_all = rows, len(samples)
            outcome = Outcome(Kind.END)
        elif samples and is_short and policy is LastBatch.PAD:
            # Many collators edit their samples, so each repeat gets containers of its own.
            repeats = [
                map_leaves(lambda x: x, row) for row in filler(own or samples[:1], size - rows)
            ]
            outcome = self._batch(own + repeats, rows, size - rows)
        elif own:
            outcome = self._batch(own if self._recipe.batched else own[0], rows, 0)
        else:
            outcome = Outcome(Kind.END)
        outcome.facts = facts
        return outcome


def _digest(samples: list[Any]) -> str | None:
    try:
        return hashlib.blake2b(wire.dumps(samples), digest_size=16).hexdigest()
    except Exception:
        return None


def has_own_state(recipe: Recipe) -> bool:
    names = ("state_dict", "load_state_dict")
    return all(hasattr(type(recipe.dataset), name) for name in names) and not recipe.loose_rows


def producer_for(
    recipe: Recipe,
    seed: EpochSeed | None,
    worker: int | None,
    state: bytes | None,
    step: Any = None,
) -> Producer:
    if not recipe.is_stream:
        return Producer(recipe, seed, worker, step)
    reader = StreamReader(recipe, seed, worker, step)
    reader.open(state)
    return reader
