"""What is known of the samplers and dataset wrappers of frameworks. integrations/ fills this in."""

from collections.abc import Callable
from typing import Any, NamedTuple


class ShardTail(NamedTuple):
    """The last rows of an epoch, too few to give each rank a full batch."""

    position: int
    rows: int
    own_rows: int
    is_dropped: bool


class Traits(NamedTuple):
    # These four hold for the class itself, and the rest for its subclasses too.
    can_dry_run: bool = False  # Reading a shallow copy moves nothing but generators.
    reseeds_itself: bool = False  # A RandomSampler that starts from `initial_seed + epoch`.
    is_regular: bool = False  # A batch sampler that only cuts its sampler into runs.
    # Its `__iter__` is no generator: it starts the sampler inside it, or shuffles, there and then.
    starts_at_once: bool = False
    # It leaves out this many of its `batch_sampler`'s batches.
    skipped: Callable[[Any], int] | None = None
    shard_tail: Callable[[Any], ShardTail | None] = lambda sampler: None
    is_distributed: bool = False  # It splits and pads its indices as DistributedSampler does.
    is_stream_shard: bool = False  # Every rank reads this whole stream, and keeps its own part.


# The keys are dotted names of classes, so that nothing is imported before the user has.
KNOWN: dict[str, Traits] = {}


def traits_of(obj: object) -> Traits:
    for cls in type(obj).__mro__:
        if (traits := KNOWN.get(f"{cls.__module__}.{cls.__qualname__}")) is not None:
            inherited = Traits(*Traits()[:4], *traits[4:])
            return traits if cls is type(obj) else inherited
    return Traits()
