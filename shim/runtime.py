"""The state that a loader gains when it is taken over, and how it starts an epoch."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from shim.backends import registry
from shim.engine.dispatch import Pace, WorkerSource
from shim.engine.inline import InlineSource
from shim.engine.producer import Producer, Recipe, Source
from shim.engine.regroup import RegroupedSource
from shim.engine.worker import Contract, EpochStart
from shim.errors import OptionsError
from shim.iterator import BatchIterator, Tally
from shim.options import DataLoaderMode, LastBatch, Options, Settings, batch_factor
from shim.patches import torch_data
from shim.resources import Resources
from shim.sampling import epochs, plan, samplers
from shim.sampling.plan import Job
from shim.sampling.seeds import EpochSeed, call_with_torch_seed, current_rank
from shim.stats import Stats


class Runtime:
    """It reads the loader's attributes anew for each epoch, and never holds the loader."""

    def __init__(self, site: str) -> None:
        self.site = site
        self.stats = Stats()
        self.clock = epochs.EpochClock()
        self.settings = Settings(Options())
        self.options = Options()
        # For each attribute that the options changed: the caller's value, and ours.
        self.changed: dict[str, tuple[Any, Any]] = {}
        self._base_seed: int | None = None
        self._resources: Resources | None = None
        self._iterators: weakref.WeakSet[BatchIterator] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"stats": dataclasses.replace(self.stats), "_base_seed": None}
        state["clock"] = self.clock.detached()
        return state | {"_resources": None, "_iterators": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _iterators=weakref.WeakSet())

    def configure(self, settings: Settings, changed: dict[str, tuple[Any, Any]]) -> None:
        self.settings, self.options, self.changed = settings, settings.resolved(), changed
        self._resources = self._base_seed = None

    def close(self) -> None:
        for iterator in list(self._iterators):
            iterator.close()
        if self._resources is not None:
            self._resources.roster.close()
        self._resources = self._base_seed = None

    def measure(self, loader: Any) -> Callable[[], int]:
        """Return a function that counts an epoch's batches, and does not hold the loader."""
        if isinstance(loader.dataset, IterableDataset):
            size = combined_size(loader) or 1
            return functools.partial(_stream_length, loader.dataset, size, loader.drop_last)
        sampler, batched = torch_data.index_sampler(loader), torch_data.is_batched(loader)
        return functools.partial(plan.length, sampler, batched, self.options.last_batch)

    def iterate(self, loader: Any) -> BatchIterator:
        _check_pace(loader)
        options = self.options
        resources = self._resources_for(loader)
        audience = epochs.listeners(torch_data.index_sampler(loader), loader.dataset)
        epoch, announce = self.clock.begin(audience, seeded=options.seed is not None)
        seed = None if options.seed is None else EpochSeed(options.seed, epoch, current_rank())
        recipe = self._recipe(loader)
        tally = self._tally(loader)
        jobs, base_seed = self._draw_plan(loader, recipe, seed, tally)

        source: Source
        if loader.num_workers:
            contract = Contract(
                recipe,
                loader.num_workers,
                base_seed,
                loader.worker_init_fn,
                loader.persistent_workers,
            )
            start = EpochStart(seed, epoch if announce else None)
            source = self._worker_source(loader, resources, contract, start, jobs)
        else:
            producer = Producer(recipe, seed)
            if jobs is None:
                producer.open_stream()
            source = InlineSource(producer, jobs or map(Job, itertools.count()), resources.pool)

        length = self.measure(loader)
        iterator = BatchIterator(source, resources.placer, options, seed, tally, length)
        self._iterators.add(iterator)
        return iterator

    def _resources_for(self, loader: Any) -> Resources:
        needs = (registry.current_device(self.options), loader.num_workers, loader.pin_memory)
        if self._resources is None or not self._resources.suit(*needs):
            self._resources = Resources(*needs, self.options.max_buffer_bytes)
        return self._resources

    def _recipe(self, loader: Any) -> Recipe:
        options = self.options
        is_stream, size = isinstance(loader.dataset, IterableDataset), combined_size(loader)
        last_batch = options.last_batch or (LastBatch.DROP if loader.drop_last else LastBatch.KEEP)
        regroups = options.mode is DataLoaderMode.ASYNC_REBATCHED and loader.num_workers > 0
        return Recipe(
            loader.dataset,
            loader.collate_fn,
            is_stream,
            torch_data.is_batched(loader),
            size or 1,
            last_batch,
            options.mask_key if last_batch is LastBatch.PAD else None,
            (options.rebatched_worker_size or size) if regroups and is_stream and size else None,
        )

    def _tally(self, loader: Any) -> Tally:
        options = self.options
        must_yield = options.last_batch is LastBatch.DROP or batch_factor(options) > 1
        sampler = torch_data.index_sampler(loader)
        callers_sampler = self.changed.get("batch_sampler", (sampler,))[0]
        warning = None
        if (
            self.settings.forces_drop
            and not getattr(callers_sampler, "drop_last", False)
            and (isinstance(loader.dataset, IterableDataset) or samplers.is_sequential(sampler))
        ):
            warning = (
                f"in each epoch of the unshuffled loader built at {self.site}. If it is for "
                "evaluation, build it with for_training=False. If not, pass last_batch='drop'."
            )
        engine = {0: "inline", 1: "1 worker"}.get(loader.num_workers)
        engine = engine or f"{loader.num_workers} workers"
        return Tally(self.stats, engine, combined_size(loader), must_yield, warning)

    def _draw_plan(
        self, loader: Any, recipe: Recipe, seed: EpochSeed | None, tally: Tally
    ) -> tuple[Iterator[Job] | None, int]:
        """Return the epoch's jobs, None for a stream, and the workers' base seed."""
        sampler = torch_data.index_sampler(loader)
        start = functools.partial(
            plan.jobs, sampler, recipe.batched, self.options.last_batch, tally.drop
        )
        if seed is not None:
            # The draw moves the caller's generator, so that it gives the order it gives torch.
            call_with_torch_seed(0, torch_data.draw_base_seed, loader.generator)
            return None if recipe.is_stream else plan.seeded(start, sampler, seed), 0

        # A sampler may draw when it is started, so this is torch's sequence, step for step.
        jobs = start()
        if not loader.persistent_workers or self._base_seed is None:
            self._base_seed = torch_data.draw_base_seed(loader.generator)
            jobs = start() if loader.num_workers else jobs
        return None if recipe.is_stream else jobs, self._base_seed

    def _worker_source(
        self,
        loader: Any,
        resources: Resources,
        contract: Contract,
        start: EpochStart,
        jobs: Iterator[Job] | None,
    ) -> Source:
        in_order = start.seed is not None or getattr(loader, "in_order", True)
        context = loader.multiprocessing_context or torch.multiprocessing
        pace = Pace(context, loader.prefetch_factor or 2, loader.timeout, in_order)
        source = WorkerSource(resources.roster, contract, start, jobs, pace)
        recipe = contract.recipe
        if recipe.loose_rows is None:
            return source
        return RegroupedSource(source, Producer(recipe, start.seed), recipe.batch_size)


def combined_size(loader: Any) -> int | None:
    """The rows in a full batch. See Note [Rebuilt loaders]."""
    sizes = map(samplers.declared_size, samplers.layers(loader.batch_sampler))
    return next((size for size in sizes if size is not None), None)


def _stream_length(dataset: Any, size: int, drop: bool) -> int:
    return len(dataset) // size if drop else -(-len(dataset) // size)


def _check_pace(loader: Any) -> None:
    if loader.timeout and not loader.num_workers:
        raise OptionsError(
            f"timeout={loader.timeout} needs workers, but num_workers is 0. Remove the timeout, "
            "or use workers."
        )
    if loader.num_workers and loader.prefetch_factor == 0:
        raise OptionsError("prefetch_factor=0 would give the workers no job. Use 1 or more.")
