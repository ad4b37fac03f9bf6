"""One epoch of a map-style dataset."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from shim import interrupts
from shim.engines.auto.source import AutoSource
from shim.engines.auto.tuner import Tuner
from shim.engines.base import MapTasks, Source
from shim.engines.inline import InlineEngine
from shim.engines.process import shared_state, warm_start
from shim.engines.process.messages import StartEpoch, WorkerConfig
from shim.engines.scheduler import Scheduler
from shim.fetch import cached
from shim.fetch.loader_cache import LoaderCache
from shim.fetch.map import MapFetcher
from shim.fetch.samples import has_getitems
from shim.loader import framework, own_state, resume
from shim.loader.epoch import Epoch
from shim.loader.map_passes import MapPasses
from shim.loader.progress import Progress
from shim.loader.resources import Resources
from shim.loader.spec import LoaderSpec, length_of
from shim.options import DataLoaderMode, LastBatch, cache_size
from shim.patches import torch_data, torchdata
from shim.reporting.recorder import EpochRecorder
from shim.sampling import epochs, generators, plan, samplers
from shim.sampling.plan import BatchTask
from shim.sampling.position import OrderDraws, Position
from shim.sampling.seeds import EpochSeed, WorkerInit
from shim.sampling.traits import ShardTail, traits_of
from shim.stats import SAMPLES_NOTE, CacheUse, Stats


class MapEpoch(Epoch[MapPasses]):
    def open(self, resources: Resources, worker_epoch: int | None) -> Source:
        spec = self.spec
        seed = self.seed
        pool = resources.pool
        profile = self.recorder.stats.profile
        reason = None if spec.batched else "batch_size is None"
        fetch = self._fetch_config(
            resources, reason if spec.options.fast_paths else "fast_paths=False"
        )
        sends_state = self.passes.asks_workers(spec)
        fetch = dataclasses.replace(
            fetch,
            sends_state=sends_state,
            has_advice=profile.epochs > 0 and not profile.is_fast,
            snapshot_interval=self.snapshot_steps,
        )

        def inline(epoch: StartEpoch) -> InlineEngine:
            return InlineEngine(MapFetcher(fetch, seed, cache_version=epoch.cache_version), pool)

        tasks = MapTasks(self.tasks())
        epoch = StartEpoch(seed, worker_epoch, dataset_states=self.passes.for_workers)
        if epoch.dataset_states:
            tasks.turn = self.start.batches % spec.num_workers
        engines = self._engines(resources, fetch, epoch, inline)
        if fetch.cache is not None and not profile.is_fast:
            arguments = fetch.cache, engines.config, self.recorder
            engines.cache_version = functools.partial(_cache_version, *arguments)
        scheduler = self._scheduler(tasks, engines)
        scheduler.starts_workers_first = not samplers.can_dry_run(spec.sampler)
        if not spec.has_map_state:  # That ties a batch to its worker, and an epoch to the last.
            self._let_work_go_to_any_worker(scheduler, engines.config)
            self._let_the_next_epoch_start_early(scheduler)
        if not spec.is_tuned:
            return self._replayed(self._started(scheduler))
        needs_workers = self.loader.timeout or spec.options.mode is not DataLoaderMode.SYNC
        least = int(bool(needs_workers) or not _only_seeds(engines.config.init_fn))
        if resources.tuner is None:
            resources.tuner = Tuner(spec.num_workers, least)
        tuner = resources.tuner
        tuner.batches_to_a_start = None if spec.persistent_workers else length_of(spec.sampler)
        return self._replayed(AutoSource(scheduler, tuner, engines, self.recorder.on_engine))

    def new_progress(self) -> Progress:
        spec = self.spec
        start = dataclasses.replace(self.passes.with_base_seed(self.start), workers=None)
        first = resume.first_cursor(start, spec)
        first = first._replace(dataset_states=self.passes.first_worker_states(spec))
        progress = Progress(start, first, spec.rank, self.order, None, spec.adapter.read_ahead)
        self.passes.note_loop(progress)
        return progress

    def _let_work_go_to_any_worker(self, scheduler: Scheduler, config: WorkerConfig) -> None:
        spec = self.spec
        is_seeded = self.seed is not None
        if (spec.num_workers > 1 or spec.is_tuned) and _are_alike(config):
            scheduler.is_dynamic = is_seeded
            self.recorder.stats.profile.can_hand_out = True
            # Another sampler may follow the training, so when it is read must not depend on timing.
            scheduler.may_read_further = is_seeded and samplers.can_dry_run(spec.sampler)
            scheduler.batch_size = functools.partial(samplers.declared_size, spec.sampler)

    def _let_the_next_epoch_start_early(self, scheduler: Scheduler) -> None:
        spec = self.spec
        seed = self.seed
        if not (seed and spec.persistent_workers) or spec.skipped:
            return
        # After `set_epoch`, the early samples would be cached as this epoch's.
        spoils_cache = cache_size(spec.options) and list(epochs.dataset_targets(spec.dataset))
        if samplers.can_dry_run(spec.sampler) and not spoils_cache:
            following = Position(seed.epoch + 1, substream=seed.substream)
            planner = functools.partial(_dry_run, weakref.ref(self.loader), spec, following)
            scheduler.on_idle = functools.partial(warm_start.prefetch_next_epoch, planner)

    def tasks(self) -> Iterator[BatchTask]:
        """Start the sampler, and return the tasks that are still to be delivered."""
        spec = self.spec
        start = self.start
        seed = self.seed
        recorder = self.recorder
        if saved := start.own.get("torchdata"):
            return self._rest_of_torchdatas(saved)
        policy = spec.options.last_batch
        begin: Callable[[], Iterator[BatchTask]]
        if spec.own_shard is not None or start.earlier:
            # It lasts as long as the epoch, so it must not hold the loader.
            arguments = start.earlier, recorder, self._order_check(), seed is not None
            begin = functools.partial(spec.shard_plan().tasks, *arguments)
        else:
            begin = functools.partial(plan.tasks, spec.sampler, spec.batched, policy, recorder)
        if seed is not None and spec.synchronized_generator:
            generators.reseed(spec.synchronized_generator, seed.shared("order") | 1 << 62)
        if seed is not None:
            begin = functools.partial(plan.seeded, begin, spec.sampler, seed, policy)
        elif spec.skipped:
            begin = functools.partial(plan.lazily, begin)

        held = self.passes.order_generators(spec)
        if self.passes.has_loaded_sampler:
            expected = start.own.get("first_indices")
            begin = functools.partial(own_state.from_the_start, begin, expected, held)

        order = OrderDraws(held, self._global_generators(), start.draws)
        self.order = order
        tasks = self._started_sampler(order, begin)
        if (tail := traits_of(spec.sampler).shard_tail(spec.sampler)) is not None:
            tasks = _with_shard_tail(tasks, tail, spec, recorder)
        is_masked = spec.last_batch is LastBatch.PAD and spec.own_shard is None
        if is_masked and (last := samplers.batch_ending_in_a_repeat(spec.sampler)) is not None:
            tasks = (t._replace(padded=t.padded + 1) if t.position == last else t for t in tasks)
        tasks = order.watch(tasks)
        first = resume.first_cursor(start, spec)
        if first.batches or first.ahead:
            return plan.resumed(tasks, first.batches, first.ahead, start.last_indices, recorder)
        return tasks

    def _global_generators(self) -> dict[str, Any]:
        """Return those whose states the order may depend on."""
        if self.seed is not None:
            return {}
        if samplers.draws_from_torch_alone(self.spec.sampler):
            return {"torch": torch.default_generator}
        return generators.GLOBALS

    def _started_sampler(
        self, order: OrderDraws, begin: Callable[[], Iterator[BatchTask]]
    ) -> Iterator[BatchTask]:
        if self.seed is not None:
            self._draw_base_seed()
            return order.start_seeded(begin)
        # A sampler may draw when it is started, so this is torch's sequence, step for step.
        tasks = order.run("start", begin)
        has_workers = self.spec.num_workers > 0
        if self._draw_base_seed() and has_workers:
            tasks = order.run("start", begin)
        elif self.start.has_begun and not has_workers and self._shares_its_generator():
            # Or the next epoch's order would differ.
            torch_data.draw_base_seed(self.loader.generator)
        return tasks

    def _shares_its_generator(self) -> bool:
        """Whether the base seed's draw comes after the order's, from the same generator."""
        *_, innermost = samplers.layers(self.spec.sampler)
        is_shared = getattr(innermost, "generator", None) is self.loader.generator is not None
        return is_shared and traits_of(innermost).starts_at_once

    def _rest_of_torchdatas(self, saved: dict[str, Any]) -> Iterator[BatchTask]:
        """Return the tasks left in an epoch that torchdata began, from its sampler's state."""
        spec = self.spec
        recorder = self.recorder
        rest = torchdata.RestOfEpoch(spec.sampler, spec.batch_size, saved)
        self._draw_base_seed()
        if "start" not in self.start.draws:  # Theirs draws one, and then puts the saved one back.
            torch_data.draw_base_seed(self.loader.generator)
        order = OrderDraws(spec.sampler_generators(), generators.GLOBALS, self.start.draws)
        self.order = order
        arguments = rest, spec.batched, spec.options.last_batch, recorder
        tasks = order.watch(order.run("start", plan.tasks, *arguments))
        tasks = (task._replace(position=task.position + rest.skipped) for task in tasks)
        return plan.resumed(tasks, self.start.batches, frozenset(), None, recorder)


