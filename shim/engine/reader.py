"""Making batches from an iterable dataset."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

from shim.batches.padding import filler
from shim.batches.walk import map_leaves
from shim.engine import wire
from shim.engine.outcome import Kind, Outcome, StreamFacts
from shim.engine.producer import Producer, Recipe
from shim.engine.streams import PROBE
from shim.options import LastBatch
from shim.sampling import generators
from shim.sampling.partition import ALONE, Share
from shim.sampling.plan import Job
from shim.sampling.seeds import EpochSeed, mix


class StreamReader(Producer):
    """A job's `indices` is the `Share` of the rows to keep, or None to keep them all."""

    _stream: Iterator[Any] = iter(())
    _has_state = False

    def open(self, state: bytes | None) -> None:
        """Start iterating over the dataset, from its own saved `state` if there is one.

        Note [Generators of a stream]
        Workers often split a stream by shuffling alike, with a generator that the dataset holds,
        and then taking every n-th item. Seeding that generator for each worker would lose some
        rows and repeat others. So it gets one new seed for each epoch, the same everywhere.
        """
        recipe, dataset = self._recipe, self._recipe.dataset
        if self._seed is not None:
            for path, generator in generators.held_by(dataset, "dataset").items():
                generators.reseed(generator, mix(self._seed.shared("stream"), path))
        hooks = [getattr(type(dataset), name, None) for name in ("state_dict", "load_state_dict")]
        self._has_state = all(hooks) and not recipe.loose_rows
        if state is not None:
            dataset.load_state_dict(wire.loads(state))
        common = recipe.partitioned or recipe.dealt_by_dataset
        self._stream = self._run(("open", self._worker or 0), iter, dataset, common=common)

    def _make(self, job: Job) -> Outcome:
        purpose = ("stream", self._worker or 0, job.position)
        if job.position == PROBE:
            return self._run(purpose, self._probe, common=True)
        share = job.indices or ALONE
        if job.indices is None and not self._recipe.dealt_by_dataset:
            return self._run(purpose, lambda: self._finish(*self._read(job, share), share))
        # Every rank must read the very same rows, and then draws its own in collation.
        samples, facts = self._run(purpose, self._read, job, share, common=True)
        return self._run(purpose, self._finish, samples, facts, share)

    def _probe(self) -> Outcome:
        samples = list(itertools.islice(self._stream, self._recipe.batch_size))
        rest = self._stream if len(samples) == self._recipe.batch_size else ()
        self._stream = itertools.chain(samples, rest)
        return Outcome(Kind.ROWS, [], facts=StreamFacts(_digest(samples)))

    def _read(self, job: Job, share: Share) -> tuple[list[Any], StreamFacts]:
        recipe = self._recipe
        wanted = (recipe.loose_rows or recipe.batch_size) * share.world
        rows: Iterator[Any] = itertools.islice(self._stream, wanted)
        if share.world > 1 and not recipe.loose_rows:
            # Other ranks' rows are let go at once. The first may be needed as filler.
            rows = (
                row if i == 0 or i % share.world == share.rank else None
                for i, row in enumerate(rows)
            )
        samples = list(rows)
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


def producer_for(
    recipe: Recipe, seed: EpochSeed | None, worker: int | None, state: bytes | None
) -> Producer:
    if not recipe.is_stream:
        return Producer(recipe, seed, worker)
    reader = StreamReader(recipe, seed, worker)
    reader.open(state)
    return reader
