"""Opening an epoch's source for a given number of workers."""

import dataclasses
from collections.abc import Callable, Iterator

from shim.engine.crew import Shift
from shim.engine.dispatch import Foresee, Pace, WorkerSource
from shim.engine.inline import InlineSource
from shim.engine.pool import Pool
from shim.engine.reader import producer_for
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

    def open(
        self,
        workers: int,
        jobs: Iterator[Job] | StreamBook,
        foresee: Foresee | None,
        timeout: float = 0,
    ) -> InlineSource | WorkerSource:
        contract, start = self.contract, self.shift.start
        if not workers:
            producer = producer_for(contract.recipe, start.seed, None, start.states[0])
            return InlineSource(producer, jobs, self.pool)
        # Unseeded, a second set of workers in one epoch must not repeat the first one's draws.
        self.contract = dataclasses.replace(contract, base_seed=mix(contract.base_seed) >> 2)
        if not contract.recipe.is_stream:
            start = start._replace(states=[None] * workers)
        shift = self.shift._replace(start=start)
        contract = dataclasses.replace(contract, count=workers)
        pace = dataclasses.replace(self.pace, timeout=self.pace.timeout or timeout)
        return WorkerSource(self.roster, contract, shift, jobs, pace, foresee)
