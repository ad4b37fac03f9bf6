"""Opening an epoch's source for a given number of workers."""

import dataclasses
from collections.abc import Callable, Iterator

from shim.engines.inline import InlineSource, InlineStream, Snapshots
from shim.engines.process.persistent import Roster
from shim.engines.process.worker_loop import Contract
from shim.engines.process.workers import Shift
from shim.engines.scheduler import Foresee, Pace, WorkerSource
from shim.engines.streams.tasks import StreamBook
from shim.fetch.iterable import StreamReader
from shim.fetch.map import Producer
from shim.fetch.stream_state import Place
from shim.memory.pool import Pool
from shim.sampling.plan import Job
from shim.sampling.seeds import mix


@dataclasses.dataclass
class Engines:
    roster: Roster
    pool: Callable[[], Pool]
    contract: Contract  # All but its count.
    shift: Shift
    pace: Pace
    snapshots: Snapshots

    def open(
        self, workers: int, jobs: Iterator[Job], foresee: Foresee | None, timeout: float = 0
    ) -> InlineSource | WorkerSource:
        start = self.shift.start
        if not workers:
            return InlineSource(Producer(self.contract.recipe, start.seed), jobs, self.pool)
        shift = self.shift._replace(start=start._replace(places=[Place()] * workers))
        pace = dataclasses.replace(self.pace, timeout=self.pace.timeout or timeout)
        return WorkerSource(self.roster, self._contract_for(workers), shift, jobs, pace, foresee)

    def open_stream(self, workers: int, book: StreamBook) -> InlineStream | WorkerSource:
        if not workers:
            reader = StreamReader(self.contract.recipe, self.shift.start.seed)
            return InlineStream(reader, book, self.pool, self.snapshots)
        return WorkerSource(self.roster, self._contract_for(workers), self.shift, book, self.pace)

    def _contract_for(self, workers: int) -> Contract:
        contract = self.contract
        # Unseeded, a second set of workers in one epoch must not repeat the first one's draws.
        self.contract = dataclasses.replace(contract, base_seed=mix(contract.base_seed) >> 2)
        return dataclasses.replace(contract, count=workers)
