"""num_workers="auto". The tuner is fed made-up timings, not this machine's."""

import functools
import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

from shim.engines.auto import source
from shim.engines.auto.tuner import Tuner
from shim.engines.process.handle import WorkerProcess
from shim.fetch import base as fetch_base
from shim.memory import limits
from tests.support import Calls, Noisy, Stream, assert_same, flat, make

AUTO = {"num_workers": "auto"}


def simulate(tuner, away, work, handover=1e-4, seconds=60, idle=0.0, parallel=99):
    """Return the share of the time that each count was in use, on 8 CPUs."""
    spent = {}
    while sum(spent.values()) < seconds:
        count = tuner.count
        pace = away + work
        if count:
            pace = max(away + handover, work / min(count, parallel), (work - idle) / 8)
        spent[count] = spent.get(count, 0) + pace
        tuner.note(away, pace - away, work, idle)
    return {count: part / seconds for count, part in spent.items()}


@pytest.mark.parametrize("callers", [0, 3, 64])
@pytest.mark.parametrize(
    ("costs", "best"),
    [
        ({"away": 0.1, "work": 0.001}, 0),
        ({"away": 0.1, "work": 0.05}, 1),
        ({"away": 0.01, "work": 0.033}, 4),
        ({"away": 0.001, "work": 0.1}, 8),
        ({"away": 1e-3, "work": 1e-3, "handover": 5e-3}, 0),
    ],
)
def test_the_tuner_settles_on_the_fewest_workers_that_keep_up(callers, costs, best):
    assert simulate(Tuner(callers, 0, cpus=8), **costs, seconds=200)[best] > 0.9


@pytest.fixture
def memory(monkeypatch):
    free = [1 << 40]
    monkeypatch.setattr(limits, "available_bytes", lambda: free[0])
    monkeypatch.setattr(limits, "private_bytes", lambda: 1 << 30)
    return free


def usual(shares):
    return max(shares, key=shares.get)


@pytest.mark.parametrize("callers", [0, 2, 16])
def test_samples_that_wait_get_more_workers_than_cpus_within_memory(memory, callers):
    costs = {"away": 0.001, "work": 0.2, "idle": 0.199}
    assert usual(simulate(Tuner(callers, 0, cpus=8), **costs)) == 64
    memory[0] = 40 << 30
    assert usual(simulate(Tuner(callers, 0, cpus=8), **costs)) == 16
    assert usual(simulate(Tuner(callers, 0, cpus=8), away=0.001, work=0.2, idle=0.1)) == 16


@pytest.mark.parametrize("callers", [16, 100])
def test_the_callers_count_is_kept_if_no_other_is_quicker(memory, callers):
    memory[0] = 1 << 30
    # Where the system does not show waiting, it looks like computing.
    tuner, note = Tuner(callers, 0, cpus=8), Tuner.note
    tuner.note = lambda *timings: note(tuner, *timings[:3])
    assert simulate(tuner, away=0.001, work=1, idle=1)[callers] > 0.9


@pytest.mark.parametrize(("free", "callers", "most"), [(130, 0, 16), (20, 0, 2), (0, 3, 3)])
def test_workers_leave_half_of_the_free_descriptors(memory, monkeypatch, free, callers, most):
    tuner = Tuner(callers, 0, cpus=8)
    monkeypatch.setattr(limits, "descriptors_left", lambda: free - 4 * tuner.count)
    assert max(simulate(tuner, away=0.001, work=0.2, idle=0.199)) == most


def test_storage_that_more_workers_cannot_speed_up_does_not_keep_them(memory):
    shares = simulate(Tuner(4, 0, cpus=8), away=0.001, work=0.2, idle=0.2, parallel=4, seconds=600)
    assert usual(shares) <= 5


def test_the_tuner_follows_a_loop_that_changes_pace():
    tuner = Tuner(0, 0, cpus=8)
    simulate(tuner, away=0.001, work=0.02)
    assert simulate(tuner, away=0.1, work=0.02)[1] > 0.9


def test_a_slow_first_step_does_not_keep_workers_that_are_slower_than_none(monkeypatch):
    monkeypatch.setattr(limits, "private_bytes", lambda: 0)
    tuner, counts = Tuner(0, 0, cpus=2), []
    tuner.note(0.02, 0.001, 0.001)
    for _ in range(40):
        tuner.note(0.001, 0.001, 0.001)
    for _ in range(60_000):
        counts.append(tuner.count)
        waited, work = (0.0013, 0.0018) if tuner.count else (0.001, 0.001)
        tuner.note(0.0001, waited, work)
    assert max(counts[:100]) > 0
    assert counts.count(0) > 0.8 * len(counts)


def test_short_epochs_are_not_worth_starting_workers_for():
    tuner = Tuner(2, 0, cpus=8)
    tuner.batches_to_a_start = 5
    assert simulate(tuner, away=0.001, work=0.002)[0] > 0.9


