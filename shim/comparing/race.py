"""Choosing the ways in which to run a loader, running each, and judging them against torch's."""

import contextlib
import dataclasses
import math
import numbers
import sys
import tempfile
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from shim.caching.memory import safe_share
from shim.comparing import fingerprints, isolation, recommendation, trial
from shim.comparing.result import Comparison, Row
from shim.comparing.trial import Outcome, Trial
from shim.errors import LoadingError, OptionsError, TargetError
from shim.integrations.adopt import base_loader
from shim.loader.dataloader import is_ours, runtime_of
from shim.memory import limits
from shim.options import Options, batch_factor, cache_size
from shim.patches import torch_data
from shim.reporting import advice, figures
from shim.sampling import samplers
from shim.stats import AFFINITY_NOTE, FORMAT_NOTE, HotSpot

T = TypeVar("T")
SECONDS = 40.0
# The time is divided by this, which is about how many trials there are with their start-up.
_SHARES = 8
# A trial of ours is ended once it has taken this many times as long as torch's, and this long.
_PATIENCE = 10
_LEAST_PATIENCE_SECONDS = 30.0
_MOST_WORKERS = 16
_MOST_THREADS = 32
# With these, the batches are meant to differ from torch's.
_CHANGING_OPTIONS = (
    *("seed", "last_batch", "num_workers", "mode", "partition", "device_transform", "threads"),
    *("persistent_workers", "device_iterations", "replication_factor", "gradient_accumulation"),
)


def compare(loader: DataLoader[Any], /, seconds: float = SECONDS, **fields: Any) -> Comparison:
    """Race a loader under torch and under our options, and check that the batches are the same.

    Each runs in a fork and delivers to the CPU. So the loader, its dataset and the random
    generators are left as they were.

    Args:
        loader: torch's loader, one of ours, or one that accelerate has prepared.
        seconds: About how long the comparison may take.
        **fields: Fields of `Options`, which all our rows have.

    Returns:
        A result that prints as a table. `equal` says whether our batches and draws were torch's.
        `rows` has the `name`, `options`, `samples_per_second`, `megabytes`, `equal` and
        `difference` of each way to run the loader.
    """
    return Race(loader, seconds, fields).run()


def check_seconds(seconds: object) -> None:
    is_a_number = isinstance(seconds, numbers.Real) and not isinstance(seconds, bool)
    if not (is_a_number and 0 < seconds < math.inf):  # type: ignore[operator]
        raise OptionsError(f"seconds={seconds!r} is not a length of time. Give a number above 0.")


