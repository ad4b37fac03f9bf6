"""The contract of a fast path. docs/internals.md shows how to add one.

A rule takes one of the user's objects: a dataset, a transform or a collate_fn. It returns a kernel
that does that object's work for a whole batch, bit for bit, or else raises `Unsupported`.
"""

import dataclasses
import enum
import functools
import itertools
import operator
import sys
from array import array
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import numpy.typing as npt
import torch

from shim.memory.allocate import Allocate
from shim.memory.cache import Claim, SharedCache
from shim.patches import originals
from shim.threads import Threads

Indices = npt.NDArray[np.int64]
# A dataset and a collate_fn. Each file of rules yields some from its `examples()`, for the tests.
Example = tuple[Any, Callable[[Any], Any] | None]
T = TypeVar("T")
R = TypeVar("R", bound=Callable[..., "Kernel"])
# What each index of a batch is: a Python int, a NumPy one, or a tensor of this dtype.
IndexType = type | torch.dtype
_INDEX_TYPES = (int, np.int64, np.int32, torch.int64, torch.int32)
COLUMNAR = "columnar"
TRACED = "builtins.object"  # The target of the rule for datasets that no other rule knows.


class Unsupported(Exception):
    """The result might not be torch's. The message says why, for the report."""

    subject: object = None  # Set if all that is wrong is that no rule knows this object.


class Form(enum.Enum):
    """What a dataset's kernel is asked to give."""

    COLUMNS = enum.auto()  # What torch's default collation makes of the samples.
    RECORDS = enum.auto()  # For a collator that has a rule.
    SAMPLES = enum.auto()  # A list of the very samples, for a collate_fn that runs as written.


class Kernel(NamedTuple):
    """It may raise for a batch, which then takes the general path."""

    run: Callable[[Indices, Allocate], Any]
    # `Records`, `Form.SAMPLES`, or a `Column` or a list or dict of them, laid out as the result.
    schema: Any


class Column(NamedTuple):
    """Rows that are tensors or arrays. A kernel gives them stacked, as a tensor."""

    kind: str  # The rows' type. Those of one batch must be alike to be collated together.
    dtype: torch.dtype
    shape: tuple[int, ...]


class Records(NamedTuple):
    """Rows that are dicts. A kernel gives a dict of the numeric columns."""

    # "number" comes as an array, and "numbers" as a list of arrays. "text" and "other" do not come.
    contents: dict[str, str]
    types: str  # Whatever else decides the dtypes that a collator gives them.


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


class Storage(NamedTuple):
    """The options for a path that reads files."""

    cache: SharedCache | None = None
    threads: int = 1


