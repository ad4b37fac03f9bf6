"""Each wait of the CUDA backend is needed, and the model of a GPU shows when one is gone."""

import inspect
import re

import pytest
import torch

from shim.backends import cuda
from tests.backends.cuda_model import GPU
from tests.support import Calls, make

COUNT = 12


def row(index):
    return torch.full((1 << 16,), index + 2.0)


def loader_of(rows=row, transform=None, workers=0):
    """With a seed, a transform runs ahead of the loop too."""
    options = {"device_transform": transform, "seed": 0}
    return make(Calls(COUNT, rows), None, num_workers=workers, options=options)


def are_right(tensors, model):
    model.synchronize()
    return [each.cpu().unique().tolist() for each in tensors] == [[n + 2] for n in range(COUNT)]


class Box:
    def __init__(self, tensor):
        self.tensor = tensor


def a_slow_loop(model, transform):
    return are_right([batch.clone() for batch in loader_of(transform=transform)], model)


def a_loop_over_objects(model, transform):
    loader = loader_of(transform=lambda batch: Box(transform(batch) if transform else batch))
    return are_right([box.tensor.clone() for box in loader], model)


def a_prefetcher_that_runs_at_once(model, transform):
    stream, seen = torch.cuda.Stream(GPU), []
    for batch in loader_of(transform=transform):
        with torch.cuda.stream(stream):
            seen.append(batch.clone())
        stream.synchronize()
    return are_right(seen, model)


def a_prefetcher_that_runs_late(model, transform):
    """As apex's does, it drops the batch at once, and joins its stream before the next one."""
    stream, seen = torch.cuda.Stream(GPU), []
    batches = iter(loader_of(transform=transform))
    for _ in range(COUNT):
        batch = next(batches)
        with torch.cuda.stream(stream):
            seen.append(batch.clone())
        del batch
        torch.cuda.current_stream(GPU).synchronize()
        torch.cuda.current_stream(GPU).wait_stream(stream)
    return are_right(seen, model)


def a_dataset_on_the_gpu(model, transform):
    loader = loader_of(lambda index: row(index).to(GPU).clone(), transform)
    return are_right(list(loader), model)


def a_transform_that_reads_a_new_tensor(model, transform):
    tables = []
    loader = loader_of(transform=lambda batch: tables.pop(0).clone())
    tables += [row(index).to(GPU, non_blocking=True) for index in range(COUNT)]
    held = list(tables)
    return are_right(list(loader), model) and are_right(held, model)


def copies_that_run_ahead(model, transform):
    """The blocks of the batches that are sent ahead must not be filled again, nor unlocked."""
    placer = cuda.CudaPlacer(GPU, pin_objects=False)
    sent = []
    for index in range(COUNT):
        sent.append(placer.send(model.locked_until_freed(row(index)), transform))
    placer.close()
    return are_right([placer.receive(each) for each in sent], model)


LOOPS = [
    a_slow_loop,
    a_loop_over_objects,
    a_prefetcher_that_runs_at_once,
    a_prefetcher_that_runs_late,
    a_dataset_on_the_gpu,
    a_transform_that_reads_a_new_tensor,
    copies_that_run_ahead,
]
TRANSFORMS = {"no transform": None, "a transform": lambda batch: batch.clone()}
# Each line, which of its appearances is meant, what takes its place, and the loop that notices.
WAITS = [
    (
        "self._stream.wait_stream(torch.cuda.current_stream(self.device))",
        *(0, "pass", a_transform_that_reads_a_new_tensor),
    ),
    ("self._stream.wait_stream(caller)", 0, "pass", a_loop_over_objects),
    ("self._stream.wait_stream(caller)", 1, "pass", a_dataset_on_the_gpu),
    ("self._stream.record_event()", 0, "caller.record_event()", a_prefetcher_that_runs_at_once),
    ("self._in_flight.append((ready, transfer.sources))", 0, "pass", copies_that_run_ahead),
    ("sent.ready.synchronize()", 0, "pass", a_prefetcher_that_runs_at_once),
    ("tensor.record_stream(caller)", 0, "pass", a_slow_loop),
    ("self._delivered = sent", 0, "pass", a_prefetcher_that_runs_late),
    ("self._in_flight[0][0].query()", 0, "True", copies_that_run_ahead),
    ("self._in_flight[0][0].synchronize()", 0, "pass", copies_that_run_ahead),
]
SOURCE = inspect.getsource(cuda.CudaPlacer)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.filterwarnings("error")
def test_every_batch_is_right(model, loop, transform):
    assert loop(model, TRANSFORMS[transform])


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("line", "which", "replacement", "loop"), WAITS)
def test_a_batch_is_wrong_without_a_wait(
    model, monkeypatch, line, which, replacement, loop, transform
):
    start = [found.start() for found in re.finditer(re.escape(line), SOURCE)][which]
    space = dict(vars(cuda))
    exec(SOURCE[:start] + replacement + SOURCE[start + len(line) :], space)
    monkeypatch.setattr(cuda, "CudaPlacer", space["CudaPlacer"])
    # With no transform, nothing on the side stream reads a tensor that was already on the GPU.
    is_needed = loop is not a_dataset_on_the_gpu or TRANSFORMS[transform] is not None
    assert loop(model, TRANSFORMS[transform]) != is_needed


def test_every_wait_is_in_the_list():
    call = re.compile(r"\.(wait_\w+|record\w*|synchronize|query)\(")
    assert len(call.findall(SOURCE)) == sum(bool(call.search(line)) for line, *_ in WAITS)
