"""Nothing is left behind: no process, thread, descriptor, mapping, file or noise."""

import contextlib
import gc
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest
import torch

from shim.engines.process.handle import WorkerProcess
from shim.memory.arena import Arena
from tests.support import (
    START_METHODS,
    Calls,
    Filled,
    eventually,
    flat,
    holds,
    is_running,
    make,
    run_script,
    script_environment,
)

PRELUDE = """
import multiprocessing, os, sys, time, torch
from tests.support import *
multiprocessing.set_forkserver_preload(["tests.support"])
"""
each_method = pytest.mark.parametrize("method", START_METHODS)


def program(source, method):
    default = "multiprocessing.set_start_method('fork')" * (method == "fork")
    return f"{PRELUDE}\nMETHOD = {method!r}\n{default}\n{textwrap.dedent(source)}"


@contextlib.contextmanager
def started(folder, source, method):
    (folder / "script.py").write_text(program(source, method))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=folder,
        env=script_environment(TMPDIR=str(folder)),
        start_new_session=True,
        **pipes,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@each_method
def test_workers_die_with_a_killed_parent_whatever_they_are_doing(tmp_path, method):
    source = """
        import signal

        def row(index):
            if index == 3:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                sum(range(10**14))  # Never gives up the GIL.
            if index == 4:
                time.sleep(1000)
            return os.getpid(), "text" * 100_000

        if __name__ == "__main__":
            loader = make(Calls(99, row), None, num_workers=3, multiprocessing_context=METHOD)
            batches = iter(loader)
            pids = [next(batches)[0] for _ in range(3)]
            if os.fork():  # A child that lives on must not keep the workers alive.
                print(*pids, flush=True)
            time.sleep(1000)
    """
    with started(tmp_path, source, method) as parent:
        pids = list(map(int, parent.stdout.readline().split()))
        assert len(pids) == 3
        time.sleep(0.3)
        named = [m.path for pid in pids for m in psutil.Process(pid).memory_maps()]
        parent.kill()
        assert eventually(lambda: not any(map(is_running, pids)), seconds=2)
    assert [path for path in named if path.startswith("/dev/shm")] == []


@each_method
def test_ctrl_c_gives_one_traceback_and_the_loader_works_again(tmp_path, method):
    source = """
        import signal, traceback

        def row(index):
            while index == 4 and not os.path.exists("go"):
                time.sleep(0.01)
            return index

        if __name__ == "__main__":
            # A background job inherits an ignored SIGINT.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            workers = {"num_workers": 2, "multiprocessing_context": METHOD}
            loader = make(Calls(8, row), persistent_workers=True, **workers)
            for resumes in (True, False):
                batches, seen = iter(loader), []
                try:
                    seen += flat(next(batches) for _ in range(4))
                    print("waiting", flush=True)
                    next(batches)
                except KeyboardInterrupt:
                    traceback.print_exc()
                open("go", "w").close()
                print(seen + flat(batches) if resumes else flat(loader), flush=True)
                os.remove("go")
    """
    with started(tmp_path, source, method) as parent:
        for _ in range(2):
            assert parent.stdout.readline() == "waiting\n"
            time.sleep(0.5)
            os.killpg(parent.pid, signal.SIGINT)
            assert parent.stdout.readline() == f"{list(range(8))}\n"
        errors = parent.stderr.read()
    assert (errors.count("Traceback"), errors.count("KeyboardInterrupt")) == (2, 2)


def test_an_interrupt_during_the_check_of_the_workers_health_loses_nothing(tmp_path, monkeypatch):
    def row(index):
        assert index < 2 or eventually((tmp_path / "go").exists)
        return index

    def interrupted(process):
        monkeypatch.undo()
        raise KeyboardInterrupt

    batches = iter(make(Calls(4, row), num_workers=1))
    seen = [next(batches), next(batches)]
    monkeypatch.setattr(WorkerProcess, "is_alive", interrupted)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    (tmp_path / "go").touch()
    assert flat([*seen, *batches]) == [0, 1, 2, 3]


def test_the_loader_works_again_after_an_interrupt_at_any_moment():
    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    loader = make(Filled(400, 5000), 4, num_workers=2, persistent_workers=True)
    previous, armed = signal.signal(signal.SIGPROF, interrupt), False
    gc.disable()  # Hypothesis times collections in a callback, which would swallow the interrupt.
    try:
        for step in range(30):
            batches, seen = iter(loader), 0
            next(batches)
            with contextlib.suppress(KeyboardInterrupt):
                armed = True
                signal.setitimer(signal.ITIMER_PROF, 0.0002 * (step + 1))
                while seen < 90:
                    seen += 1
                    next(batches)
                armed = False
            armed = False
            assert holds(torch.cat(list(loader)), range(400))
    finally:
        gc.enable()
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def test_an_interrupted_inline_batch_is_made_again():
    interrupts = [KeyboardInterrupt()]

    def row(index):
        if index == 3 and interrupts:
            raise interrupts.pop()
        return index

    batches = iter(make(Calls(6, row), 2))
    first = next(batches)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert flat([first, *batches]) == list(range(6))


