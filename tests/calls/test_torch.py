"""The replacements of torch's calls, each against torch's own."""

import enum
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from shim.memory import allocate
from shim.memory.allocate import Stacker
from shim.patches import torch_data
from tests.calls.support import described, outcome, replaced, same

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float16]
DTYPES += [torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]
Colour = enum.IntEnum("Colour", "RED")
NUMBERS = [
    0,
    1,
    -1,
    255,
    256,
    2**31,
    -(2**31) - 1,
    2**53 + 1,
    2**63 - 1,
    2**63,
    -(2**63),
    2**24 + 1,
]
NUMBERS += [True, False, 0.1, -0.0, 2.5, 1e39, 1e-50, float("inf"), float("nan"), 1j, Colour.RED]
NUMBERS += [np.int64(-3), np.int32(300), np.uint8(200), np.float32(0.1), np.float64(0.1), np.True_]
NUMBERS += [np.float64(1e300), np.int64(2**53 + 1), None, "1", torch.tensor(2), np.array(2)]


@pytest.mark.parametrize("dtype", [None, *DTYPES, int, float])
def test_each_number_and_pair_of_numbers_gives_torchs_tensor_or_error(dtype):
    cases = [*NUMBERS, *map(list, itertools.product(NUMBERS, repeat=2))]

    def converted():
        results = []
        for data in cases:
            try:
                results.append(torch.tensor(data, dtype=dtype))
            except Exception as error:
                results.append(repr(error))
        return results

    made = same(converted)
    assert made or dtype not in (None, torch.int64, torch.float32)


NESTED = st.recursive(
    st.sampled_from([1, 2, 2.5, True]),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner),
    max_leaves=12,
)


@settings(max_examples=300)
@given(NESTED)
def test_any_nesting_gives_torchs_tensor_or_error(data):
    same(lambda: torch.tensor(data))
    same(lambda: torch.as_tensor(data, dtype=torch.float64))
    if type(data) is list:
        same(lambda: (torch.LongTensor(data), torch.IntTensor(data)))
        same(lambda: torch.FloatTensor(data))


def test_the_usual_conversions_are_replaced():
    rows = [[1, 2], [3, 4]]
    made = same(lambda: (torch.tensor(rows), torch.as_tensor(rows), torch.LongTensor(rows)))
    assert made == {"tensor": 1, "as_tensor": 1, "LongTensor": 1}


def under(context):
    with context:
        return repr(torch.tensor([1.0, 2.0]))


def traced():
    return torch.jit.trace(lambda x: x + torch.tensor([1, 2]), torch.ones(2))(torch.zeros(2))


def with_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        return torch.tensor([0.1]), torch.FloatTensor([0.1])
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "function",
    [
        lambda: torch.tensor([1.0], requires_grad=True),
        lambda: torch.tensor([1], torch.int32),
        lambda: torch.as_tensor([1], torch.int32),
        lambda: torch.tensor(data=[1]),
        lambda: repr(torch.tensor([1], device="meta")),
        lambda: torch.LongTensor(3).shape,
        lambda: torch.LongTensor(torch.Size([2, 3])).shape,
        lambda: torch.tensor(torch.Size([2, 3])),
        lambda: isinstance(torch.tensor([1]), torch.LongTensor),
        lambda: torch.tensor([1.5]).type(torch.LongTensor),
        lambda: torch.tensor([1, 2]).resize_(100)[:2],
        lambda: under(torch.device("meta")),
        lambda: under(torch.inference_mode()),
        lambda: torch.inference_mode()(lambda: torch.tensor([1]).is_inference())(),
        lambda: torch.vmap(lambda x: x + torch.tensor([1.0, 2.0]))(torch.ones(3, 2)),
        lambda: with_default_dtype(torch.float64),
        lambda: with_default_dtype(torch.bfloat16),
        traced,
    ],
)
def test_other_arguments_and_modes_act_as_in_torch(function):
    same(function)


@st.composite
def strided_rows(draw, dtypes=DTYPES):
    """Rows of one shape, as views with any order of axes, steps and broadcasting."""
    sides = st.sampled_from([1, 2, 3, 5, 9, 17])
    shape = draw(st.lists(sides, min_size=1, max_size=5).filter(lambda s: np.prod(s) < 5000))
    dtype = draw(st.sampled_from(dtypes))

    def view():
        order = draw(st.permutations(range(len(shape))))
        steps = [draw(st.sampled_from([1, 1, 1, 2, 0])) for _ in shape]
        stored = [shape[axis] * steps[axis] or 1 for axis in order]
        tensor = torch.randint(100, stored).to(dtype).permute(*np.argsort(order))
        return tensor[tuple(slice(None, None, step or 1) for step in steps)].expand(shape)

    first = view()
    alike = torch.empty_strided(shape, first.stride(), dtype=dtype) if all(first.stride()) else None
    second = view() if alike is None or draw(st.booleans()) else alike.copy_(view())
    return [first, second]