@dataclasses.dataclass
class Context:
    """What a rule may ask of the compiler."""

    batch_size: int
    form: Form
    index_type: IndexType  # Of the indices that the dataset which is being compiled gets.
    # Makes a batch with the user's own code, and leaves the generators as they were.
    reference: Callable[[Indices], Any]
    # The fetcher's: how it collates samples, and where it notes which one is being loaded.
    collate: Callable[[list[Any]], Any]
    phase: Any
    storage: Storage
    # For the report: the path's name, the user's code that it calls, and what else slows it.
    name: str = COLUMNAR
    as_written: list[str] = dataclasses.field(default_factory=list)
    remarks: list[str] = dataclasses.field(default_factory=list)
    uses_rng: bool = False  # A rule sets this if its kernel draws, as the user's code would.
    draws_from: set[str] | None = None  # The global generators, if it is known to use no others.
    reads_images: bool = False
    reads_files: bool = False  # If so, it follows `storage`.
    claim: Claim | None = None  # Its use of the cache.
    threads: Threads | None = None  # Set once it reads ahead.
    rules: list[Rule] = dataclasses.field(default_factory=list)
    # What else a rule has compiled. A path is checked again if this differs.
    signature: list[object] = dataclasses.field(default_factory=list)
    # Containers, their lengths, and all their items in a row.
    guards: tuple[list[Collection[Any]], list[int], list[object]] = dataclasses.field(
        default_factory=lambda: ([], [], [])
    )
    # Getters, and what they gave.
    watches: tuple[list[Callable[[], object]], list[object]] = dataclasses.field(
        default_factory=lambda: ([], [])
    )
    measures: tuple[list[Callable[[], object]], list[object]] = dataclasses.field(
        default_factory=lambda: ([], [])
    )

    @property
    def description(self) -> str:
        names = ", ".join(dict.fromkeys(self.as_written))
        remarks = [f"as written: {names}"] * bool(names) + self.remarks
        return f"{self.name} ({'; '.join(remarks)})" if remarks else self.name

    def compile(self, stage: str, obj: object, *rows: Kernel) -> Kernel:
        matching = [each for each in RULES if each.stage == stage and each.matches(obj)]
        for rule in sorted(matching, key=lambda each: TRACED in each.targets):
            try:
                kernel = rule.compile(obj, *rows, self)
            except Unsupported as error:
                if error.subject is not obj:
                    raise
            else:
                self.rules.append(rule)
                return kernel
        raise unknown(stage, obj)

    def require_rule(self, stage: str, obj: object) -> None:
        """Raise early what `compile` would, if no rule is for `obj`."""
        if not any(each.stage == stage and each.matches(obj) for each in RULES):
            raise unknown(stage, obj)

    def example_index(self) -> object:
        return as_index(0, self.index_type)

    def watch(self, getter: Callable[[], T], by_value: bool = False) -> T:
        """Return what `getter` gives, and leave the fast path once it gives another object."""
        value = getter()
        getters, values = self.measures if by_value else self.watches
        getters.append(getter)
        values.append(value)
        return value

    def is_stale(self) -> bool:
        containers, lengths, items = self.guards
        if list(map(len, containers)) != lengths:
            return True
        if not all(map(operator.is_, itertools.chain.from_iterable(containers), items)):
            return True
        getters, values = self.watches
        if not all(map(operator.is_, map(operator.call, getters), values)):
            return True
        return list(map(operator.call, self.measures[0])) != self.measures[1]

    def guard(self, container: Collection[Any]) -> None:
        """Leave the fast path once this list or dict has other items."""
        items = container.values() if isinstance(container, dict) else container
        if not isinstance(container, tuple | range):
            self.guards[0].append(items)
            self.guards[1].append(len(items))
            self.guards[2].extend(items)

    def require_unmodified(self, dataset: object, base: type, *attributes: str) -> None:
        """Raise unless `dataset` reads rows with the code of `base`, from plain `attributes`."""
        has_property = any(hasattr(type(dataset), n) and n not in vars(base) for n in attributes)
        if has_property or not originals.inherits(dataset, base, ("__getitem__", "__getitems__")):
            raise unknown("dataset", dataset)
        self.guard(vars(dataset))


class NoGain(Unsupported):
    """Making these samples one by one is all that the dataset does."""


def name_of(obj: object) -> str:
    return str(getattr(obj, "__name__", type(obj).__name__))


def unknown(stage: str, obj: object) -> Unsupported:
    error = Unsupported(f"{stage} is {name_of(obj)}")
    if stage == "dataset":
        error = Unsupported(f"{type(obj).__name__} has its own __getitem__")
    error.subject = obj
    return error


def index_type_of(indices: Any) -> IndexType:
    kind, found = type(indices), None
    if kind is range or (kind is array and indices.typecode == "q"):
        return int
    if kind in (torch.Tensor, np.ndarray) and indices.ndim == 1:
        found = indices.dtype if kind is torch.Tensor else indices.dtype.type
    elif kind in (list, tuple) and len(kinds := set(map(type, indices))) == 1:
        found = kinds.pop()
    if found not in _INDEX_TYPES:
        raise Unsupported("the indices are not plain ints")
    return cast(IndexType, found)


def as_indices(indices: Any, expected: IndexType) -> Indices:
    """A dataset may do other things with another type of index."""
    if type(indices) is array and indices.typecode == "q" and expected is int:
        return np.frombuffer(indices, np.int64)
    if index_type_of(indices) is not expected:
        raise Unsupported("the indices are of several types")
    return np.array(indices.tolist() if type(indices) is torch.Tensor else indices, np.int64)


def as_index(index: int, kind: IndexType) -> object:
    return torch.tensor(index, dtype=kind) if isinstance(kind, torch.dtype) else kind(index)


def check_range(indices: Indices, length: int) -> None:
    # Read as unsigned, a negative index is a very large one.
    unsigned = indices.view(np.uint64)
    if unsigned.item(unsigned.argmax()) >= length:  # `max` takes several times as long.
        raise Unsupported("an index is negative or out of range")


def locate(indices: Indices, starts: Indices) -> tuple[Indices, Indices]:
    """Which part each row is in, and where. `starts` has each part's first row, then the end."""
    check_range(indices, starts[-1])
    owners = starts.searchsorted(indices, "right") - 1
    return owners, indices - starts[owners]
