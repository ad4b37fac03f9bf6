"""Opening an epoch's source for a given number of workers."""

import dataclasses
from collections.abc import Callable, Iterator

from shim.engine.crew import Shift
from shim.engine.dispatch import Foresee, Pace, WorkerSource
from shim.engine.inline import InlineSource, InlineStream, Snapshots
from shim.engine.marks import Place
from shim.engine.pool import Pool
from shim.engine.producer import Producer
from shim.engine.reader import StreamReader
from shim.engine.roster import Roster
from shim.engine.streams import StreamBook
from shim.engine.worker import Contract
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
