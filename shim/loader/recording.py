"""Setting up the recorder of one epoch, which counts its rows and sends its warnings."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from shim.loader.spec import LoaderSpec
from shim.options import DataLoaderMode, LastBatch, OnError, Options, batch_factor
from shim.patches import hf_datasets, torch_data
from shim.reporting.recorder import EpochRecorder
from shim.sampling import samplers
from shim.sampling.position import Position
from shim.sampling.sharding import SINGLE_PROCESS
from shim.stats import FORMAT_NOTE, Stats

_DEFAULTS = Options()


def new_recorder(
    loader: DataLoader[Any],
    spec: LoaderSpec,
    start: Position,
    stats: Stats,
    warned: set[str],
    drop_warning: str | None,
) -> EpochRecorder:
    """`warned` has the warnings that this loader has sent already."""
    options = spec.options
    drops_rows = options.last_batch is LastBatch.DROP or batch_factor(options) > 1
    is_whole_epoch = not (start.is_mid_epoch or spec.skipped)
    profile = stats.profile
    profile.is_persistent = spec.persistent_workers
    profile.is_stream = spec.is_stream
    profile.threads = options.threads
    profile.is_seeded = options.seed is not None
    recorder = EpochRecorder(
        stats,
        spec.batch_size,
        drops_rows and is_whole_epoch,
        drop_warning,
        warned,
        options.max_skipped,
        torch_data.promised_length(loader),
    )
    profile.notes.update(_idle_options(spec))
    if column := hf_datasets.unformatted_matrix(spec.dataset):
        profile.notes[FORMAT_NOTE] = (
            f"Each row of {column!r} becomes nested Python lists, which is slow. If your "
            'collate_fn can take arrays, load from dataset.with_format("numpy").'
        )
    if options.partition and spec.given_shard == SINGLE_PROCESS:
        recorder.notify(
            "partition=True does nothing here: the DistributedSampler has num_replicas=1, so "
            "all ranks get the same rows. To split them, pass process_id and num_processes."
        )
    return recorder


def _idle_options(spec: LoaderSpec) -> Iterator[tuple[str, str]]:
    """Yield each option that was set and cannot have an effect, with the note that says why."""
    options = spec.options
    if options.num_workers == "auto" and spec.is_stream:
        why = "a stream's batches depend on its number of workers"
        yield "num_workers", f'"auto" does not apply, since {why}'
    if options.threads > 1 and spec.is_stream:
        yield "threads", "it does not apply, since the dataset is iterable"
    if options.mask_key not in (None, _DEFAULTS.mask_key) and spec.last_batch is not LastBatch.PAD:
        yield "mask_key", 'it does nothing without last_batch="pad"'
    if options.max_skipped != _DEFAULTS.max_skipped and options.on_error is not OnError.SKIP:
        yield "max_skipped", 'it does nothing without on_error="skip"'
    is_rebatched = options.mode is DataLoaderMode.ASYNC_REBATCHED and spec.is_stream
    if options.rebatched_worker_size is not None and not is_rebatched:
        yield "rebatched_worker_size", 'it applies only to a stream in mode="async_rebatched"'
    if not (spec.num_workers or spec.is_tuned):
        for name in ("prefetch", "max_restarts"):
            if getattr(options, name) != getattr(_DEFAULTS, name):
                yield name, "it does nothing, since there are no workers"
    if options.partition and spec.process.world == 1:
        yield "partition", "it does nothing, since there is only one process"


def drop_warning(spec: LoaderSpec, callers_sampler: object, site: str) -> str | None:
    """Return the end of the warning for an unshuffled loader whose role makes it drop rows."""
    is_unshuffled = spec.is_stream or samplers.is_sequential(spec.sampler)
    if getattr(callers_sampler, "drop_last", False) or not is_unshuffled:
        return None
    return (
        f"in each epoch of the unshuffled loader built at {site}. If it is for "
        "evaluation, build it with for_training=False. If not, pass last_batch='drop'."
    )
