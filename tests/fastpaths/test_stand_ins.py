"""Every kind of stand-in under every special method and builtin. Python's own answer is the oracle.

The audit is off, so that it cannot hide a wrong answer.
"""

import argparse
import collections
import collections.abc
import enum
import math
import operator
import pathlib
import types

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from shim.fastpaths.tracing import trace
from shim.fetch.config import FetchConfig
from tests.fastpaths.bodies import dataset_of, path_if_same

pd = pytest.importorskip("pandas")
# Some of the statements are deprecated for some of the values.
pytestmark = [pytest.mark.usefixtures("unchecked"), pytest.mark.filterwarnings("ignore")]
ROWS = 4


class Mode(enum.Enum):
    TRAIN = 1


class Plain:
    def method(self):
        return 1


class AlwaysEqual:
    def __eq__(self, other):
        return True


class AlwaysUnequal:
    def __ne__(self, other):
        return "yes"


class Empty:
    def __len__(self):
        return 0


class Falsy:
    def __bool__(self):
        return False


class Static:
    __getitem__ = __call__ = staticmethod(lambda *given: len(given))


class Proxy:
    @property
    def __class__(self):
        return float


class Meta(type):
    @property
    def size(cls):
        return 1

    def __len__(cls):
        return 0


class WithMeta(metaclass=Meta):
    size = 2


class OddNumber(np.float64):
    def __eq__(self, other):
        return True


def attributes():
    return {
        "tensor": torch.arange(ROWS * 2.0).view(ROWS, 2),
        "counts": torch.arange(ROWS),
        "array": np.arange(ROWS * 2).reshape(ROWS, 2),
        "ints": [0, 1, 2, 1],
        "floats": [0.0, 0.5, math.nan, 2.0],
        "flags": [False, True, True, False],
        "texts": ["", "a", "size", "a"],
        "lists": [[0, 1], [1, 1], [2, 0], [3, 1]],
        "records": [{"a": row, 0: 1, 1: 0} for row in range(ROWS)],
        "paths": [pathlib.Path(name) for name in "abca"],
        "list": [1, 0],
        "empty": [],
        "tuple": ([1], [0]),
        "dict": {1: 0, 0: 1, "a": 2},
        "ordered": collections.OrderedDict({1: 0, 0: 1}),
        "range": range(2),
        "set": {0, 1},
        "frame": pd.DataFrame({"a": range(ROWS), "b": [1, 0, 1, 0]}),
        "path": pathlib.Path("a"),
        "device": torch.device("cpu"),
        "config": argparse.Namespace(size=1),
        "space": types.SimpleNamespace(size=1),
        "mode": Mode.TRAIN,
        "function": lambda *given: 1,
        "number": OddNumber(2),
        "cls": WithMeta,
        **{
            cls.__name__: cls()
            for cls in (Plain, AlwaysEqual, AlwaysUnequal, Empty, Falsy, Static, Proxy, WithMeta)
        },
        "math": math,
        "Sized": collections.abc.Sized,
    }


