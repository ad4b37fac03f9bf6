"""The contract of a fast path. docs/internals.md shows how to add one.

A rule takes one of the user's objects: a dataset, a transform or a collate_fn. It returns a kernel
that does that object's work for a whole batch, bit for bit, or else raises `Unsupported`.
"""

import dataclasses
import functools
import sys
from array import array
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from shim.memory.allocate import Allocate
from shim.patches import originals

Indices = npt.NDArray[np.int64]
# A dataset and a collate_fn. Each file of rules yields some from its `examples()`, for the tests.
Example = tuple[Any, Callable[[Any], Any] | None]
R = TypeVar("R", bound=Callable[..., "Kernel"])
_INTEGERS = frozenset({int, np.int64, np.int32})


class Unsupported(Exception):
    """The result might not be torch's. The message says why, for the report."""


class Kernel(NamedTuple):
    """It may raise for a batch, which then takes the general path."""

    run: Callable[[Indices, Allocate], Any]
    schema: Any  # `Records`, or else a `Column` or a list or dict of them, laid out as the result.


class Column(NamedTuple):
    """Rows that are tensors or arrays. A kernel gives them stacked, as a tensor."""

    is_array: bool
    dtype: torch.dtype
    shape: tuple[int, ...]


class Records(NamedTuple):
    """Rows that are dicts. A kernel gives a dict of the numeric columns."""

    # "number" comes as an array, and "numbers" as a list of arrays. "text" and "other" do not come.
    contents: dict[str, str]


class Rule(NamedTuple):
    stage: str
    targets: tuple[str, ...]  # Dotted names, so that nothing is imported before the user has.
    compile: Callable[..., Kernel]

    def matches(self, obj: object) -> bool:
        paths = (target.rpartition(".") for target in self.targets)
        found = (getattr(sys.modules.get(module), name, ()) for module, _, name in paths)
        return any(obj is x or (isinstance(x, type) and issubclass(type(obj), x)) for x in found)


RULES: list[Rule] = []


def _rule(stage: str, *targets: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.append(Rule(stage, targets, function))
        return function

    return register


dataset_rule = functools.partial(_rule, "dataset")  # Its function takes (dataset, context).
transform_rule = functools.partial(_rule, "transform")  # (transform, rows' kernel, context)
collate_rule = functools.partial(_rule, "collate_fn")  # (collate_fn, rows' kernel, context)


@dataclasses.dataclass
class Context:
    """What a rule may ask of the compiler."""

    batch_size: int
    reference: Callable[[Indices], Any]  # Makes a batch with the user's own code.
    uses_rng: bool = False  # A rule sets this if its kernel draws, as the user's code would.
    rules: list[Rule] = dataclasses.field(default_factory=list)
    guards: list[tuple[Collection[Any], tuple[Any, ...]]] = dataclasses.field(default_factory=list)

    def compile(self, stage: str, obj: object, *rows: Kernel) -> Kernel:
        rule = next((each for each in RULES if each.stage == stage and each.matches(obj)), None)
        if rule is None:
            raise unknown(stage, obj)
        self.rules.append(rule)
        return rule.compile(obj, *rows, self)

    def guard(self, container: Collection[Any]) -> None:
        """Leave the fast path once this list or dict has other items."""
        items = container.values() if isinstance(container, dict) else container
        if not isinstance(container, tuple):
            self.guards.append((items, tuple(items)))

    def require_unmodified(self, dataset: object, base: type, *attributes: str) -> None:
        """Raise unless `dataset` reads rows with the code of `base`, from plain `attributes`."""
        has_property = any(hasattr(type(dataset), n) and n not in vars(base) for n in attributes)
        if has_property or not originals.inherits(dataset, base, ("__getitem__", "__getitems__")):
            raise unknown("dataset", dataset)
        self.guard(vars(dataset))


def unknown(stage: str, obj: object) -> Unsupported:
    if stage == "dataset":
        return Unsupported(f"{type(obj).__name__} has its own __getitem__")
    return Unsupported(f"{stage} is {getattr(obj, '__name__', type(obj).__name__)}")


def as_indices(indices: Any) -> Indices:
    if type(indices) is array and indices.typecode == "q":
        return np.frombuffer(indices, np.int64)
    if type(indices) in (torch.Tensor, np.ndarray):
        if (values := np.asarray(indices)).ndim == 1 and values.dtype.type in _INTEGERS:
            return values.astype(np.int64)
    elif type(indices) in (list, tuple, range) and _INTEGERS.issuperset(map(type, indices)):
        return np.array(indices, np.int64)
    raise Unsupported("the indices are not plain ints")


def check_range(indices: Indices, length: int) -> None:
    # Read as unsigned, a negative index is a very large one.
    if indices.view(np.uint64).max() >= length:
        raise Unsupported("an index is negative or out of range")


def locate(indices: Indices, starts: Indices) -> tuple[Indices, Indices]:
    """Which part each row is in, and where. `starts` has each part's first row, then the end."""
    check_range(indices, starts[-1])
    owners = starts.searchsorted(indices, "right") - 1
    return owners, indices - starts[owners]
