"""Generated `__getitem__` bodies, allowed and not, over odd data. torch's loader is the oracle.

For a long run, set EXAMPLES=20000, and pass `--timeout 0 --hypothesis-show-statistics`.
"""

import os
import textwrap

import numpy as np
import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st
from torch.utils import data

from tests.fastpaths.bodies import dataset_of, path_if_same

pd = pytest.importorskip("pandas")
ROWS = 12
DTYPES = [
    "f4",
    "f4",
    "f8",
    "f8",
    "i8",
    "i8",
    "i4",
    "i2",
    "u1",
    "u2",
    "i1",
    "?",
    "f2",
    "u8",
    "c8",
    ">f4",
]
ODD_NUMBERS = [np.nan, np.inf, -0.0, 1e300, 1e-42, -1, 300, 2**31, 2**53 + 1, -(2**63), 2**63 - 1]
ODD_OBJECTS = [
    None,
    0.5,
    7,
    True,
    2**70,
    "text",
    np.float64(2),
    np.int32(3),
    [],
    [1],
    [0.5, 1],
    (1, 2),
]
CONSTANTS = [
    "2",
    "-3",
    "0",
    "255",
    "0.1",
    "2.5",
    "1e30",
    "2**40",
    "np.float32(0.3)",
    "self.by",
    "SCALE",
]
INDICES = [
    *["i"] * 8,
    "i // 2",
    "(i * 5) % 12",
    "11 - i",
    "i - 1",
    "i + 3",
    "self.order[i]",
    "int(self.order[i])",
]
KEYS = [
    *["[{i}]"] * 6,
    "[{i} : {i} + 2]",
    "[{i}, 0]",
    "[{i}][1:]",
    "[{i}, ..., ::2]",
    "[{i}, None]",
    "[:, 0][{i}]",
    "[{i}, {i} % 2]",
    "[{i}][-1]",
]
FRAME_READS = [
    *(".iloc[{i}].values", ".iloc[{i}, 1]", ".iloc[{i}]['c']", ".iloc[{i}][['c', 'a']].values"),
    *(".iloc[{i}, 1:].values", ".iloc[{i}].iloc[0]", ".iloc[{i}].astype('f4').values", ".a[{i}]"),
    *(".loc[{i}, 'b']", ".loc[{i}, ['a', 'c']].to_numpy()", ".loc[{i}].b", ".at[{i}, 'a']"),
    *(".values[{i}]", ".values[{i}, 1]", "['c'].iloc[{i}]", "[['b', 'c']].values[{i}]"),
    *(
        ".iloc[{i} : {i} + 2].values",
        ".iloc[{i} : {i} + 2]['b'].values",
        ".iloc[:, 1:].iloc[{i}].values",
    ),
    *(".iloc[{i}].values.astype('f4')", ".iloc[{i}].to_numpy('i8')", ".iloc[{i}].values[1:]"),
]
ANY = [
    *(
        "torch.tensor({})",
        "torch.as_tensor({})",
        "np.array({})",
        "torch.FloatTensor({}.reshape(-1))",
    ),
    *(
        "torch.tensor({}, dtype=torch.float32)",
        "torch.tensor({}, dtype=torch.long)",
        "torch.LongTensor([{}])",
    ),
    *(
        "torch.tensor({}, dtype=torch.half)",
        "torch.tensor({}, dtype=torch.uint8)",
        "np.asarray({}, 'f4')",
    ),
    *("torch.tensor([{0}, {0}])", "np.array([{}, 1.5])", "np.float32({})", "int({})", "float({})"),
    *(
        "({} + C)",
        "({} - C)",
        "(C - {})",
        "({} * C)",
        "({} / C)",
        "(C / {})",
        "({} // C)",
        "({} % C)",
    ),
    *("(-{})", "({0} * {0})", "({} + i)", "({} * self.column)"),
]
ARRAY = [
    *(
        "{}.astype('f4')",
        "{}.astype(np.int64)",
        "{}.astype('u1')",
        "{}.astype(bool)",
        "{}.astype('f2')",
    ),
    *(
        "torch.from_numpy({})",
        "{}.reshape(-1)",
        "{}.copy()",
        "{}[::-1]",
        "np.expand_dims({}, 0)",
        "{}.item()",
    ),
]
TENSOR = [
    *(
        "{}.float()",
        "{}.long()",
        "{}.double()",
        "{}.to(torch.int32)",
        "{}.half()",
        "{}.bool()",
        "{}.clone()",
    ),
    *(
        "{}.view(-1)",
        "{}.unsqueeze(0)",
        "{}.squeeze()",
        "{}.numpy()",
        "{}.item()",
        "{}[0]",
        "{}[None, None]",
    ),
    *("({} - self.mean)", "({} * self.scalar)"),
]
NOT_ALLOWED = [
    "{}.sum()",
    "({} + random.random())",
    "({0} if {0}.max() > 1 else -{0})",
    "({} * torch.rand(1))",
    "({} ** 2)",
]
RETURNS = [
    "{0}",
    "{0}, {1}",
    "[{1}, ({0},)]",
    "dict(a={0}, b={1})",
    "{{k: v for k, v in zip('ab', [{0}, {1}])}}",
]
STATEMENTS = [*[""] * 12, "LOG.append(i)", "assert i < 9", "a += 1", "if i % 5 == 4: a = b"]


