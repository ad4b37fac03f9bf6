"""The first jobs of the next epoch, worked out without moving any sampler or generator.

Note [Head start]
With a seed, the next epoch's batches are already decided, so persistent workers begin on them once
they have finished this one's. It is a guess. The next epoch is planned as if none had been made,
and takes the early batches only if its seed and first jobs are the very ones that were guessed.
"""

import dataclasses
import functools
import itertools
import weakref
from typing import Any

from shim import interrupts
from shim.engines.auto import fork_safety
from shim.engines.scheduler import Foresee
from shim.loader.epoch import Epoch, Memory
from shim.loader.spec import Layout
from shim.reporting.recorder import Tally
from shim.sampling import epochs, generators, samplers
from shim.sampling.plan import Job
from shim.sampling.position import Position
from shim.sampling.seeds import EpochSeed
from shim.stats import Stats


def for_epoch_after(start: Position, loader: Any, layout: Layout) -> Foresee | None:
    if layout.options.seed is None or not loader.persistent_workers:
        return None
    if layout.is_stream or layout.skipped or not samplers.can_be_rehearsed(layout.sampler):
        return None
    following = Position(start.epoch + 1, substream=start.substream)
    return functools.partial(_first_jobs, weakref.ref(loader), layout, following)


def _first_jobs(
    watched: weakref.ref[Any], layout: Layout, start: Position, count: int
) -> tuple[EpochSeed, list[Job]] | None:
    loader = watched()
    # Through shared memory, the caller can still change what the workers' datasets give.
    if loader is None or fork_safety.holds_shared_state(layout.dataset, loader.collate_fn):
        return None
    own = {"loader": loader.generator, "shuffler": layout.shuffler}
    held = layout.sampler_generators() | {name: each for name, each in own.items() if each}
    layout = dataclasses.replace(layout, sampler=samplers.clone(layout.sampler))
    unheard = Tally(Stats(), None, False, None, set(), 0)
    try:
        with generators.preserved(held):
            for sampler in epochs.listeners(layout.sampler, None):
                sampler.set_epoch(start.epoch)
            rehearsal = Epoch(loader, layout, start, Memory(""), unheard, True)
            jobs = list(itertools.islice(rehearsal.jobs, count))
            return rehearsal.seed and (rehearsal.seed, jobs)
    except Exception:
        interrupts.pass_on()
        return None  # If it is real, it is raised when that epoch starts.