def _dry_run(
    watched: weakref.ref[DataLoader[Any]], spec: LoaderSpec, start: Position, count: int
) -> tuple[EpochSeed, list[BatchTask]] | None:
    """A `NextEpochPlanner`, which moves no sampler or generator. See Note [Warm start]."""
    loader = watched()
    # Through shared memory, the caller can still change what the workers' datasets give.
    if loader is None or shared_state.holds_shared_state(spec.dataset, loader.collate_fn):
        return None
    own = {"loader": loader.generator, "framework": spec.synchronized_generator}
    held = spec.sampler_generators() | {name: each for name, each in own.items() if each}
    spec = dataclasses.replace(spec, sampler=samplers.clone(spec.sampler))
    unused = EpochRecorder(Stats(), None, False, None, set(), 0)
    try:
        with generators.preserved(held):
            for sampler in epochs.epoch_targets(spec.sampler, None):
                sampler.set_epoch(start.epoch)
            epoch = MapEpoch(loader, spec, start, MapPasses(), unused, None)
            return epoch.seed and (epoch.seed, list(itertools.islice(epoch.tasks(), count)))
    except Exception:
        interrupts.pass_on()
        return None  # If it is real, it is raised when that epoch starts.


def _cache_version(
    cache: LoaderCache, config: WorkerConfig, recorder: EpochRecorder, workers: int
) -> int | None:
    """Return the version of the dataset whose samples are to be held, or None if none are."""
    fetch = config.fetch
    if workers and not _only_seeds(config.init_fn):
        cache.refuse_samples("worker_init_fn may change the dataset")
    elif fetch.batched and has_getitems(fetch.dataset):
        cache.refuse_samples("__getitems__ may make a sample depend on its batch")
    elif cache.holds_samples:
        held = recorder.stats.profile.cache_kinds.get(cached.KIND, CacheUse())
        if change := cache.refresh(fetch.dataset, workers > 0, held.stored_seconds):
            recorder.note("cache", f"it was emptied, since {change} had changed")
    if cache.refusal:
        recorder.note(SAMPLES_NOTE, f"they are not cached, since {cache.refusal}")
    return cache.version if cache.holds_samples else None


