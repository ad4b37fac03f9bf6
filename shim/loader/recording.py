"""Setting up the recorder of one epoch, which counts its rows and sends its warnings."""

from typing import Any

from torch.utils.data import DataLoader

from shim.loader.spec import LoaderSpec
from shim.options import LastBatch, batch_factor
from shim.patches import torch_data
from shim.reporting.recorder import EpochRecorder
from shim.sampling import samplers
from shim.sampling.position import Position
from shim.sampling.sharding import SINGLE_PROCESS
from shim.stats import Stats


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
    if options.partition and spec.given_shard == SINGLE_PROCESS:
        recorder.notify(
            "partition=True does nothing here: the DistributedSampler has num_replicas=1, so "
            "all ranks get the same rows. To split them, pass process_id and num_processes."
        )
    return recorder


def drop_warning(spec: LoaderSpec, callers_sampler: object, site: str) -> str | None:
    """Return the end of the warning for an unshuffled loader whose role makes it drop rows."""
    is_unshuffled = spec.is_stream or samplers.is_sequential(spec.sampler)
    if getattr(callers_sampler, "drop_last", False) or not is_unshuffled:
        return None
    return (
        f"in each epoch of the unshuffled loader built at {site}. If it is for "
        "evaluation, build it with for_training=False. If not, pass last_batch='drop'."
    )
