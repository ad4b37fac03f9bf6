"""Storing a call's result with no pickle."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shim import native
from shim.caching import values
from shim.caching.checksum import checksum
from tests.support import assert_same


def round_trip(value):
    return values.decode(memoryview(b"".join(values.encode(value))))


PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers(), inner),
    max_leaves=8,
)


@given(PLAIN)
def test_plain_values_come_back(value):
    assert_same(round_trip(value), value)


@given(
    st.lists(st.integers(1, 3), max_size=3).flatmap(
        lambda s: st.tuples(st.just(s), st.permutations(range(len(s))))
    ),
    st.sampled_from(["?", "u1", "i2", "f2", "f8", "c8", ">i4"]),
    st.booleans(),
)
def test_arrays_and_tensors_come_back_with_their_strides(layout, dtype, is_writeable):
    shape, order = layout
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype).transpose(order)
    if array.dtype.isnative:
        tensor = torch.from_numpy(array)
        assert_same(round_trip(tensor), tensor)
        assert round_trip(tensor).stride() == tensor.stride()
    array.flags.writeable = is_writeable
    copy = round_trip(array)
    assert_same([copy, round_trip(array.flat[0])], [array, array.flat[0]])
    assert (copy.strides, copy.flags.writeable) == (array.strides, is_writeable)


SHARED = [1]


@pytest.mark.parametrize(
    "value",
    [
        *(object(), {1}, np.array([None]), np.array(["a"]), np.zeros(0), np.ma.zeros(2)),
        *(np.zeros(4)[::2], np.zeros(4)[::-1], torch.zeros(4)[::2], torch.zeros(1).expand(3)),
        *(torch.nn.Parameter(torch.zeros(1)), torch.zeros(2).split(1), [SHARED, SHARED]),
    ],
)
def test_what_would_not_come_back_is_refused(value):
    with pytest.raises(values.NotStorable):
        values.encode(value)


def test_an_entry_cannot_ask_for_objects():
    text = b'["array","|O",[1],[8],0,true]'
    with pytest.raises(ValueError, match="not numeric"):
        values.decode(memoryview(len(text).to_bytes(4, "little") + text + bytes(8)))


def test_the_checksum_changes_with_any_bit_and_with_any_exchange():
    data = np.random.default_rng(0).integers(256, size=3 * 4096 + 5, dtype=np.uint8)
    seen = {checksum(data)}
    for place in range(0, len(data), 7):
        changed = data.copy()
        changed[place] ^= 1 << place % 8
        seen.add(checksum(changed))
    for step in (8, 4096):
        seen.add(checksum(np.concatenate([data[step : 2 * step], data[:step], data[2 * step :]])))
    assert len(seen) == 1 + len(range(0, len(data), 7)) + 2


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_the_checksum_changes_when_floats_are_negated(dtype):
    data = np.ones(4096, dtype)
    edits = [np.where(np.arange(4096) < count, -data, data) for count in (0, 2, 4, 8, 512, 4096)]
    assert len(set(map(checksum, edits))) == len(edits)


@pytest.mark.parametrize("size", [0, 4095, 4096, 4097, 5 * 4096 + 9])
def test_the_checksum_is_the_same_without_a_compiler(size, monkeypatch):
    data = np.random.default_rng(0).integers(256, size=size + 1, dtype=np.uint8)[1:]
    expected = checksum(data, 7)
    monkeypatch.setattr(native, "IS_BUILT", False)
    assert checksum(data, 7) == expected
