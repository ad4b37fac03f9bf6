"""The first tasks of the next epoch, worked out without moving any sampler or generator.

Note [Head start]
With a seed, the next epoch's batches are already decided, so persistent workers begin on them once
they have finished this one's. It is a guess. The next epoch is planned as if none had been made,
and takes the early batches only if its seed and first tasks are the very ones that were guessed.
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
from shim.loader.spec import LoaderSpec
from shim.reporting.recorder import EpochRecorder
from shim.sampling import epochs, generators, samplers
from shim.sampling.plan import BatchTask
from shim.sampling.position import Position
from shim.sampling.seeds import EpochSeed
from shim.stats import Stats


def for_epoch_after(start: Position, loader: Any, spec: LoaderSpec) -> Foresee | None:
    if spec.options.seed is None or not loader.persistent_workers:
        return None
    if spec.is_stream or spec.skipped or not samplers.can_dry_run(spec.sampler):
        return None
    following = Position(start.epoch + 1, substream=start.substream)
    return functools.partial(_first_tasks, weakref.ref(loader), spec, following)


def _first_tasks(
    watched: weakref.ref[Any], spec: LoaderSpec, start: Position, count: int
) -> tuple[EpochSeed, list[BatchTask]] | None:
    loader = watched()
    # Through shared memory, the caller can still change what the workers' datasets give.
    if loader is None or fork_safety.holds_shared_state(spec.dataset, loader.collate_fn):
        return None
    own = {"loader": loader.generator, "shuffler": spec.shuffler}
    held = spec.sampler_generators() | {name: each for name, each in own.items() if each}
    spec = dataclasses.replace(spec, sampler=samplers.clone(spec.sampler))
    unheard = EpochRecorder(Stats(), None, False, None, set(), 0)
    try:
        with generators.preserved(held):
            for sampler in epochs.epoch_targets(spec.sampler, None):
                sampler.set_epoch(start.epoch)
            dry_run = Epoch(loader, spec, start, Memory(""), unheard, True)
            tasks = list(itertools.islice(dry_run.tasks, count))
            return dry_run.seed and (dry_run.seed, tasks)
    except Exception:
        interrupts.pass_on()
        return None  # If it is real, it is raised when that epoch starts.
