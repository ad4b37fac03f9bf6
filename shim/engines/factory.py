"""Opening an epoch's source for a given number of workers."""

import dataclasses
from collections.abc import Callable, Iterator

from shim.engines.inline import InlineSource, InlineStream, Snapshots
from shim.engines.process.persistent import PersistentWorkers
from shim.engines.process.worker_loop import WorkerConfig
from shim.engines.process.workers import Shift
from shim.engines.scheduler import Foresee, Pace, WorkerSource
from shim.engines.streams.tasks import StreamTasks
from shim.fetch.iterable import IterableFetcher
from shim.fetch.map import MapFetcher
from shim.fetch.stream_state import ReaderState
from shim.memory.pool import Pool
from shim.sampling.plan import BatchTask
from shim.sampling.seeds import mix


@dataclasses.dataclass
class Engines:
    roster: PersistentWorkers
    pool: Callable[[], Pool]
    contract: WorkerConfig  # All but its count.
    shift: Shift
    pace: Pace
    snapshots: Snapshots

    def open(
        self, workers: int, tasks: Iterator[BatchTask], foresee: Foresee | None, timeout: float = 0
    ) -> InlineSource | WorkerSource:
        start = self.shift.start
        if not workers:
            return InlineSource(MapFetcher(self.contract.config, start.seed), tasks, self.pool)
        shift = self.shift._replace(start=start._replace(places=[ReaderState()] * workers))
        pace = dataclasses.replace(self.pace, timeout=self.pace.timeout or timeout)
        return WorkerSource(self.roster, self._contract_for(workers), shift, tasks, pace, foresee)

    def open_stream(self, workers: int, book: StreamTasks) -> InlineStream | WorkerSource:
        if not workers:
            reader = IterableFetcher(self.contract.config, self.shift.start.seed)
            return InlineStream(reader, book, self.pool, self.snapshots)
        return WorkerSource(self.roster, self._contract_for(workers), self.shift, book, self.pace)

    def _contract_for(self, workers: int) -> WorkerConfig:
        contract = self.contract
        # Unseeded, a second set of workers in one epoch must not repeat the first one's draws.
        self.contract = dataclasses.replace(contract, base_seed=mix(contract.base_seed) >> 2)
        return dataclasses.replace(contract, count=workers)