@dataclasses.dataclass
class Race:
    """One comparison. `script` has the words after `python -m shim compare`, if that was used."""

    loader: DataLoader[Any]
    seconds: float
    fields: dict[str, Any]
    script: list[str] | None = None

    def __post_init__(self) -> None:
        check_seconds(self.seconds)
        self._options = Options(**self.fields).replace(backend="cpu", device=None)
        self.loader = _comparable(self.loader)
        isolation.require_fork()
        self._as_written = trial.as_written(self.loader)
        self._is_stream = isinstance(self.loader.dataset, IterableDataset)
        self._deadline = perf_counter() + self.seconds
        self._patience: float | None = None
        self._trials = 0
        self._rows: list[Row] = []
        self._outcomes: dict[str, Outcome] = {}
        self._megabytes = trial.megabytes()

    def run(self) -> Comparison:
        try:
            self._run_torch()
            ours = self._run_ours("shim", {})
            self._check_torch_against_itself(ours)
            spots = self._profile()
            if ours.samples_per_second is not None:
                self._try_options(ours)
        finally:
            _show_progress("")
        self._count_samples()
        paragraphs = recommendation.in_words(self._rows, self._is_stream, self.script)
        return Comparison(
            ours.equal,
            self._rows,
            self._heading(),
            self._verdict(),
            spots,
            paragraphs + self._notes(),
        )

    def _trial(self, options: Options | None, count: int | None = None) -> Trial:
        return Trial(self.loader, options, self.seconds / _SHARES, count)

    def _in_a_fork(self, name: str, function: Callable[[], T]) -> T:
        self._trials += 1
        _show_progress(f"shim compare: trial {self._trials}, {name}")
        return isolation.in_a_fork(function, self.loader.dataset, self._patience)

    def _run_torch(self) -> None:
        started = perf_counter()
        try:
            self._theirs = self._in_a_fork("torch", self._trial(None).run)
        except LoadingError as error:
            raise LoadingError(f"This loader fails under torch itself: {error}") from None
        if not self._theirs.batches:
            raise LoadingError("This loader gives no batch, so there is nothing to compare.")
        self._patience = max(_PATIENCE * (perf_counter() - started), _LEAST_PATIENCE_SECONDS)
        self._add(Row("torch, as written", None, equal=True), self._theirs)

    def _run_ours(self, name: str, further: dict[str, Any]) -> Row:
        fields = self.fields | further
        if fields and not further:
            name += f", {recommendation.as_arguments(fields)}"
        row = Row(name, fields)
        options = self._options.replace(**further)
        with contextlib.ExitStack() as stack:
            if options.cache_dir is not None:  # The user's own folder is to stay as it is.
                options = options.replace(
                    cache_dir=stack.enter_context(tempfile.TemporaryDirectory())
                )
            try:
                outcome = self._in_a_fork(name, self._trial(options, len(self._theirs.batches)).run)
            except LoadingError as error:
                row.difference = str(error) if not further else _error_line(str(error))
                self._rows.append(row)
                return row
        row.difference = fingerprints.first_difference(self._theirs.batches, outcome.batches)
        # The check may not have reached a second epoch, where kept workers draw no new seed.
        if further.get("persistent_workers") and self._options.seed is None:
            row.difference = row.difference or "later epochs have another order or other draws"
        row.equal = row.difference is None
        self._add(row, outcome)
        return row

    def _add(self, row: Row, outcome: Outcome) -> None:
        """Until `_count_samples`, the rate is in batches."""
        row.samples_per_second = outcome.batches_per_second or None
        if outcome.megabytes:
            row.megabytes = max(outcome.megabytes - self._megabytes, 0.0)
        self._outcomes[row.name] = outcome
        self._rows.append(row)

    def _check_torch_against_itself(self, ours: Row) -> None:
        if ours.equal or ours.samples_per_second is None:
            return
        theirs = self._rows[0]
        with contextlib.suppress(LoadingError):
            again = self._in_a_fork(
                "torch again", self._trial(None, len(self._theirs.batches)).check
            )
            theirs.difference = fingerprints.first_difference(self._theirs.batches, again.batches)
            theirs.equal = theirs.difference is None

    def _profile(self) -> list[HotSpot]:
        """A dataset that needs its worker_init_fn, or a worker, has no profile."""
        profile = dataclasses.replace(self._trial(None), seconds=self.seconds / _SHARES / 2).profile
        with contextlib.suppress(LoadingError):
            return self._in_a_fork("profile", profile)
        return []

    def _try_options(self, ours: Row) -> None:
        """Try each further option, and then the cache together with the best of the others."""
        tried = [(self._try(further), further) for further in self._candidates(ours)]
        gains = [
            (row, further)
            for row, further in tried
            if (row.equal or not self._is_stream) and recommendation.is_faster(row, ours)
        ]
        others = [gain for gain in gains if "cache" not in gain[1]]
        if others and len(others) < len(gains):
            _, best = max(others, key=lambda gain: gain[0].samples_per_second or 0)
            self._try(best | {"cache": True})

    def _try(self, further: dict[str, Any]) -> Row:
        name = f"+ {recommendation.as_arguments(further)}"
        if "cache" in further:
            name += ", once warm"
        # Slow batches make each trial overrun, so the later ones may have to be left out.
        if perf_counter() > self._deadline + self.seconds:
            row = Row(name, self.fields | further, difference="there was no time left for it")
            self._rows.append(row)
            return row
        return self._run_ours(name, further)

    def _candidates(self, ours: Row) -> Iterator[dict[str, Any]]:
        """Yield each further option that could apply."""
        outcome = self._outcomes[ours.name]
        assert outcome.stats is not None
        profile = outcome.stats.profile
        workers = self._as_written.num_workers
        if not cache_size(self._options) and not profile.is_columnar:
            yield {"cache": True}
        if "num_workers" not in self.fields:
            most = min(limits.cpus(), _MOST_WORKERS)
            if most > max(workers, 1):
                yield {"num_workers": most}
                if outcome.has_ended_an_epoch and not (workers or self._is_stream):
                    yield {"num_workers": most, "persistent_workers": True}
            if workers:
                yield {"num_workers": 0}
        restarts_workers = profile.workers and not profile.is_persistent
        if restarts_workers and outcome.has_ended_an_epoch:
            yield {"persistent_workers": True}
        threads = min(outcome.stats.rows // outcome.stats.batches, _MOST_THREADS)
        if profile.can_use_threads and threads > 1 and "threads" not in self.fields:
            yield {"threads": threads}

    def _count_samples(self) -> None:
        """Only our loader counts rows, so torch's batches are taken to be as large as ours."""
        stats = getattr(self._outcomes.get(self._rows[1].name), "stats", None)
        factor = batch_factor(self._options)
        size = samplers.declared_size(torch_data.index_sampler(self._as_written)) or 1
        rows = stats.rows / stats.batches if stats and stats.batches else size * factor
        for row in self._rows:
            if row.samples_per_second is not None:
                row.samples_per_second *= rows / factor if row.options is None else rows

    def _heading(self) -> str:
        loader = self._as_written
        site = f" at {runtime_of(self.loader).site}" if is_ours(self.loader) else ""
        arguments = f"batch_size={loader.batch_size}, num_workers={loader.num_workers}"
        return f"DataLoader{site}: {type(loader.dataset).__name__}, {arguments}"

    def _verdict(self) -> str:
        theirs, ours, *_ = self._rows
        if ours.equal:
            count = len(self._theirs.batches)
            checked = "the one batch that was" if count == 1 else f"all {count} batches that were"
            return f"Our batches and random draws equal torch's, in {checked} checked."
        if ours.name not in self._outcomes:
            return f"Our loader failed where torch's did not: {ours.difference}"
        if not theirs.equal:
            return (
                f"torch differs from itself, so equality cannot be checked: {theirs.difference}. "
                "The dataset has randomness that no generator's state repeats, or reads a clock."
            )
        text = f"Our batches differ from torch's: {ours.difference}."
        if changing := [name for name in _CHANGING_OPTIONS if name in self.fields]:
            text += f" That can follow from {' or '.join(changing)}."
        return text

    def _notes(self) -> list[str]:
        """Return what the reports of our trials know that the table does not show."""
        notes = []
        for name, outcome in self._outcomes.items():
            stats = outcome.stats
            if stats is None:
                continue
            if name == self._rows[1].name:
                if advice.needs_format(stats):
                    notes.append(stats.profile.notes[FORMAT_NOTE])
                if AFFINITY_NOTE in stats.profile.notes:
                    notes.append(stats.profile.notes[AFFINITY_NOTE])
            needed = figures.as_data(stats)["cache_needed_bytes"]
            if needed and needed > safe_share():
                notes.append(
                    f"The cache's rate needs about {needed / 1e9:,.1f} GB for the whole dataset, "
                    "which is more than cache=True takes here. cache_dir keeps it on disk."
                )
                break
        return notes


def _comparable(target: object) -> DataLoader[Any]:
    loader = base_loader(target)
    if not isinstance(loader, DataLoader):
        raise TargetError(
            f"compare takes a torch DataLoader, not a {type(target).__name__}. For a Hugging Face "
            "Trainer, pass trainer.get_train_dataloader()."
        )
    if (reason := torch_data.obstacle(loader)) is not None:
        raise TargetError(f"This loader cannot be taken over, because {reason}.")
    return loader


def _error_line(text: str) -> str:
    """Return a traceback's line with the error, which is the first that is not indented."""
    lines = [line for line in text.splitlines() if not line.startswith((" ", "Traceback"))]
    return lines[0].rstrip(".") if lines else text


def _show_progress(text: str) -> None:
    """Rewrite one line on a terminal or in a notebook. A log gets a line for each trial."""
    stream = sys.stderr
    if stream.isatty() or "ipykernel" in sys.modules:
        print(f"\r{text:<79.79}\r", end="", file=stream, flush=True)
    elif text:
        print(text, file=stream, flush=True)
