"""Replaced calls in a loader: where they apply, what they leave alone, and their audits."""

import concurrent.futures
import functools
import pickle
import re
import types
import warnings

import pytest
import torch
from PIL import Image, ImageFilter
from torch import tensor
from torch.utils.data import ConcatDataset, DataLoader
from torchvision import transforms
from torchvision.transforms import functional

from shim import native
from shim.calls import trials
from tests.calls.support import outcome
from tests.fastpaths.images.support import picture
from tests.support import Calls, Stream, assert_same, flat, make, run_script

RECIPE = transforms.Compose(
    [
        transforms.RandomResizedCrop(64),
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.25] * 3),
    ]
)


def two_views(index):
    image = picture(150, 200, seed=index).filter(ImageFilter.GaussianBlur(1 + index % 2))
    return {"left": RECIPE(image), "right": RECIPE(image), "name": f"image {index}"}


def tokens(index):
    return torch.tensor([int(digit) for digit in f"{index:0900}"])


def untraceable_list(index):
    return [int(digit) for digit in f"{index:0900}"]


def to_tensor(rows):
    return torch.tensor(rows)


def replaced_in(loader):
    return set(loader.stats.profile.notes.get("faster calls", "").split(", ")) - {""}


def assert_equal_to_torchs(dataset, options=None, **arguments):
    loader = make(dataset, 4, options=options, **arguments)
    assert outcome(lambda: list(loader)) == outcome(
        lambda: list(DataLoader(dataset, 4, **arguments))
    )
    assert "an audit found" not in loader.stats.path
    return replaced_in(loader)


@pytest.mark.parametrize("method", [None, "fork", "forkserver", "spawn"])
def test_calls_are_replaced_inline_and_under_every_start_method(method):
    workers = {"num_workers": 1, "multiprocessing_context": method} if method else {}
    dataset = ConcatDataset([Calls(8, two_views)] * 2)
    # A spawned worker has a real clock, which may drop any one replacement on a busy machine.
    assert assert_equal_to_torchs(dataset, **workers) & {"Compose", "ColorJitter", "Image.filter"}


@pytest.mark.usefixtures("always_quicker")
class TestWithEveryReplacementKept:
    @pytest.mark.fork
    @pytest.mark.parametrize("workers", [0, 2])
    def test_calls_are_replaced_in_a_stream_and_in_a_collate_fn(self, workers):
        assert "tensor" in assert_equal_to_torchs(Stream(30, tokens), num_workers=workers)
        for dataset in (Calls(30, untraceable_list), Stream(30, untraceable_list)):
            arguments = {"collate_fn": to_tensor, "num_workers": workers}
            assert "tensor" in assert_equal_to_torchs(dataset, **arguments)

    def test_calls_are_replaced_under_threads_and_no_draw_is_repeated(self):
        assert "tensor" in assert_equal_to_torchs(Calls(30, tokens), {"threads": 3})
        image = picture(150, 200)
        loader = make(Calls(64, lambda index: RECIPE(image)), 16, options={"threads": 4})
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert len(torch.cat(list(loader)).unique(dim=0)) == 64
        assert "Image.resize" in replaced_in(loader)

    def test_a_seed_gives_the_same_batches_with_and_without_them(self):
        options = [{"seed": 0, "fast_paths": each} for each in (True, False)]
        ours, plain = (make(Calls(16, two_views), 4, options=each) for each in options)
        assert_same(list(ours), list(plain))
        assert "Compose" in replaced_in(ours)
        assert not replaced_in(plain)

    def test_nothing_is_rebound_between_batches(self):
        owners = Image.Image, transforms.Compose, transforms.ColorJitter
        before = [dict(vars(owner)) for owner in owners]
        for _ in make(Calls(16, two_views), 4):
            assert [dict(vars(owner)) for owner in owners] == before
            assert type(torch) is type(functional) is types.ModuleType

    def test_after_its_first_batches_only_what_the_dataset_calls_is_rebound(self):
        def row(index):
            return tokens(index), type(functional) is not types.ModuleType

        looked = [bool(is_rebound) for _, is_rebound in make(Calls(130, row))]
        assert looked == [True] * 64 + [False] * 63 + [True, False, False]

    def test_a_dataset_that_holds_imports_or_pickles_a_function_has_the_original(self):
        kept = []

        def row(index):
            from torchvision.transforms.functional import to_tensor

            kept.extend([torch.tensor, to_tensor, pickle.loads(pickle.dumps(to_tensor))])
            return tensor([index]), torch.tensor([index]), to_tensor(picture())

        assert_equal_to_torchs(Calls(4, row))
        assert set(map(id, kept)) == {id(tensor), id(functional.to_tensor)}

    @pytest.mark.parametrize(("position", "since"), [(0, None), (30, 25)])
    def test_a_fault_ends_every_replacement_and_its_batches_are_named(
        self, monkeypatch, position, since
    ):
        pack_list = native.kernels.pack_list

        def faulty(data, *arguments):
            is_late = int("".join(map(str, data))) >= 2 * position
            pack_list([9] * len(data) if is_late else data, *arguments)

        monkeypatch.setattr(native.kernels, "pack_list", faulty)
        loader = make(Calls(200, tokens), 2)
        right = list(DataLoader(loader.dataset, 2))
        with pytest.warns(UserWarning, match="replacement of tensor") as caught:
            wrong = [n for n, batch in enumerate(loader) if not batch.equal(right[n])]
        message = str(caught[0].message)
        if since is None:
            assert (wrong, "No result of it had been used" in message) == ([], True)
        else:
            assert re.findall(r"batch (\d+)", message) == ["51", str(since)]
            assert wrong == list(range(position, 51))
        assert_same(list(loader), right)

    def test_a_fault_that_begins_with_a_later_epoch_reaches_no_batch(self, monkeypatch):
        loader = make(Calls(8, tokens), 2)
        right = list(loader)
        pack_list = native.kernels.pack_list
        monkeypatch.setattr(
            native.kernels, "pack_list", lambda _, *rest: pack_list([9] * 900, *rest)
        )
        with pytest.warns(UserWarning, match="replacement of tensor"):
            assert_same(list(loader), right)

    def test_a_replacement_that_raises_costs_no_batch(self, monkeypatch):
        loader = make(Calls(8, tokens), 2)
        right = list(loader)
        monkeypatch.setattr(native.kernels, "pack_list", None)
        assert_same(list(loader), right)

    def test_draws_in_another_thread_are_not_taken_for_a_fault(self):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            is_done = []
            drawing = pool.submit(lambda: [torch.rand(1) for _ in iter(is_done.__len__, 1)])
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("error")
                    assert len(list(make(Calls(12, two_views), 4))) == 3
            finally:
                is_done.append(True)
            assert drawing.result()


