"""The library's exceptions. Each also derives from the built-in that a caller would expect."""


class ShimError(Exception):
    """Base class of every error that the library itself raises."""


class OptionsError(ShimError, ValueError):
    """An option has a bad value, or does not suit the loader that it was given to."""


class OptionsTypeError(OptionsError, TypeError):
    """An option does not exist, or its value has the wrong type."""


class TargetError(ShimError, TypeError):
    """The object to adopt or decorate is of the wrong kind."""


class TakeoverError(ShimError, RuntimeError):
    """A loader could not be taken over."""


class BackendError(ShimError, RuntimeError):
    """The backend or device is not there."""


class BackendMismatchError(BackendError, ValueError):
    """A trainer asks for another backend than the process has."""


class MissingSdkError(BackendError, ImportError):
    """A vendor's library, or an optional one, is not installed."""


class MissingError(ShimError, KeyError):
    """A summary that was asked for is not there."""

    __str__ = Exception.__str__  # KeyError's __str__ would put the message in quotes.


class DroppedError(ShimError, AttributeError):
    """A loader that a scope lists has been freed."""


class BatchError(ShimError, ValueError):
    """The rows cannot form the batch that the options ask for."""


class StateError(ShimError, ValueError):
    """A saved state is damaged, or belongs to another loader."""


class LoadingError(ShimError, RuntimeError):
    """A batch could not be made, or could not be brought back from its worker."""


class LoaderTimeoutError(LoadingError, TimeoutError):
    """No batch came within the loader's `timeout`."""


class BufferLimitError(ShimError, MemoryError):
    """One batch is larger than `max_buffer_bytes`."""


def annotate(error: BaseException, note: str) -> None:
    """Add a note to `error`, as `add_note` does.

    This also works if the error's class forbids new attributes, as a frozen dataclass does.
    """
    vars(error).setdefault("__notes__", []).append(note)
