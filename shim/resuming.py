"""Positions as one process sees them, whoever saved them."""

import dataclasses

from shim import state as state_format
from shim.layout import Layout
from shim.sampling.position import Position


def epoch_start(epoch: int, layout: Layout, told: list[int | None]) -> Position:
    rank, world = layout.rank, layout.share.world
    presharded = layout.given_share is not None
    return Position(epoch, world_size=world, rank=rank, presharded=presharded, told=told)


def fitted(position: Position, layout: Layout, workers: int) -> Position:
    """Return `position` as this process sees it, or raise if it cannot go on from there."""
    share = layout.share._replace(rank=layout.rank)
    if not position.is_mid_epoch:
        return position
    if layout.is_stream:
        why = " Each worker has its own place in a stream."
        state_format.require_equal(
            "num_workers", max(position.workers or 0, 1), max(workers, 1), why
        )
        if position.stream and position.rank != share.rank:
            # A dataset's state is one rank's. The others count their way to the same batch.
            position = dataclasses.replace(position, stream=None)
    if position.world_size == share.world:
        is_own = position.rank == share.rank
        return (
            position
            if is_own
            else dataclasses.replace(position, rank=share.rank, last_indices=None)
        )
    if layout.is_stream or layout.given_share is not None or position.ahead or position.presharded:
        why = " Only a map-style epoch that partition=True deals out can change hands."
        state_format.require_equal("world_size", position.world_size, share.world, why)
    earlier = [*position.earlier, [position.world_size, position.batches]]
    return dataclasses.replace(
        position,
        batches=0,
        world_size=share.world,
        rank=share.rank,
        earlier=earlier,
        last_indices=None,
    )
