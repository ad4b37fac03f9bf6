"""What the options make of a loader's own attributes.

Note [Rebuilt loaders]
Frameworks build a new loader from an old one's attributes, so applying the options twice must
change nothing. `batch_size` therefore stays the caller's. The combined size lives in
`batch_sampler`, whose type says that it is already combined.
"""

from typing import Any

from torch.utils.data import BatchSampler

from shim.errors import OptionsError
from shim.options import DataLoaderMode, LastBatch, Options, batch_factor
from shim.sampling import samplers

ATTRIBUTES = (
    *("batch_size", "batch_sampler", "drop_last", "num_workers", "prefetch_factor"),
    *("persistent_workers", "timeout", "multiprocessing_context"),
)


def applied(asked: dict[str, Any], options: Options) -> dict[str, Any]:
    """Return the caller's `ATTRIBUTES` as `options` change them."""
    return asked | _workers(asked, options) | _batching(asked, options)


def _workers(asked: dict[str, Any], options: Options) -> dict[str, Any]:
    # Under "auto", the caller's count is where the search starts.
    count = options.num_workers if isinstance(options.num_workers, int) else asked["num_workers"]
    if options.mode is not DataLoaderMode.SYNC:
        count = max(count, 1)
    changes: dict[str, Any] = {}
    if count and options.persistent_workers is not None:
        changes["persistent_workers"] = options.persistent_workers
    if count == asked["num_workers"]:
        return changes
    if count:
        return changes | {"num_workers": count, "prefetch_factor": asked["prefetch_factor"] or 2}
    # torch refuses each of these without workers, and so would a rebuild.
    return {
        "num_workers": 0,
        "prefetch_factor": None,
        "persistent_workers": False,
        "timeout": 0,
        "multiprocessing_context": None,
    }


def _batching(asked: dict[str, Any], options: Options) -> dict[str, Any]:
    batch_sampler = asked["batch_sampler"]
    factor = batch_factor(options)
    if batch_sampler is None:
        if factor > 1 or options.last_batch is LastBatch.PAD:
            wish = f"A batch factor of {factor}" if factor > 1 else "last_batch='pad'"
            raise OptionsError(
                f"{wish} needs a loader that forms its own batches, but this one has "
                "batch_size=None. Give it a batch_size, or build it outside the scope."
            )
        return {}
    if samplers.is_combined(batch_sampler):
        factor = 1
    if not samplers.is_regular(batch_sampler):
        if factor == 1:
            return {}
        return {"batch_sampler": samplers.JoinedBatchSampler(batch_sampler, factor)}
    drop = batch_sampler.drop_last
    if options.last_batch is not None:
        drop = options.last_batch is LastBatch.DROP
    if factor == 1 and drop == batch_sampler.drop_last:
        return {}
    kind: type[BatchSampler] = samplers.CombinedBatchSampler if factor > 1 else type(batch_sampler)
    return {
        "batch_sampler": kind(batch_sampler.sampler, batch_sampler.batch_size * factor, drop),
        # torch allows drop_last only together with batch_size.
        "drop_last": drop and asked["batch_size"] is not None,
    }