class Clock:
    """It moves only when one of the two ways runs."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        self.runs = {"ours": 0, "theirs": 0}
        monkeypatch.setattr(trials, "perf_counter", lambda: self.now)

    def use(self, tally, ours, theirs, count):
        for _ in range(count):
            ways = (
                functools.partial(self._run, *way) for way in [("ours", ours), ("theirs", theirs)]
            )
            tally.run("kind", *ways)

    def _run(self, name, seconds):
        self.now += seconds
        self.runs[name] += 1
        return torch.ones(1)


def test_a_quicker_replacement_is_kept_and_its_audits_cost_under_two_percent(monkeypatch):
    clock = Clock(monkeypatch)
    clock.use(trials.Tally(), 0.001, 0.004, 10_000)
    assert clock.runs["theirs"] > 10
    assert clock.now < 1.02 * 10_000 * 0.001


def test_a_replacement_that_is_or_becomes_slower_is_dropped(monkeypatch):
    clock = Clock(monkeypatch)
    clock.use(trials.Tally(), 0.002, 0.001, 1000)
    assert clock.runs["ours"] < 10
    clock.use(tally := trials.Tally(), 0.001, 0.002, 1000)
    clock.use(tally, 0.003, 0.002, 2000)
    assert tally.trials["kind"].is_dropped


def test_a_call_that_is_only_ever_declined_is_no_longer_rebound():
    def row(index):
        for _ in range(200):
            torch.as_tensor(torch.default_generator.initial_seed() * 1j)
        return type(torch) is types.ModuleType

    loader = make(Calls(70, row), None)
    assert list(loader)[-5:] == [True] * 5
    assert not replaced_in(loader)


def test_a_pickled_loader_holds_no_replacement():
    loader = make(Calls(8, tokens), 2)
    right = list(loader)
    data = pickle.dumps(loader)
    assert b"shim.calls" not in data
    assert flat(pickle.loads(data)) == flat(right)


def test_compiled_and_scripted_code_works_in_the_loop_in_the_dataset_and_beside_it(tmp_path):
    source = """
    import concurrent.futures
    import torch, torch._dynamo.testing
    import shim

    def shifted(x):
        return torch.stack([x.T, x.T]) + torch.tensor([1.0, 2.0])

    def in_another_thread():
        counter = torch._dynamo.testing.CompileCounter()
        compiled = torch.compile(lambda x: shifted(x) * 1, backend=counter, fullgraph=True)
        return compiled, counter, compiled(ROW), torch.jit.script(shifted)(ROW)

    class Rows:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            if index == 2:
                self.beside = pool.submit(in_another_thread).result()
            inside = torch.jit.script(shifted)(ROW), in_dataset(ROW)
            return shifted(ROW), *inside, torch.tensor(list(range(900)))

    def with_a_break(x):
        torch._dynamo.graph_break()
        return shifted(x) + torch.tensor(x.tolist()).sum() * 0

    ROW = torch.rand(2, 2)
    right = shifted(ROW)
    pool = concurrent.futures.ThreadPoolExecutor(1)
    counter = torch._dynamo.testing.CompileCounter()
    step = torch.compile(shifted, backend=counter, fullgraph=True)
    in_dataset = torch.compile(with_a_break, backend="eager")
    loader = shim.DeviceDataLoader(Rows(), None, options=shim.Options(backend="cpu"))
    for *results, _ in loader:
        results += [step(ROW), torch.jit.script(shifted)(ROW)]
        assert all(each.equal(right) for each in results)
    compiled, other_counter, *results = loader.dataset.beside
    assert all(each.equal(right) for each in [*results, compiled(ROW)])
    print(counter.frame_count, other_counter.frame_count)
    """
    done = run_script(tmp_path, source)
    assert (done.stdout, "shim" in done.stderr) == ("1 1\n", False), done.stderr
