"""One process's tasks, when a map-style epoch is partitioned, or was begun by other ranks."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

from shim.errors import OptionsError
from shim.options import LastBatch
from shim.sampling import generators, orders, plan, samplers, sharding
from shim.sampling.plan import BatchTask


@dataclasses.dataclass(frozen=True)
class ShardPlan:
    """Every rank draws the whole order, and takes its own run of it.

    What is split is rows, or else whole batches if a caller's batch sampler has formed them.
    """

    sampler: Any
    batched: bool
    policy: LastBatch | None
    shard: sharding.Shard

    @property
    def _by_row(self) -> bool:
        return samplers.is_regular(self.sampler) and self.batched

    @property
    def _size(self) -> int:
        return self.sampler.batch_size if self._by_row else 1

    @property
    def _rule(self) -> LastBatch:
        drops = self.batched and getattr(self.sampler, "drop_last", False)
        return self.policy or (LastBatch.DROP if drops else LastBatch.KEEP)

    def _count(self) -> int:
        source = self.sampler.sampler if self._by_row else self.sampler
        if not isinstance(source, Sized):
            raise OptionsError(
                f"partition=True needs a sampler with a length, and {type(source).__name__} has "
                "none. Give it __len__, or let it shard itself by rank."
            )
        return len(source) if self._by_row else plan.length(source, self.batched, self.policy)

    def length(self) -> int:
        return sharding.batch_count(self._count(), self._size, self.shard, self._rule)

    def tasks(
        self,
        earlier: Sequence[Sequence[int]],
        reporter: plan.DropReporter,
        check_order: Callable[[Any], None],
        seeded: bool,
    ) -> Iterator[BatchTask]:
        """`earlier` lists each world size that has had a part of this epoch, with its batches."""
        shard, size, rule = self.shard, self._size, self._rule
        units, tail = self._order(seeded)
        check_order(units[:256])
        for world, done in earlier:
            units = sharding.remaining(units, size, world, done, rule)
        if rule is LastBatch.DROP:
            left_over = units[len(units) - len(units) % (size * shard.world) :]
            tail += sum(self._rows_in(unit) for unit in left_over)
            reporter.drop(len(shard.of(tail)), of_any_rank=tail)
        if rule is LastBatch.KEEP and len(units) % shard.world:
            reporter.notify(sharding.uneven_notice(shard.world))
        for position, (batch, padded) in enumerate(sharding.batches(units, size, shard, rule)):
            if self._by_row:
                yield BatchTask(position, batch, padded)
            else:
                task = batch[0]
                yield BatchTask(
                    position, task.indices, len(task.indices) if padded else task.padded
                )

    def _rows_in(self, unit: Any) -> int:
        return len(unit.indices) if self.batched and not self._by_row else 1

    def _order(self, seeded: bool) -> tuple[Any, int]:
        """Return all the units, and how many rows the batch sampler's own tail lost."""
        count, tail = self._count(), plan.DropCounter()
        most = 2 * count + 1024  # A length may be an estimate, but the epoch has to end.
        before = None if seeded or self.shard.world == 1 else generators.states(generators.GLOBALS)
        units: orders.EpochIndices | list[Any] | None
        if self._by_row:
            if (units := orders.whole(self.sampler.sampler)) is None:
                units = list(itertools.islice(self.sampler.sampler, most))
        else:
            epoch = plan.tasks(self.sampler, self.batched, self.policy, tail)
            units = list(itertools.islice(epoch, most))
        if before is not None and before != generators.states(generators.GLOBALS):
            raise OptionsError(
                "partition=True with a shuffling sampler needs a seed, or each process would "
                "shuffle its own way and their shares would overlap. Pass the same seed to all."
            )
        if len(units) == most:
            raise OptionsError(
                f"partition=True needs a sampler that ends, but this one has a length of {count} "
                f"and yields at least {most}. Let it shard itself by rank instead."
            )
        return units, tail.dropped