@each_method
def test_a_thousand_kept_batches_fit_in_256_descriptors(tmp_path, method):
    source = """
        import resource

        if __name__ == "__main__":
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
            dataset = torch.utils.data.StackDataset(Filled(500, 5000), Filled(500, 5000))
            loader = make(dataset, 2, num_workers=2, multiprocessing_context=METHOD)
            kept = []
            for epoch in range(4):
                kept += loader
                maps = open("/proc/self/maps").read().count("memfd:")
                print(len(os.listdir("/proc/self/fd")), maps)
            assert all(holds(torch.cat(part), [*range(500)] * 4) for part in zip(*kept))
    """
    counts = run_script(tmp_path, program(source, method)).stdout.splitlines()
    assert counts[-1] == counts[1]


@each_method
def test_a_tiny_dev_shm_is_no_obstacle(tmp_path, method):
    mount = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=16m none /dev/shm && exec "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"]).returncode:
        pytest.skip("this system allows no private mounts")
    source = """
        def collate(rows):
            return torch.utils.data.default_collate(rows) + 0

        if __name__ == "__main__":
            for collate_fn in (None, collate):
                workers = {"num_workers": 2, "multiprocessing_context": METHOD}
                loader = make(Filled(24, 2_000_000), 4, collate_fn=collate_fn, **workers)
                print(holds(torch.cat(list(loader)), range(24)))
    """
    (tmp_path / "script.py").write_text(program(source, method))
    command = [*mount, sys.executable, tmp_path / "script.py"]
    assert subprocess.check_output(command, env=script_environment()).split() == [b"True"] * 2


@each_method
@pytest.mark.parametrize("blocks", [0, 1, 3])
def test_when_no_more_memory_can_be_reserved_the_epoch_is_still_whole(method, blocks, monkeypatch):
    reserve = Arena.reserve

    def scarce(arena, offset, size):
        return offset + size <= (blocks + 0.5) * 900_000 and reserve(arena, offset, size)

    monkeypatch.setattr(Arena, "reserve", scarce)
    loader = make(Filled(80, 50_000), 4, num_workers=3, multiprocessing_context=method)
    assert holds(torch.cat(list(loader)), range(80))


def in_use():
    process = psutil.Process()
    pools = [each.rss for each in process.memory_maps() if "dataloader-shim" in each.path]
    counts = len(multiprocessing.active_children()), threading.active_count(), process.num_fds()
    return counts, sum(pools)


@pytest.mark.parametrize(
    ("method", "persistent", "loops"),
    [
        ("fork", True, 200),
        ("fork", False, 50),
        ("forkserver", True, 200),
        ("forkserver", False, 10),
    ],
)
def test_breaking_again_and_again_leaks_nothing_and_shows_no_stale_batch(method, persistent, loops):
    def build():
        workers = {"persistent_workers": persistent, "multiprocessing_context": method}
        return make(Filled(64, 20_000), 4, num_workers=2, **workers)

    list(build())  # The fork server keeps descriptors of its own.
    gc.collect()
    before, loader = in_use(), build()
    for loop in range(loops):
        for step, batch in enumerate(loader):
            assert holds(batch, range(4 * step, 4 * step + 4))
            if step == loop % 3:
                break
        if loop == 5:
            counts = in_use()[0]
    assert in_use()[0][:2] == counts[:2]
    assert in_use()[0][2] <= counts[2] + 4
    assert in_use()[1] < 16 * 330_000
    del loader, batch
    assert in_use() == before


@each_method
def test_exit_is_silent_and_forks_leave_the_workers_alone(tmp_path, method):
    source = """
        def row(index):
            time.sleep(1000 * (index == 90))
            return index, os.getpid(), torch.zeros(9000)

        if __name__ == "__main__":
            workers = {"num_workers": 2, "multiprocessing_context": METHOD}
            loader = make(Calls(20, row), persistent_workers=True, **workers)
            batches = iter(loader)
            seen = [next(batches)]
            if os.fork() == 0:
                try:
                    next(batches)
                except RuntimeError as error:
                    print(error)
                loader.close()
                del batches
                loader.multiprocessing_context = "fork"
                print(len(list(loader)))
                sys.exit()
            os.wait()
            list(torch.utils.data.DataLoader(range(4), num_workers=1))
            list(make(range(4), num_workers=1))
            seen += batches
            print(flat(part[0] for part in seen) == list(range(20)), loader.stats.restarts)
            stuck = iter(make(Calls(99, row), sampler=[0, 90, 90], **workers))
            print(*{int(part[1]) for part in [*seen, next(stuck)]})
    """
    done = run_script(tmp_path, program(source, method), is_cold=method == "fork")
    *lines, pids = done.stdout.splitlines()
    assert lines == ["An iterator cannot be used across a fork. Start a new loop.", "20", "True 0"]
    assert done.stderr == ""
    assert not any(is_running(int(pid)) for pid in pids.split())


def test_a_batch_kept_from_each_of_many_loaders_holds_no_descriptor():
    gc.collect()
    before = psutil.Process().num_fds()
    kept = [next(iter(make(Filled(8, 10_000), 4, num_workers=1))) for _ in range(10)]
    assert psutil.Process().num_fds() <= before
    assert all(holds(batch, range(4)) for batch in kept)


def test_exit_is_silent_when_an_iterator_outlives_the_modules(tmp_path):
    source = """
        batches = iter(make(Calls(20, lambda index: torch.zeros(9000)), num_workers=1))
        batch = next(batches)
        list(make(range(4), num_workers=1))  # A fork, which puts a guard on that batch.
        del batch
        steps = iter(shim.DataExecutor(make(range(4))))
        next(steps)
        # At exit, Python empties the modules that are still held, the newest first.
        time.kept = batches, steps, list(sys.modules.values())
    """
    assert run_script(tmp_path, program(source, "fork")).stderr == ""
