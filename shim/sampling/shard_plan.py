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

    The units that are split are rows, or whole batches if a caller's batch sampler forms them.
    """

    sampler: Any
    batched: bool
    policy: LastBatch | None
    shard: sharding.Shard

    @property
    def _splits_rows(self) -> bool:
        return samplers.is_regular(self.sampler) and self.batched

    @property
    def _units_per_batch(self) -> int:
        return self.sampler.batch_size if self._splits_rows else 1

    @property
    def _effective_policy(self) -> LastBatch:
        """The policy for the last batch, which is the sampler's own unless the options give one."""
        if self.policy:
            return self.policy
        if self.batched and getattr(self.sampler, "drop_last", False):
            return LastBatch.DROP
        return LastBatch.KEEP

    def _unit_count(self) -> int:
        source = self.sampler.sampler if self._splits_rows else self.sampler
        if not isinstance(source, Sized):
            raise OptionsError(
                f"partition=True needs a sampler with a length, and {type(source).__name__} has "
                "none. Give it __len__, or let it shard itself by rank."
            )
        if self._splits_rows:
            return len(source)
        return plan.length(source, self.batched, self.policy)

    def length(self) -> int:
        count = self._unit_count()
        size = self._units_per_batch
        return sharding.batch_count(count, size, self.shard, self._effective_policy)

    def tasks(
        self,
        earlier: Sequence[Sequence[int]],
        reporter: plan.DropReporter,
        check_order: Callable[[Any], None],
        seeded: bool,
    ) -> Iterator[BatchTask]:
        """Yield this rank's tasks for one epoch.

        Args:
            earlier: Each world size that has already run a part of this epoch, with the number of
                batches that each of its ranks had.
            reporter: It is told of dropped rows, and of shares that are unequal.
            check_order: It is given the first units of the order.
            seeded: Whether the order is drawn under a seed.
        """
        shard = self.shard
        size = self._units_per_batch
        policy = self._effective_policy
        units, dropped_rows = self._draw_units(seeded)
        check_order(units[:256])
        for world, done in earlier:
            units = sharding.remaining(units, size, world, done, policy)
        if policy is LastBatch.DROP:
            kept = len(units) - len(units) % (size * shard.world)
            dropped_rows += sum(self._rows_in(unit) for unit in units[kept:])
            reporter.drop(len(shard.of(dropped_rows)), of_any_rank=dropped_rows)
        if policy is LastBatch.KEEP and len(units) % shard.world:
            reporter.notify(sharding.uneven_notice(shard.world))
        for position, (batch, padded) in enumerate(sharding.batches(units, size, shard, policy)):
            if self._splits_rows:
                yield BatchTask(position, batch, padded)
            else:
                task = batch[0]
                # If the unit is itself a filler, then every row in it is padding.
                padded_rows = len(task.indices) if padded else task.padded
                yield BatchTask(position, task.indices, padded_rows)

    def _rows_in(self, unit: Any) -> int:
        if self.batched and not self._splits_rows:
            return len(unit.indices)
        return 1

    def _draw_units(self, seeded: bool) -> tuple[Any, int]:
        """Return all the units, and how many rows the batch sampler's own tail lost."""
        count = self._unit_count()
        tail = plan.DropCounter()
        most = 2 * count + 1024  # A length may be an estimate, but the epoch has to end.
        before = None
        if not seeded and self.shard.world != 1:
            before = generators.states(generators.GLOBALS)
        units: orders.EpochIndices | list[Any] | None
        if self._splits_rows:
            units = orders.whole(self.sampler.sampler)
            if units is None:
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