def _are_alike(config: WorkerConfig) -> bool:
    """Whether all workers are known to make the same batch of a seeded task."""
    if not _only_seeds(config.init_fn):
        return False
    roots = config.fetch.dataset, config.fetch.collate_fn
    seeded, every = (generators.reachable(roots, "", in_code=flag) for flag in (False, True))
    return len(seeded) == len(every)


def _only_seeds(init_fn: object) -> bool:
    """Whether the dataset can do without this `worker_init_fn`."""
    function = init_fn.func if isinstance(init_fn, functools.partial) else init_fn
    if init_fn is None or type(function) is WorkerInit:
        return True
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return any(package in each.seeding_packages for each in framework.REGISTERED)


def _with_shard_tail(
    tasks: Iterator[BatchTask],
    tail: ShardTail,
    spec: LoaderSpec,
    recorder: EpochRecorder,
) -> Iterator[BatchTask]:
    """Count the rows that a framework drops to even out the ranks, and mask those it repeats."""
    if tail.is_dropped:
        recorder.drop(len(spec.shard.of(tail.rows)), of_any_rank=tail.rows)
    masks = spec.last_batch is LastBatch.PAD and not tail.is_dropped
    for task in tasks:
        is_tail = masks and task.position == tail.position
        yield task._replace(padded=len(task.indices) - tail.own_rows) if is_tail else task