@pytest.mark.parametrize(("gigabytes", "best"), [(0, 2), (8, 0)])
def test_a_larger_process_needs_more_to_gain_from_fresh_workers(monkeypatch, gigabytes, best):
    monkeypatch.setattr(limits, "private_bytes", lambda: gigabytes << 30)
    tuner = Tuner(0, 0, cpus=2)
    tuner.batches_to_a_start = 400
    assert simulate(tuner, away=0.0001, work=0.002)[best] > 0.9


@pytest.mark.parametrize(
    ("files", "ranks", "expected"),
    [
        ({}, "1", 12),
        ({}, "4", 3),
        ({}, "16", 1),
        ({"a/b/cpu.max": "max 100000", "a/cpu.max": "450000 100000"}, "2", 2),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "9999"}, "", 5),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "9999"}, "", 12),
    ],
)
def test_cpus_are_bounded_by_affinity_quota_and_ranks(
    tmp_path, monkeypatch, files, ranks, expected
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "3:cpu,cpuacct:/\n0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(12)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert limits.cpus(tmp_path) == expected


@pytest.mark.parametrize(
    ("mask", "variables", "expected"),
    [
        (8, {"SLURM_NTASKS_PER_NODE": "8", "SLURM_CPUS_PER_TASK": "8"}, 8),
        (64, {"SLURM_NTASKS_PER_NODE": "8", "SLURM_CPUS_PER_TASK": "8"}, 8),
        (8, {"SLURM_NTASKS_PER_NODE": "8"}, 8),
        (16, {"SLURM_NTASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "16"}, 4),
        # One task, in which torchrun starts the ranks.
        (
            32,
            {"SLURM_NTASKS_PER_NODE": "1", "SLURM_CPUS_PER_TASK": "32", "LOCAL_WORLD_SIZE": "4"},
            8,
        ),
    ],
)
def test_a_mask_that_slurm_made_for_this_task_is_not_divided(
    tmp_path, monkeypatch, mask, variables, expected
):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(mask)))
    monkeypatch.setattr(os, "environ", variables)
    assert limits.cpus(tmp_path) == expected


@pytest.mark.parametrize(
    ("gpus", "variables", "expected"),
    [
        (8, {"LOCAL_RANK": "0", "WORLD_SIZE": "4"}, 4),
        (8, {"LOCAL_RANK": "0", "WORLD_SIZE": "32"}, 8),
        (0, {"LOCAL_RANK": "0", "WORLD_SIZE": "4"}, 4),
        (1, {"LOCAL_RANK": "3", "WORLD_SIZE": "4"}, 4),
        (8, {"LOCAL_RANK": "0", "WORLD_SIZE": "4", "SLURM_NTASKS_PER_NODE": "1"}, 4),
        (0, {"LOCAL_RANK": "0", "WORLD_SIZE": "32", "SLURM_NTASKS_PER_NODE": "2"}, 2),
        (8, {"WORLD_SIZE": "32"}, 1),
    ],
)
def test_ranks_are_counted_under_a_launcher_that_gives_no_local_count(
    monkeypatch, gpus, variables, expected
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(os, "environ", variables)
    assert limits.local_ranks() == expected


@pytest.mark.parametrize("persistent", [False, True])
def test_with_a_seed_no_change_of_count_changes_a_batch(restless, persistent):
    arguments = {"num_workers": int(persistent), "persistent_workers": persistent}
    loader, paths = make(Noisy(61), 2, True, options=AUTO | {"seed": 0}, **arguments), set()
    fixed = make(Noisy(61), 2, True, options={"seed": 0})
    for _ in range(3):
        for got, expected in zip(loader, fixed, strict=True):
            assert_same(got, expected)
            assert loader.state_dict() == fixed.state_dict()
            paths.add(loader.stats.path.partition(",")[0])
    assert paths == {"inline (auto)", "1 worker (auto)", "2 workers (auto)"}


def test_each_row_is_loaded_once_and_no_draw_repeats(restless, tmp_path):
    def row(index):
        with (tmp_path / "calls").open("a") as file:
            print(index, file=file)
        return torch.rand((), dtype=torch.float64)

    assert len(set(flat(make(Calls(80, row), 2, options=AUTO)))) == 80
    assert sorted(map(int, (tmp_path / "calls").read_text().split())) == list(range(80))


GLOBAL_RNG = np.random.default_rng(0)


@pytest.mark.parametrize("options", [{}, {"seed": 0}])
@pytest.mark.filterwarnings("ignore:The seed does not reach")
def test_workers_that_were_not_asked_for_repeat_no_generators_draws(restless, options):
    enclosed = random.Random(0)
    dataset = Calls(30, lambda i: [dataset.rng.random(), enclosed.random(), GLOBAL_RNG.random()])
    dataset.rng = np.random.default_rng(1)
    loader = make(dataset, None, options=AUTO | options)
    assert len({draw for _ in range(3) for row in loader for draw in row}) == 270


def test_workers_that_were_not_asked_for_are_given_up_if_they_hang(restless, monkeypatch):
    monkeypatch.setattr(source, "_PATIENCE_SECONDS", 0.2)
    dataset = Calls(20, lambda index: time.sleep(999 * bool(get_worker_info())) or index)
    loader = make(dataset, options=AUTO)
    with pytest.warns(UserWarning, match="were stuck, so the loader is back at num_workers=0"):
        assert flat(loader) == list(range(20))
    assert "LoaderTimeoutError in a worker" in loader.stats.path


def test_slow_samples_get_workers(monkeypatch):
    """On this clock a step of the loop takes 20 ms. So does each batch, where it is made."""
    now = [0.0]

    def row(index):
        now[0] += 0.01
        return os.getpid()

    monkeypatch.setattr(limits, "cpus", lambda: 2)
    for module in (source, fetch_base):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    pids = []
    for batch in make(Calls(200, row), 2, options=AUTO):
        now[0] += 0.02
        pids += batch.tolist()
    assert pids[0] == os.getpid() != pids[-1]


def only_in(worker, index):
    # pytest would rewrite an assert statement into calls that are not known to work in a fork.
    if (get_worker_info() is not None) != worker:
        raise AssertionError
    return index


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_that_only_works_the_callers_way_stays_there(restless, workers, on_error):
    dataset = Calls(40, functools.partial(only_in, bool(workers)))
    loader = make(dataset, 2, num_workers=workers, options=AUTO | {"on_error": on_error})
    assert flat(loader) == flat(loader) == list(range(40))
    assert f"(auto: AssertionError {'inline' if workers else 'in a worker'})" in loader.stats.path


def test_a_dataset_that_fails_with_more_workers_goes_back_to_the_callers_count(restless):
    dataset = Calls(40, lambda index: index // (get_worker_info().num_workers == 1))
    loader = make(dataset, 2, num_workers=1, options=AUTO)
    assert flat(loader) == flat(loader) == list(range(40))
    assert "ZeroDivisionError with 2 workers" in loader.stats.path


class OwnSampler(list):
    """Workers start before a sampler that we do not know is read."""

    def __iter__(self):
        yield from self[:]


@pytest.mark.parametrize("sampler", [None, OwnSampler(range(40))])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_worker_that_cannot_be_started_is_done_without(restless, monkeypatch, workers, sampler):
    def start(context, config, index, *rest):
        if index >= workers:
            raise BlockingIOError("Resource temporarily unavailable")
        return WorkerProcess(context, config, index, *rest)

    monkeypatch.setattr("shim.engines.process.workers.WorkerProcess", start)
    loader = make(range(40), 2, sampler=sampler, num_workers=workers, options=AUTO)
    assert flat(loader) == flat(loader) == list(range(40))
    assert "BlockingIOError" in loader.stats.path


def test_a_bad_sample_is_raised_once_and_workers_go_on(restless):
    loader, seen = make(Calls(40, lambda i: 1 // (i != 4) * i), options=AUTO), []
    batches = iter(loader)
    for _ in range(40):
        try:
            seen += next(batches).tolist()
        except ZeroDivisionError:
            seen.append(None)
    assert seen == [None if index == 4 else index for index in range(40)]
    assert "(auto)" in loader.stats.path


def test_a_samplers_error_is_not_lost_when_the_count_changes(restless):
    def sampler():
        yield from range(5)
        raise KeyError("the sampler's")

    seen = []
    dataset = Calls(9, functools.partial(only_in, False))
    with pytest.raises(KeyError, match="the sampler's"):
        seen.extend(batch.item() for batch in make(dataset, sampler=sampler(), options=AUTO))
    assert seen == list(range(5))


def test_workers_do_not_share_an_open_files_offset(restless, tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(200)))
    with (tmp_path / "rows").open("rb", buffering=0) as file:

        def row(index):
            file.seek(index)
            time.sleep(0.001)
            return file.read(1)[0]

        assert flat(make(Calls(200, row), 4, options=AUTO)) == list(range(200))


@pytest.mark.parametrize(
    ("arguments", "options"),
    [({"timeout": 60}, {}), ({"worker_init_fn": int}, {}), ({}, {"mode": "async"})],
)
def test_what_needs_a_worker_keeps_one(restless, arguments, options):
    dataset = Calls(30, lambda index: os.getpid())
    assert os.getpid() not in flat(
        make(dataset, num_workers=1, options=AUTO | options, **arguments)
    )


def test_a_stream_keeps_the_callers_count():
    loader = make(Stream(9), 2, num_workers=3, options=AUTO)
    assert flat(loader) == flat(make(Stream(9), 2, num_workers=3))
    assert loader.stats.path.startswith("3 workers, general")