PER_ROW = ("tensor", "counts", "array", "ints", "floats", "flags", "texts", "lists", "records")
VALUES = [
    "i",
    *(f"self.{name}[i]" for name in (*PER_ROW, "paths")),
    *(f"self.{name}" for name in attributes() if name not in ("math", "Sized")),
    *("self", "np", "super()", "self.Plain.method", "self.tensor[i].float", "self.dict.get"),
    *("self.array[i, 0]", "self.frame.iloc", "self.frame.iloc[i]", "self.frame.a"),
    *("self.frame.values", "self.frame.iloc[i : i + 1]"),
]
OTHERS = ["None", "1", "'a'", "[1, 0]", "v", "i", "self.Plain"]
BINARY = "+ - * / // % ** @ << >> & | ^".split()  # noqa: SIM905
COMPARISONS = ["==", "!=", "<", "<=", ">", ">=", "in", "not in"]
BUILTINS = """
    abs all any ascii bin bool bytes callable chr complex dict float format frozenset hex int len
    list max min oct ord range repr round set sorted str sum tuple self.math.ceil self.math.floor
    self.math.sqrt self.math.prod self.math.trunc torch.is_tensor torch.tensor np.array
""".split()  # noqa: SIM905
CLASSES = """
    int float str list dict tuple torch.Tensor torch.FloatTensor np.ndarray type self.Sized
""".split()  # noqa: SIM905
# Each of these sets `r` from `v`.
STATEMENTS = [
    *(f"r = v {sign} {other}" for sign in COMPARISONS for other in OTHERS),
    *(f"r = {other} {sign} v" for sign in ("==", "!=", "in") for other in OTHERS),
    *(f"r = {a} {sign} {b}" for sign in BINARY for a, b in (("v", 2), (2, "v"), ("v", "v"))),
    *(f"r = v; r {sign}= 2" for sign in BINARY),
    *(f"r = {sign}v" for sign in ("-", "+", "~", "not ")),
    *(f"r = {name}(v)" for name in BUILTINS),
    *(f"r = list({name}(v))" for name in ("reversed", "enumerate", "zip", "iter")),
    *(f"r = isinstance(v, {name})" for name in CLASSES),
    *(f"r = v[{key}]" for key in ("0", "-1", "'a'", "i", ":1", "::-1", "v", "None")),
    *(f"r = {each}[v]" for each in ("self.list", "self.dict", "self.tensor", "[5, 6, 7, 8]")),
    *("r = divmod(v, 2)", "r = divmod(7, v)", "r = v is None", "r = v and 1", "r = v or 1"),
    *(
        "r = v()",
        "r = v(1)",
        "r = v.size",
        "r = v.get(0)",
        "r = v.get(7, default=1)",
        "r = next(v)",
    ),
    *("r = v.copy()", "r = list(v.items())", "r = hasattr(v, 'size')", "r = getattr(v, 'size', 5)"),
    *("r, _ = v", "r = [*v]", "r = {**v}", "r = {v: 1}[v]", "r = f'{v}'", "r = 'a%s' % v"),
    *("r = ''.join(v)", "r = v + 'a'", "r = v / 'a'", "v.size = r = 1", "v[0] = r = 1"),
    *("with v: r = 1", "del v[0]; r = 1"),
]


def path_of(value, statement):
    """Return the loader's path, having checked that any traced result is Python's."""
    body = f"v = {value}\n{statement}\nreturn [r]"
    if not is_traced(dataset_of(body, ROWS, **SHARED)):
        return "general"
    return path_if_same(lambda: dataset_of(body, ROWS, **attributes()), 2)


SHARED = attributes()  # A trace has no effect, so all that are only traced can share these.


def is_traced(dataset):
    path = FetchConfig(
        dataset, default_collate, False, True, None, "keep", None, False, 2
    ).fast_path()
    return path.compile([0, 1]) is not None


@pytest.mark.parametrize("value", VALUES)
def test_each_operation_is_refused_or_gives_what_python_gives(value):
    for statement in STATEMENTS:
        try:
            path_of(value, statement)
        except AssertionError as error:
            error.add_note(f"v = {value}; {statement}")
            raise
    assert repr(SHARED["list"]) == "[1, 0]"
    assert SHARED["tensor"].equal(attributes()["tensor"])


@pytest.mark.parametrize(
    ("value", "statement"),
    [
        ("i", "r = divmod(v, 2)"),
        ("i", "r = v; r += 2"),
        ("self.tensor[i]", "r = 2 - v"),
        ("self.tensor[i]", "r = isinstance(v, torch.Tensor)"),
        ("self.records[i]", "r = 'a' in v"),
        ("self.texts[i]", "r = v + 'a'"),
        ("self.dict", "r = 1 in v"),
        ("self.dict", "r = not v"),
        ("self.list", "r = sorted(v)"),
        ("self.Plain", "r = v != None"),
        ("self.mode", "r = v == v"),
        ("self.Empty", "r = not v"),
        ("self.Falsy", "r = not v"),
        ("self.frame", "r = len(v)"),
    ],
)
def test_an_operation_that_has_a_rule_is_traced(value, statement):
    assert statement in STATEMENTS
    assert ", columnar ->" in path_of(value, statement)


def test_a_stand_in_inherits_no_special_method_that_code_could_reach():
    defined_by = (object, int, float, str, list, dict, set, np.ndarray, torch.Tensor)
    special = {name for name in vars(operator) if any(hasattr(cls, name) for cls in defined_by)}
    special = {name for name in special if callable(getattr(operator, name)) and "__" in name}
    assert len(special) > 35
    assert special <= vars(trace.StandIn).keys()


def test_a_symbol_refuses_whatever_it_does_not_override():
    symbol = trace.Symbol(None, 1)
    for name, method in vars(trace.Symbol).items():
        if isinstance(method, types.FunctionType) and name != "__init__":
            with pytest.raises(trace.Refusal):
                method(symbol, *["x"] * (method.__code__.co_argcount - 1))
