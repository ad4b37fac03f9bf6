"""Positions as one process sees them, whoever saved them."""

import dataclasses
import warnings

from shim.fetch.iterable import has_complete_state
from shim.loader import checkpoint as state_format
from shim.loader.progress import Cursor
from shim.loader.spec import Layout
from shim.options import LastBatch, OnError
from shim.sampling import generators
from shim.sampling.position import Position


def epoch_start(epoch: int, layout: Layout, told: list[int | None], substream: int) -> Position:
    held = {} if layout.is_stream else layout.sampler_generators()
    return Position(
        epoch,
        world_size=layout.share.world,
        rank=layout.rank,
        presharded=layout.given_share is not None,
        told=told,
        substream=substream,
        draws={"before": generators.encoded(generators.states(held))},
    )


def is_replayed(start: Position, layout: Layout) -> bool:
    """Whether the only way to `start` is to make the epoch's batches again, and count them."""
    has_no_mark = layout.is_stream and start.stream is None
    return bool(start.batches) and (has_no_mark or start.rank != layout.rank)


def first_cursor(start: Position, layout: Layout) -> Cursor:
    if is_replayed(start, layout) or start.batches < layout.skipped:
        return Cursor(layout.skipped, layout.skipped)
    return Cursor(start.batches, start.steps_taken, frozenset(start.ahead))


def _may_leave_batches_out(layout: Layout) -> bool:
    """If so, ranks that are at one step may be at different places in their shares."""
    is_filled = layout.batched and layout.last_batch is not LastBatch.KEEP
    return layout.options.on_error is OnError.SKIP and not is_filled


def fitted(position: Position, layout: Layout, workers: int) -> Position:
    """Return `position` as this process sees it, or raise if it cannot go on from there."""
    share = layout.share._replace(rank=layout.rank)
    is_own = position.rank == share.rank
    if not is_own:
        # A dataset's state is one rank's. The others count their way to the same batch.
        position = dataclasses.replace(position, stream=None, last_indices=None)
    if position.stream is not None and not has_complete_state(layout.dataset):
        position = dataclasses.replace(position, stream=None)  # Format 1 has such states.
    if not position.is_mid_epoch:
        return position
    if layout.is_stream:
        why = " Each worker has its own place in a stream."
        state_format.require_equal(
            "num_workers", max(position.workers or 0, 1), max(workers, 1), why
        )
    if position.world_size == share.world:
        if position.ahead and not is_own:
            warnings.warn(
                "This state is another rank's, whose batches came out of order, so this epoch may "
                "repeat some rows and miss others. With in_order=False, save each rank's state.",
                stacklevel=4,
            )
        must_count = layout.is_stream or _may_leave_batches_out(layout)
        return position if must_count else dataclasses.replace(position, rank=share.rank)
    if layout.is_stream or layout.given_share is not None or position.ahead or position.presharded:
        why = " Only a map-style epoch that partition=True deals out can change hands."
        state_format.require_equal("world_size", position.world_size, share.world, why)
    if _may_leave_batches_out(layout):
        warnings.warn(
            "The state does not say which batches the other ranks had skipped whole. If they had "
            "any, as many may be repeated in this epoch. last_batch='drop' or 'pad' avoids that.",
            stacklevel=4,
        )
    return dataclasses.replace(
        position,
        batches=0,
        steps=None,
        world_size=share.world,
        rank=share.rank,
        earlier=[*position.earlier, [position.world_size, position.steps_taken]],
        last_indices=None,
    )
