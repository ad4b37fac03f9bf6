"""Finding the samples that are to blame for a batch's failure, for the option on_error="skip"."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shim import interrupts
from shim.errors import annotate
from shim.fetch.error_files import files_of


class Skipped(NamedTuple):
    index: Any
    cause: str
    file: str | None  # This is the file that was being read, if that is known.


def _skipped(index: object, error: Exception) -> Skipped:
    file = " or ".join(files_of(error)) or None
    return Skipped(index, f"{type(error).__name__}: {error}", file)


def find_bad_samples(
    indices: list[Any], load: Callable[[Any], Any], collate: Callable[[Any], Any]
) -> dict[int, Skipped]:
    """Try each sample alone, and return those that fail, by their place in `indices`."""
    unloadable: dict[int, Skipped] = {}
    uncollatable: dict[int, Skipped] = {}
    for place, index in enumerate(indices):
        has_loaded = False
        try:
            samples = load(index)
            has_loaded = True
            collate(samples)
        except Exception as error:
            interrupts.pass_on()
            failures = uncollatable if has_loaded else unloadable
            failures[place] = _skipped(index, error)
    if unloadable:
        return unloadable
    # If no sample can be collated alone, that says more about collate_fn than about the samples.
    return uncollatable if len(uncollatable) < len(indices) else {}


def skip_errors(stream: Iterator[Any], skipped: list[Skipped], most: int) -> Iterator[Any]:
    """Yield the rows of `stream`, and add those that raise to `skipped`, up to `most` in a row."""
    failure = None
    consecutive_failures = 0
    for number in itertools.count():
        try:
            row = next(stream)
        except StopIteration:
            break
        except Exception as error:
            interrupts.pass_on()
            failure = error
            consecutive_failures += 1
            skipped.append(_skipped(number, error))
            if consecutive_failures > most:
                raise
        else:
            failure = None
            consecutive_failures = 0
            yield row
    if failure is not None:
        annotate(
            failure,
            "on_error='skip' cannot pass over this: the stream ended with it, as a generator does "
            "when it raises. Catch the error inside __iter__.",
        )
        raise failure
