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

from shim.caching.store import Store
from shim.fastpaths.summary import PathSummary
from shim.fastpaths.watchlist import Watchlist
from shim.memory.allocate import Allocate
from shim.patches import originals
from shim.threads import Threads

Indices = npt.NDArray[np.int64]
# An example is a dataset and a collate_fn. The tests run those from each rule file's `examples()`.
Example = tuple[Any, Callable[[Any], Any] | None]
T = TypeVar("T")
R = TypeVar("R", bound=Callable[..., "Kernel"])
# An index is a Python int or a NumPy int of this type, or else a tensor of this dtype.
IndexType = type | torch.dtype
_INDEX_TYPES = (int, np.int64, np.int32, torch.int64, torch.int32)
COLUMNAR = "columnar"
TRACED = "builtins.object"  # The target of the rule for datasets that no other rule knows.


class Unsupported(Exception):
    """A fast path might not give torch's result. The message says why, for the report."""

    subject: object = None  # If the only problem is that no rule knows an object, this is it.


class Form(enum.Enum):
    """What a dataset's kernel is asked to give."""

    COLUMNS = enum.auto()  # It gives what torch's default collation makes of the samples.
    RECORDS = enum.auto()  # It gives the uncollated columns, for a collator that has a rule.
    SAMPLES = enum.auto()  # It gives a list of the samples, for a collate_fn that runs as written.


class Kernel(NamedTuple):
    """A function that makes a whole batch, and a description of its result.

    `run` may raise for any batch, and that batch then takes the general path.
    """

    run: Callable[[Indices, Allocate], Any]
    # The schema is `Records`, `Form.SAMPLES`, a `Column`, or a list or dict of columns that is
    # laid out as the result is.
    schema: Any


class Column(NamedTuple):
    """The schema of rows that are tensors or arrays. A kernel gives them stacked, as a tensor."""

    kind: str  # This names the rows' type. Only rows of one type can be collated together.
    dtype: torch.dtype
    shape: tuple[int, ...]


class Records(NamedTuple):
    """The schema of rows that are dicts. A kernel gives a dict of their numeric columns."""

    # This says what each column holds. The kernel gives a "number" column as an array, and a
    # "numbers" or "matrix" column as a list of arrays. It leaves out "text" and "other" columns.
    contents: dict[str, str]
    types: str  # This describes whatever else decides the dtypes that a collator gives the columns.
    has_arrays: bool = False  # A sample has an array or a tensor for a "matrix", and not lists.


class Rule(NamedTuple):
    """A function that compiles the user's objects of certain classes into kernels."""

    stage: str  # This is "dataset", "transform" or "collate_fn".
    targets: tuple[str, ...]  # These are dotted names, so that no library is imported by a rule.
    compile: Callable[..., Kernel]

    def matches(self, obj: object) -> bool:
        """Return whether `obj` is one of the targets, or an instance of one."""
        for dotted_name in self.targets:
            module, _, name = dotted_name.rpartition(".")
            target = getattr(sys.modules.get(module), name, ())
            if obj is target:
                return True
            if isinstance(target, type) and issubclass(type(obj), target):
                return True
        return False


RULES: list[Rule] = []


def _rule(stage: str, *targets: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.append(Rule(stage, targets, function))
        return function

    return register


# These decorators register a rule. A dataset rule is called with the dataset and the context. The
# other two are called with the user's object, the kernel that makes its input, and the context.
dataset_rule = functools.partial(_rule, "dataset")
transform_rule = functools.partial(_rule, "transform")
collate_rule = functools.partial(_rule, "collate_fn")


class Storage(NamedTuple):
    """The options for a path that reads files."""

    cache: Store | None = None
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
    uses_cache: bool = False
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
    """A fast path would save no time, since the dataset only makes its samples one by one."""


def name_of(obj: object) -> str:
    return str(getattr(obj, "__name__", type(obj).__name__))


def unknown(stage: str, obj: object) -> Unsupported:
    """Return the error which says that no rule knows `obj`."""
    if stage == "dataset":
        error = Unsupported(f"{type(obj).__name__} has its own __getitem__")
    else:
        error = Unsupported(f"{stage} is {name_of(obj)}")
    error.subject = obj
    return error


def index_type_of(indices: Any) -> IndexType:
    """Return the type that all of a batch's indices have. Raise unless it is a plain int type."""
    container = type(indices)
    if container is range or (container is array and indices.typecode == "q"):
        return int
    found = None
    if container is torch.Tensor and indices.ndim == 1:
        found = indices.dtype
    elif container is np.ndarray and indices.ndim == 1:
        found = indices.dtype.type
    elif container in (list, tuple):
        types = set(map(type, indices))
        if len(types) == 1:
            found = types.pop()
    if found not in _INDEX_TYPES:
        raise Unsupported("the indices are not plain ints")
    return cast(IndexType, found)


def as_indices(indices: Any, expected: IndexType) -> Indices:
    """Return a batch's indices as an array.

    They must be of the `expected` type, since a dataset may treat another type differently.
    """
    if type(indices) is array and indices.typecode == "q" and expected is int:
        return np.frombuffer(indices, np.int64)
    if index_type_of(indices) is not expected:
        raise Unsupported("the indices are of several types")
    if type(indices) is torch.Tensor:
        indices = indices.tolist()
    return np.array(indices, np.int64)


def as_index(index: int, kind: IndexType) -> object:
    """Return `index` in the type that the sampler would have given it."""
    if isinstance(kind, torch.dtype):
        return torch.tensor(index, dtype=kind)
    return kind(index)


def check_range(indices: Indices, length: int) -> None:
    # Read as unsigned, a negative index is a very large one.
    unsigned = indices.view(np.uint64)
    if unsigned.item(unsigned.argmax()) >= length:  # `max` takes several times as long.
        raise Unsupported("an index is negative or out of range")


def locate(indices: Indices, starts: Indices) -> tuple[Indices, Indices]:
    """For a dataset in several parts, return each row's part and its index within that part.

    `starts` has the first row of each part, and then the length of the whole dataset.
    """
    check_range(indices, starts[-1])
    owners = starts.searchsorted(indices, "right") - 1
    return owners, indices - starts[owners]