@st.composite
def arrays(draw, shape=None):
    shape = (ROWS, *(draw(st.lists(st.integers(1, 3), max_size=3)) if shape is None else shape))
    dtype, is_strided = np.dtype(draw(st.sampled_from(DTYPES))), draw(st.integers(0, 5)) == 0
    odd = draw(st.none() | st.sampled_from(ODD_NUMBERS))

    def build():
        values = np.random.default_rng(0).random(shape) * 100 + 1
        with np.errstate(all="ignore"):
            values = values.astype(dtype)
            if odd is not None:
                values[-2:].reshape(-1)[-1:] = np.array([odd]).astype(dtype)
        return np.moveaxis(np.moveaxis(values, -1, 0).copy(), 0, -1) if is_strided else values

    return build


@st.composite
def sources(draw):
    """How to build one attribute, how to read it, and the operations that suit its rows."""
    kind = draw(st.sampled_from(["array", "tensor", "list", "list of arrays", "frame"]))
    if kind == "frame":
        columns = {name: draw(arrays(())) for name in "abc"}
        extra, index = (
            draw(st.sampled_from([{}, {}, {"d": "text"}])),
            draw(st.sampled_from([1, -1])),
        )

        def frame():
            native = {
                name: (x := build()).astype(x.dtype.newbyteorder("="))
                for name, build in columns.items()
            }
            return pd.DataFrame(native | extra, index=range(ROWS)[::index])

        return frame, draw(st.sampled_from(FRAME_READS)), ARRAY
    array, key = draw(arrays()), draw(st.sampled_from(KEYS))

    def tensor():
        return torch.from_numpy((x := array()).astype(x.dtype.newbyteorder("=")))

    if kind in ("array", "tensor"):
        return (array, key, ARRAY) if kind == "array" else (tensor, key, TENSOR)
    odd, is_inside = draw(st.lists(st.sampled_from(ODD_OBJECTS), max_size=1)), draw(st.booleans())
    is_tensor = draw(st.booleans())

    def items():
        rows = array().tolist() if kind == "list" else list(tensor() if is_tensor else array())
        if odd:
            (rows[-1] if is_inside and type(rows[-1]) is list else rows)[-1] = odd[0]
        return rows

    key = draw(st.sampled_from([*["[{i}]"] * 4, "[{i}][0]", "[{i}][:2]", "[{i} : {i} + 2]"]))
    return items, key, [] if kind == "list" else TENSOR if is_tensor else ARRAY


@st.composite
def expressions(draw, name):
    build, read, suited = draw(sources())
    text = f"self.{name}" + read.format(i=draw(st.sampled_from(INDICES)))
    for _ in range(draw(st.integers(0, 3))):
        step = draw(
            st.sampled_from(draw(st.sampled_from([ANY, suited or ANY] * 8 + [NOT_ALLOWED])))
        )
        text = step.replace("C", draw(st.sampled_from(CONSTANTS))).format(text)
        suited = (
            TENSOR
            if step.startswith("torch")
            else ARRAY
            if "np" in step[:2] + step[-7:]
            else suited
        )
    return build, text


WRAPPERS = [
    *[lambda dataset: dataset] * 3,
    lambda dataset: data.Subset(dataset, np.arange(ROWS)[::-1]),
    lambda dataset: data.Subset(dataset, torch.arange(ROWS)),
    lambda dataset: data.ConcatDataset([dataset, data.Subset(dataset, [3, 11, 0])]),
    lambda dataset: data.StackDataset(left=dataset, right=dataset),
]


def test_any_body_gives_torchs_batches_errors_draws_and_effects():
    paths = []
    compare_generated_bodies(paths)
    # A tracer that refused everything would give torch's batches too.
    assert sum(", columnar ->" in path for path in paths) > len(paths) / 5


@settings(max_examples=int(os.environ.get("EXAMPLES", 300)))
@given(
    first=expressions("x"),
    second=st.none() | expressions("y"),
    statement=st.sampled_from(STATEMENTS),
    returned=st.sampled_from(RETURNS),
    wrapper=st.sampled_from(WRAPPERS),
    size=st.sampled_from([1, 2, 3, 5]),
    shuffle=st.booleans(),
    handler=st.sampled_from([None, None, "return 0", "LOG.append(i); raise"]),
)
def compare_generated_bodies(
    paths, first, second, statement, returned, wrapper, size, shuffle, handler
):
    (x, a), (y, b) = first, second or (list, "i")
    body, logs = f"a = {a}\nb = {b}\n{statement}\nreturn {returned.format('a', 'b')}", []
    if handler:
        body = f"try:\n{textwrap.indent(body, '  ')}\nexcept Exception:\n  {handler}"

    def build():
        fixed = {"by": 7, "order": np.arange(ROWS)[::-1], "column": np.array([1.5], "f4")}
        fixed |= {"mean": torch.tensor([0.25]), "scalar": torch.tensor(0.1, dtype=torch.float64)}
        dataset = dataset_of(body, ROWS, x=x(), y=y(), **fixed)
        logs.append(dataset.module["LOG"])
        return wrapper(dataset)

    note(f"{body}\nx = {x()!r}\ny = {y()!r}")
    paths.append(path_if_same(build, size, shuffle))
    assert repr(logs[0]) == repr(logs[1])
