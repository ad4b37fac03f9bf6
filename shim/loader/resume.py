"""Positions as one process sees them, whoever saved them."""

import dataclasses
import warnings

from shim.fetch.iterable import has_complete_state
from shim.loader import checkpoint
from shim.loader.progress import Cursor
from shim.loader.spec import LoaderSpec
from shim.options import LastBatch, OnError
from shim.sampling.position import Position


def is_replayed(start: Position, spec: LoaderSpec) -> bool:
    """Whether the only way to `start` is to make the epoch's batches again, and count them."""
    has_no_state = spec.is_stream and start.stream is None
    return bool(start.batches) and (has_no_state or start.rank != spec.rank)


def first_cursor(start: Position, spec: LoaderSpec) -> Cursor:
    if is_replayed(start, spec) or start.batches < spec.skipped:
        return Cursor(spec.skipped, spec.skipped)
    return Cursor(start.batches, start.steps_taken, frozenset(start.ahead))


def _may_leave_batches_out(spec: LoaderSpec) -> bool:
    """If so, ranks that are at one step may be at different places in their shards."""
    is_filled = spec.batched and spec.last_batch is not LastBatch.KEEP
    return spec.options.on_error is OnError.SKIP and not is_filled


def position_in(state: object, spec: LoaderSpec) -> Position:
    """Check a saved `state` in full, and return its position as this process sees it."""
    return fitted(checkpoint.decode(state, spec.identity), spec)


def in_epoch_of(start: Position, place: Position) -> Position:
    """Return `place`, which says nothing of its epoch, within the epoch that `start` begins."""
    return dataclasses.replace(
        place,
        epoch=start.epoch,
        world_size=start.world_size,
        rank=start.rank,
        presharded=start.presharded,
        target_epochs=start.target_epochs,
        substream=start.substream,
    )


def fitted(position: Position, spec: LoaderSpec) -> Position:
    """Return `position` as this process sees it, or raise if it cannot go on from there."""
    shard = spec.shard._replace(rank=spec.rank)
    is_own = position.rank == shard.rank
    if not is_own:
        # A dataset's state is one rank's. The others count their way to the same batch.
        position = dataclasses.replace(position, stream=None, last_indices=None)
        own = {name: each for name, each in position.own.items() if name != "first_indices"}
        position = dataclasses.replace(position, own=own)
    if position.stream is not None and not has_complete_state(spec.dataset):
        position = dataclasses.replace(position, stream=None)  # Format 1 has such states.
    if states := position.own.get("workers"):
        why = " Each worker has its own state of the dataset."
        checkpoint.require_equal(
            "num_workers", len(states), "auto" if spec.is_tuned else spec.num_workers, why
        )
    if not position.is_mid_epoch:
        return position
    if spec.is_stream:
        why = " Each worker has its own place in a stream."
        checkpoint.require_equal(
            "num_workers", max(position.workers or 0, 1), max(spec.num_workers, 1), why
        )
    if position.world_size == shard.world:
        if position.ahead and not is_own:
            warnings.warn(
                "This state is another rank's, whose batches came out of order, so this epoch may "
                "repeat some rows and miss others. With in_order=False, save each rank's state.",
                stacklevel=5,
            )
        must_count = spec.is_stream or _may_leave_batches_out(spec)
        return position if must_count else dataclasses.replace(position, rank=shard.rank)
    if spec.is_stream or spec.given_shard is not None or position.ahead or position.presharded:
        why = " Only a map-style epoch that partition=True splits can go on with another number."
        checkpoint.require_equal("world_size", position.world_size, shard.world, why)
    if _may_leave_batches_out(spec):
        warnings.warn(
            "The state does not say which batches the other ranks had skipped whole. If they had "
            "any, as many may be repeated in this epoch. last_batch='drop' or 'pad' avoids that.",
            stacklevel=5,
        )
    return dataclasses.replace(
        position,
        batches=0,
        steps=None,
        world_size=shard.world,
        rank=shard.rank,
        earlier=[*position.earlier, [position.world_size, position.steps_taken]],
        last_indices=None,
    )
