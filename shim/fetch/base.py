"""What the fetchers of map-style and iterable datasets share: seeding, collating and timing."""

import abc
import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from torch.utils.data import default_collate

from shim import interrupts
from shim.batches.moving import plain_leaves
from shim.batches.padding import mask_for, with_mask
from shim.batches.walk import check_depth
from shim.caching.store import Store
from shim.clock import Clock
from shim.errors import BatchError, annotate
from shim.fetch import phases
from shim.fetch.config import FetchConfig
from shim.fetch.error_files import files_of
from shim.fetch.result import Diagnostics, FetchResult, ResultKind
from shim.fetch.seeding import HeldGenerators
from shim.fetch.survey import Survey
from shim.memory.allocate import Allocate, Stacker, no_memory
from shim.patches import torch_data
from shim.sampling.epochs import dataset_targets, restore_epoch
from shim.sampling.plan import BatchTask
from shim.sampling.seeds import EpochSeed
from shim.stats import FULL

T = TypeVar("T")
NO_ROOM = "it is off, since it has no room in shared memory"


class Fetcher(abc.ABC):
    """Does tasks for one epoch. The same code runs inline and in a worker."""

    can_reread = False  # A task can be done twice, and its dataset is seeded for each batch.
    _always_has_diagnostics = False
    error_counts = True  # It says whether an error from `fetch` has used up the task's rows.

    def __init__(
        self,
        config: FetchConfig,
        seed: EpochSeed | None,
        worker: int | None = None,
        phase: phases.Cell | None = None,
    ) -> None:
        self._config = config
        self._seed = seed
        self._worker = worker
        self._phase = [phases.IDLE] if phase is None else phase
        self.diagnostics = Diagnostics()  # These go with the next result.
        self._reported_reason: str | None = None
        self._fallback_reason = config.fallback_reason or ""
        self._loaded_at = 0.0
        self._clock = Clock()
        self._stacker = Stacker(promote_dtypes=worker is None or config.promote_dtypes)
        self._collate_fn = config.collate_fn
        self._may_hide_tensors = False
        if config.collate_fn is default_collate:
            self._collate_fn = torch_data.default_collate_with(self._stacker)
            # It puts the rows of a registered type into objects of that type.
            self._may_hide_tensors = config.is_page_locked and worker is None
        if config.replacer is not None:
            config.replacer.start_epoch()
        if config.cache is not None:
            config.cache.store.start_epoch()
            config.cache.calls.start_epoch()
        self._survey: Survey | None = None
        if config.survey_after is not None and not worker:  # One worker is enough.
            self._survey = Survey(*config.survey_after)
        self._held: HeldGenerators | None = None  # Found for the first batch that needs a seed.
        # Inline, another loader over the same dataset may have set another epoch.
        self._epoch_targets = (
            list(dataset_targets(config.dataset)) if seed and worker is None else []
        )

    @abc.abstractmethod
    def _fetch(self, task: BatchTask) -> FetchResult: ...

    def _add_diagnostics(self, task: BatchTask) -> None:
        raise NotImplementedError

    def _report_cache(self, store: Store) -> None:
        if store.use:
            self.diagnostics["cache_use"] = dict(store.use), store.used_bytes
            store.use.clear()
        if store.memory.is_unavailable and store.folder is None:
            self.note("cache", NO_ROOM)
        elif store.is_full:
            self.note("cache", FULL)
        if store.folder is not None and store.folder.problem:
            self.diagnostics["cache_dir_problem"] = store.folder.path, store.folder.problem
            store.folder.problem = ""
        if store.difference:
            self.note("cache", "it is off, since it failed an audit")
            self.diagnostics["cache_difference"] = store.difference
            store.difference = ""

    def fetch(self, task: BatchTask, allocate: Allocate = no_memory) -> FetchResult:
        """Default collation takes its memory from `allocate`."""
        self._stacker.allocate = allocate
        self._phase[0] = phases.READING
        if self._epoch_targets and self._seed is not None:
            restore_epoch(self._epoch_targets, self._seed.epoch)
        clock = self._clock
        started = perf_counter()
        if is_timed := started > clock.due:
            clock.start()
        try:
            result = self._fetch(task)
            if self._always_has_diagnostics:
                self._add_diagnostics(task)
            if self._config.cache is not None:
                self._report_cache(self._config.cache.store)
        except Exception as error:
            interrupts.pass_on()
            # A stream's rows until then go into its next batch.
            self.error_counts = self.can_reread or self._phase[0] != phases.READING
            note = f"Raised while {self._config.activity(self._phase[0], task)}."
            if files := files_of(error):
                note += f" The code that raised was using {' and '.join(map(repr, files))}."
            annotate(error, note)
            raise
        finally:
            self._stacker.allocate = no_memory
        ended = perf_counter()
        if is_timed:
            clock.stop()
        result.shares = clock.shares
        loaded_at = self._loaded_at if self._loaded_at > started else ended
        result.load_seconds = loaded_at - started
        result.collate_seconds = ended - loaded_at
        if self._fallback_reason != self._reported_reason and result.kind is ResultKind.BATCH:
            self._reported_reason = self._fallback_reason
            self.diagnostics["fallback_reason"] = self._fallback_reason
        if self.diagnostics:
            result.diagnostics = self.diagnostics
            self.diagnostics = Diagnostics()
        return result

    def warn(self, text: str) -> None:
        self.diagnostics.setdefault("warnings", []).append(text)

    def note(self, subject: str, text: str) -> None:
        self.diagnostics.setdefault("notes", {})[subject] = text

    def close(self) -> None:  # noqa: B027
        """End its threads."""

    def _with_faster_calls(self, task: BatchTask, work: Callable[..., T], *args: Any) -> T:
        """Run the user's code for a task, with the library calls in it replaced and remembered."""
        survey = self._survey
        if survey is None:
            return self._with_handlers(task, work, *args)
        usual = functools.partial(self._with_handlers, task, work, *args)
        result = survey.call(usual, functools.partial(work, *args), self.diagnostics)
        if survey.is_done:
            self._survey = None
        return result

    def _with_handlers(self, task: BatchTask, work: Callable[..., T], *args: Any) -> T:
        if self._config.cache is not None:
            args = (work, *args)
            work = self._config.cache.calls.call
        replacer = self._config.replacer
        audits = self._config.audits
        if replacer is None or audits.has_failed:
            return work(*args)
        try:
            return replacer.call(task.position, work, *args)
        finally:
            if replacer.note is not None:
                self.note("faster calls", replacer.note)
                replacer.note = None
            if replacer.difference:
                audits.has_failed = True
                self.diagnostics["audit_failed"] = replacer.difference

    def _seeded(self, purpose: tuple[int | str, ...], work: Callable[[], T]) -> T:
        if self._seed is None:
            return work()
        if self._held is None:
            # See Note [Generators of a stream].
            roots = {"dataset": self._config.dataset} if self.can_reread else {}
            self._held = HeldGenerators(roots | {"collate_fn": self._config.collate_fn})
        # A stream's generators run on from batch to batch, so collation must not disturb them.
        restores = self._worker is None or not self.can_reread
        result = self._held.call(self._seed.own(*purpose), work, restores, self.can_reread)
        while self._held.warnings:
            self.warn(self._held.warnings.pop(0))
        return result

    def _collate(self, samples: Any, rows: int, padded: int) -> FetchResult:
        given = list(samples) if padded and isinstance(samples, list) else None
        batch = self._collated(samples)
        if self._config.mask_key is not None:
            batch = with_mask(batch, self._config.mask_key, mask_for(rows, padded, given, samples))
        return FetchResult(ResultKind.BATCH, batch, rows, padded)

    def _collated(self, samples: Any) -> Any:
        self._phase[0] = phases.COLLATING
        self._loaded_at = perf_counter()
        if self._may_hide_tensors and plain_leaves(samples[0]) is None:
            self._stacker.allocate = no_memory
        try:
            batch = self._collate_fn(samples)
        except RecursionError:
            try:
                check_depth(samples)
            except BatchError as error:
                raise error from None  # Not with a thousand frames of recursion.
            raise
        check_depth(batch)
        return batch
