"""Every kind of batch comes back from a worker as it was."""

import dataclasses
import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shim.memory import arena, serialization
from shim.memory.arena import Arena
from tests.support import Filled, Pair, assert_same, holds, make


@dataclasses.dataclass(frozen=True)
class Record:
    values: torch.Tensor
    name: str


class Tagged(torch.Tensor):
    pass


def ramp(size):
    return torch.arange(size, dtype=torch.float32)


def encoding(size):
    return pytest.importorskip("transformers").BatchEncoding({"input_ids": ramp(size).long()})


BATCHES = {
    "nested": lambda n: {"a": [Pair(ramp(n), (1, None))], 2: Record(ramp(n), "r")},
    "text": lambda n: ["word" * n, b"\0" * n, bytearray(n)],
    "arrays": lambda n: [np.arange(n), np.ones((n, 2), order="F"), np.arange(n)[::2], np.zeros(0)],
    "odd arrays": lambda n: [np.array(["a"] * n), np.array([{}] * n), np.zeros(n, "M8[s]")],
    "dtypes": lambda n: [
        (ramp(n) % 100).to(dtype)
        for dtype in (torch.bfloat16, torch.half, torch.bool, torch.uint16, torch.complex64)
    ],
    "views": lambda n: [ramp(2 * n)[::2], ramp(2 * n).view(2, n).T, ramp(1).expand(n), ramp(n)[-1]],
    "lazy bits": lambda n: [(ramp(n) * 1j).conj(), (ramp(n) * 1j).conj().imag],
    "empty": lambda n: [torch.zeros(0, n), torch.zeros(n, 0, dtype=torch.bfloat16), [], {}],
    "sparse": lambda n: [ramp(n).to_sparse(), ramp(n).view(1, n).to_sparse_csr()],
    "grad": lambda n: [ramp(n).requires_grad_(), torch.nn.Parameter(ramp(n))],
    "subclass": lambda n: ramp(n).as_subclass(Tagged),
    "encoding": encoding,
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", BATCHES)
def test_batches_of_changing_size_survive_the_trip(kind):
    sizes = [3, 5000, 1, 40_000, 5000, 5000, 90_000, 2]
    build = BATCHES[kind]
    build(1)
    got = list(make(sizes, None, num_workers=2, collate_fn=build))
    assert_same(got, [build(size) for size in sizes])


def test_delivered_tensors_act_like_ordinary_ones(tmp_path):
    def build(size):
        shared, frozen = ramp(size), np.arange(size)
        frozen.flags.writeable = False
        image = torch.rand(2, 3, 50, 50).contiguous(memory_format=torch.channels_last)
        return shared, shared, ramp(size).long(), image, frozen

    for first, again, other, image, array in make(
        [9000] * 4, None, num_workers=1, collate_fn=build
    ):
        assert first is again
        assert first.untyped_storage().nbytes() == first.nbytes
        assert all(part.data_ptr() % 64 == 0 for part in (first, other, image))
        assert image.is_contiguous(memory_format=torch.channels_last)
        assert array.flags.writeable
        loss = (first * torch.ones(9000, requires_grad=True)).sum()
        other.add_(1)  # With a shared version counter, this would break the backward pass.
        loss.backward()
        torch.save([first, other], tmp_path / "both.pt")
        assert_same(torch.load(tmp_path / "both.pt", weights_only=True), [first, other])


def test_a_collate_fn_may_reuse_its_own_buffer():
    buffer = torch.zeros(2, 5000, dtype=torch.int32)
    loader = make(
        Filled(20, 5000), 2, num_workers=1, collate_fn=lambda r: torch.stack(r, out=buffer)
    )
    assert all(holds(batch, [2 * i, 2 * i + 1]) for i, batch in enumerate(list(loader)))


def test_huge_jobs_and_replies_do_not_deadlock_without_shared_memory(monkeypatch):
    monkeypatch.setattr(Arena, "create", lambda size, shared: None)
    loader = make(range(1_200_000), 200_000, num_workers=2, collate_fn=torch.tensor)
    assert torch.equal(torch.cat(list(loader)), torch.arange(1_200_000))


def test_a_batch_that_goes_through_the_socket_is_not_copied_on_the_way(monkeypatch):
    monkeypatch.setattr(Arena, "create", lambda size, shared: None)
    tracemalloc.start()
    try:
        peaks = make(range(2), None, num_workers=1, prefetch_factor=1, collate_fn=with_peak)
        (first, _), (_, in_worker) = peaks
        _, here = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (first.sum(), in_worker < 5e6, here < 2.2 * first.nbytes) == (5_000_000, True, True)


def with_peak(_):
    return torch.ones(5_000_000), tracemalloc.get_traced_memory()[1]


@pytest.mark.parametrize("has_libcs", [True, False])
def test_a_python_without_memfd_uses_libcs_or_else_an_unnamed_file(monkeypatch, has_libcs):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    if not has_libcs:
        monkeypatch.setattr(arena._libc(), "memfd_create", None)  # noqa: SLF001
    batches = list(make(Filled(40, 5000), 4, num_workers=2))
    assert holds(torch.cat(batches), range(40))
    maps = Path("/proc/self/maps").read_text().splitlines()
    (own,) = [line for line in maps if is_mapped_by(line, batches[0].data_ptr())]
    assert ("memfd:dataloader-shim" in own) == has_libcs


def is_mapped_by(line, address):
    start, end = (int(each, 16) for each in line.split()[0].split("-"))
    return start <= address < end


def test_indices_may_be_tensors_or_keys():
    order = torch.tensor([2, 0, 1])
    assert [b.tolist() for b in make(torch.arange(3), 2, sampler=order, num_workers=1)] == [
        [2, 0],
        [1],
    ]
    assert list(make({"a": 1, "b": 2}, None, sampler=["b", "a"], num_workers=1)) == [2, 1]


LAYOUTS = {
    "expanded": lambda: ramp(6).expand(4, 6),
    "expanded mask": lambda: torch.ones(1, 1, 1, 512).expand(4, 8, 512, 512),
    "columns of a corpus": lambda: ramp(200_000).view(20, -1)[:, 35:70],
    "shifted": lambda: ramp(60).view(6, 10)[:, 1:],
    "windows": lambda: ramp(50).unfold(0, 8, 1),
    "one row, transposed": lambda: ramp(5).view(5, 1).T,
    "one channel, last": lambda: torch.ones(2, 4, 4, 1).permute(0, 3, 1, 2),
    "empty": lambda: torch.zeros(4, 6)[:, :0],
    "subclass": lambda: ramp(6).expand(4, 6).as_subclass(Tagged),
}


def test_strides_survive_the_trip_as_under_torch():
    def batches(build):
        return build(list(LAYOUTS), None, num_workers=1, collate_fn=lambda name: LAYOUTS[name]())

    for got, expected in zip(batches(make), batches(torch.utils.data.DataLoader), strict=True):
        assert (type(got), got.stride()) == (type(expected), expected.stride())
        assert torch.equal(got, expected)
        assert got.untyped_storage().nbytes() <= expected.untyped_storage().nbytes()


@settings(max_examples=300)
@given(
    axes=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 30)), max_size=4),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.complex64]),
    grad=st.booleans(),
)
def test_any_layout_is_pickled_exactly_and_without_its_gaps(axes, dtype, grad):
    shape, strides = [size for size, _ in axes], [stride for _, stride in axes]
    tensor = ramp(400).to(dtype).conj().as_strided(shape, strides, 3).detach().requires_grad_(grad)
    buffers = []
    data = serialization.dumps(tensor, buffers)
    got = pickle.loads(data, buffers=[serialization.aligned_copy(each.raw()) for each in buffers])
    assert_same(got, tensor)
    assert (got.stride(), got.is_leaf) == (tensor.stride(), True)
    assert sum(each.raw().nbytes for each in buffers) <= tensor.nbytes