@settings(max_examples=600)
@given(strided_rows())
def test_rows_of_any_layout_are_stacked_as_by_torch(monkeypatch, rows):
    monkeypatch.setattr(allocate, "_LARGE_ROW_BYTES", 0)
    same(lambda: torch.stack(rows))
    same(lambda: torch.stack(rows, out=torch.empty(2, *rows[0].shape, dtype=rows[0].dtype)))
    stacker = Stacker(promote_dtypes=True)
    stacker.allocate = lambda dtype, shape, size: torch.empty(shape, dtype=dtype)
    assert replaced(lambda: stacker(rows))[0] == outcome(lambda: torch.stack(rows))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("stored", "order"),
    [
        ((50, 70, 3), (2, 0, 1)),
        ((41, 300), (1, 0)),
        ((6, 9, 11, 3), (0, 3, 1, 2)),
        ((6, 9, 11, 3), (3, 0, 1, 2)),
    ],
)
def test_transposed_images_and_clips_are_replaced(dtype, stored, order):
    rows = [torch.randint(200, stored).to(dtype).permute(order) for _ in range(3)]
    assert same(lambda: torch.stack(rows)) == {"stack": 1}


def test_rows_that_are_not_alike_or_not_plain_are_left_to_torch():
    row = torch.rand(4, 5).T
    others = [row.double(), row[:3], row.clone().requires_grad_(), torch.nn.Parameter(row), 3]
    for other in [*others, row.cfloat().conj().imag, row.to_sparse()]:
        assert not same(lambda: torch.stack([row, other]))  # noqa: B023
    assert not same(lambda: torch.stack([row, row], 1))
    assert not same(lambda: torch.stack([]))
    out = torch.zeros(2, 4, 4)
    assert not same(lambda: torch.stack([out[1].T, out[0].T], out=out))


@settings(max_examples=300)
@given(
    strided_rows(DTYPES[:6] + DTYPES[7:]), st.sampled_from(["plain", "flipped", "cast", "short"])
)
def test_arrays_of_any_layout_are_collated_as_by_torch(rows, change):
    first, second = (row.numpy() for row in rows)
    changed = {"flipped": second[::-1], "cast": second.astype("c16"), "short": second[1:]}
    arrays = [first, changed.get(change, second)]
    collate = torch_data.default_collate_with(Stacker(promote_dtypes=True))
    assert replaced(lambda: collate(arrays))[0] == outcome(lambda: default_collate(arrays))


def test_arrays_are_collated_without_a_tensor_for_each():
    arrays = list(np.random.rand(4, 5, 6).transpose(0, 2, 1))
    collate = torch_data.default_collate_with(Stacker(promote_dtypes=True))
    (batch, _), made = replaced(lambda: collate(arrays))
    assert (batch, made) == (described(default_collate(arrays)), {"stack_arrays": 1})


@settings(max_examples=400)
@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=5),
    st.sampled_from([(), (), (1,), (3,), (2, 3), (2, 1, 3), (0,)]),
    st.sampled_from(DTYPES),
    st.booleans(),
    st.sampled_from([0, -100, 1.5, 300, 2**53 + 1, 1e30, float("nan"), True]),
    st.sampled_from([{}, {}, {"padding_side": "left"}, {"padding_side": "up"}]),
    st.sampled_from([None, None, torch.float32, (1,), "grad"]),
)
def test_any_rows_are_padded_as_by_torch(lengths, rest, dtype, batch_first, value, side, odd):
    rows = [torch.randint(9, (*rest[::-1], length)).to(dtype) for length in lengths]
    rows = [row.permute(*reversed(range(row.dim()))) for row in rows]
    if odd == "grad":
        rows[-1] = rows[-1].real.float().requires_grad_()
    elif odd is not None:
        rows[-1] = torch.ones(2, *odd) if type(odd) is tuple else rows[-1].real.to(odd)
    same(lambda: pad_sequence(rows, batch_first, value, **side))


def test_padding_is_replaced_though_it_was_imported_by_name():
    rows = [torch.arange(length) for length in (3, 1, 2)]
    assert same(lambda: pad_sequence(rows, batch_first=True)) == {"pad_sequence": 1}
