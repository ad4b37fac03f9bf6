"""The options that take one of a few named values."""

import enum

from shim.pickling import stored_as


class _Choice(enum.StrEnum):
    """An enum of strings whose values can be looked up in any letter case."""

    @classmethod
    def _missing_(cls, value: object) -> "_Choice | None":
        if not isinstance(value, str):
            return None
        return cls.__members__.get(value.upper())


@stored_as("LastBatch")
class LastBatch(_Choice):
    """What happens to an epoch's last batch if it has too few rows.

    `KEEP` delivers the short batch, and `DROP` leaves it out. `PAD` fills it with repeats of its
    own rows, and gives every batch a mask that is True for the real rows.
    """

    KEEP = "keep"
    DROP = "drop"
    PAD = "pad"


@stored_as("OnError")
class OnError(_Choice):
    """What happens when loading a sample raises an exception.

    `RAISE` passes the exception on to the training loop. `SKIP` leaves the sample out.
    """

    RAISE = "raise"
    SKIP = "skip"


@stored_as("DataLoaderMode")
class DataLoaderMode(_Choice):
    """Where batches are made.

    `SYNC` uses as many workers as the loader asks for, and `ASYNC` uses at least one.
    `ASYNC_REBATCHED` is like `ASYNC`, but also joins the short batches that the workers of an
    iterable dataset end with, so that an epoch has at most one short batch.
    """

    SYNC = "sync"
    ASYNC = "async"
    ASYNC_REBATCHED = "async_rebatched"
