"""The contract of a fast path. docs/internals.md shows how to add one.

A rule takes one of the user's objects: a dataset, a transform or a collate_fn. It returns a kernel
that does that object's work for a whole batch, bit for bit, or else raises `Unsupported`.
"""

import dataclasses
import enum
import functools
import sys
from array import array
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
import numpy.typing as npt
import torch

from shim.fastpaths.summary import PathSummary
from shim.fastpaths.watchlist import Watchlist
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


class PhaseCell(Protocol):
    """Item 0 says what a fetcher is doing, such as which sample of its batch it is loading."""

    def __setitem__(self, index: int, phase: int, /) -> None: ...


class GeneralPath(NamedTuple):
    """The parts of the general path that a kernel may use."""

    # This makes a batch with the user's own code, and leaves the generators as they were.
    reference: Callable[[Indices], Any]
    collate: Callable[[list[Any]], Any]  # This collates samples as the fetcher does.
    phase: PhaseCell  # A kernel that loads samples one by one notes here which one it is at.


@dataclasses.dataclass
class Signature:
    """What tells one compiled path from another. A path with a new signature is audited anew."""

    rules: list[Rule] = dataclasses.field(default_factory=list)
    # A rule adds here whatever else has shaped its kernel, such as a list of transforms.
    details: list[object] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Context:
    """What the compiler asks of the rules of one path, and what those rules tell it in return."""

    # The compiler gives these fields to the rules.
    batch_size: int
    form: Form
    index_type: IndexType  # The type of index that the dataset being compiled is given.
    general: GeneralPath
    storage: Storage

    # The rules fill in the remaining fields.
    watchlist: Watchlist = dataclasses.field(default_factory=Watchlist)
    signature: Signature = dataclasses.field(default_factory=Signature)
    summary: PathSummary = dataclasses.field(default_factory=lambda: PathSummary(COLUMNAR))
    reads_images: bool = False
    # These global generators are all that the kernel draws from. None means that it may use any.
    draws_from: set[str] | None = None

    # The fetcher reads these three for every batch, so they are fields and not properties.
    uses_rng: bool = False  # A rule sets this if its kernel draws, as the user's code would.
    claim: Claim | None = None  # The path's claim on the cache, if it uses the cache.
    threads: Threads | None = None  # This is set once the path reads files ahead.

    @property
    def description(self) -> str:
        return self.summary.describe()

    @property
    def reads_files(self) -> bool:
        return self.summary.reads_files

    def compile(self, stage: str, obj: object, *rows: Kernel) -> Kernel:
        """Return the kernel of the first rule that accepts `obj`. Tracing is tried last.

        For a transform or a collate_fn, `rows` is the kernel that makes its input.
        """
        matching = [rule for rule in RULES if rule.stage == stage and rule.matches(obj)]
        matching.sort(key=lambda rule: TRACED in rule.targets)
        for rule in matching:
            try:
                kernel = rule.compile(obj, *rows, self)
            except Unsupported as error:
                if error.subject is not obj:
                    raise
            else:
                self.signature.rules.append(rule)
                return kernel
        raise unknown(stage, obj)

    def require_rule(self, stage: str, obj: object) -> None:
        """If no rule matches `obj`, raise now the error that `compile` would raise later."""
        if not any(rule.stage == stage and rule.matches(obj) for rule in RULES):
            raise unknown(stage, obj)

    def example_index(self) -> object:
        """Return index 0, in the type that the dataset is given."""
        return as_index(0, self.index_type)

    def watch(self, getter: Callable[[], T], by_value: bool = False) -> T:
        """Return what `getter` gives, and leave the fast path once it gives another object.

        With `by_value`, another object is accepted as long as it equals the first.
        """
        return self.watchlist.watch(getter, by_value)

    def guard(self, container: Collection[object]) -> None:
        """Leave the fast path once this list or dict has other items."""
        self.watchlist.guard(container)

    def require_unmodified(self, dataset: object, base: type, *attributes: str) -> None:
        """Raise unless `dataset` reads rows with the code of `base`, from plain `attributes`."""
        for name in attributes:
            may_be_a_property = hasattr(type(dataset), name) and name not in vars(base)
            if may_be_a_property:
                raise unknown("dataset", dataset)
        if not originals.inherits(dataset, base, ("__getitem__", "__getitems__")):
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
