"""Signals to the whole job. Each script has a session of its own, and signals only that."""

import os
import signal
import time

import pytest

from tests.engines.process.test_lifetimes import started
from tests.support import Calls, eventually, flat, is_running, make


def finished(folder, source, method):
    with started(folder, source, method) as script:
        output, errors = script.communicate(timeout=150)
    assert (script.returncode, errors) == (0, "")
    return output.splitlines()


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_signals_that_the_script_handles_cost_no_batch_and_no_restart(tmp_path, method):
    source = """
        import signal, warnings

        def handler(number, frame):
            os.write(1, b"%d\\n" % (multiprocessing.parent_process() is None))

        signal.signal(signal.SIGTERM, handler)
        signal.signal(signal.SIGRTMIN, handler)

        def row(index):
            time.sleep(0.7 * (index == 30))  # Long enough for a check of the workers' health.
            return index

        if __name__ == "__main__":
            warnings.filterwarnings("ignore", "This DataLoader")
            workers = {"num_workers": 2 if METHOD == "spawn" else 5, "persistent_workers": True}
            workers |= {"multiprocessing_context": METHOD, "options": {"max_restarts": 0}}
            loader, rows = make(Calls(40, row), **workers), []
            # Python's resource tracker, which a fork does not need, dies of any other signal.
            late = signal.SIGUSR1 if METHOD == "fork" else signal.SIGINT
            for batch in loader:
                rows += batch.tolist()
                if len(rows) == 10:
                    pids = [child.pid for child in multiprocessing.active_children()]
                    signal.signal(late, handler)
                    for number in (signal.SIGTERM, late, *[signal.SIGRTMIN] * (METHOD == "fork")):
                        os.killpg(0, number)
            print(rows == flat(loader) == list(range(40)), loader.stats.restarts)
            loader.close()
            assert not any(map(is_running, pids))
    """
    *handled, result = finished(tmp_path, source, method)
    assert (handled, result) == (["1"] * (3 if method == "fork" else 2), "True 0")


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_worker_that_is_still_importing_the_script_lives_through_the_signal(tmp_path, method):
    source = """
        import signal

        if __name__ == "__main__":
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: None)
            workers = {"num_workers": 1, "multiprocessing_context": METHOD}
            print(flat(make(range(4), options={"max_restarts": 0}, **workers)))
        else:
            os.killpg(0, signal.SIGINT)
            os.killpg(0, signal.SIGTERM)
    """
    assert finished(tmp_path, source, method) == ["[0, 1, 2, 3]"]


def test_a_program_that_the_signal_ends_is_no_bad_sample(tmp_path):
    source = """
        import signal, subprocess

        def row(index):
            if index == 2 and not os.path.exists("signalled"):
                subprocess.run("touch signalled; kill -TERM 0; sleep 30", shell=True, check=True)
            return index

        signal.signal(signal.SIGTERM, lambda *_: None)
        print(flat(make(Calls(4, row), num_workers=1)))
    """
    assert finished(tmp_path, source, "fork") == ["[0, 1, 2, 3]"]


def test_ctrl_c_reaches_the_programs_and_forks_that_a_dataset_starts(tmp_path):
    source = """
        import signal, subprocess

        def row(index):
            pid = os.fork() if index % 2 else subprocess.Popen(["sleep", "100"]).pid
            if not pid:
                time.sleep(100)
            os.write(1, b"%d\\n" % pid)
            return os.waitpid(pid, 0)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        list(make(Calls(8, row), num_workers=2))
    """
    with started(tmp_path, source, "fork") as script:
        pids = [int(script.stdout.readline()) for _ in range(2)]
        time.sleep(0.3)
        os.killpg(script.pid, signal.SIGINT)
        assert eventually(lambda: not any(map(is_running, pids)))


def test_a_process_with_persistent_workers_can_end_without_closing_them(tmp_path):
    source = """
        def train():
            global loader
            loader = make(range(4), num_workers=1, persistent_workers=True)
            print(flat(loader), flush=True)

        process = multiprocessing.Process(target=train)
        process.start()
        process.join()
    """
    assert finished(tmp_path, source, "fork") == ["[0, 1, 2, 3]"]


@pytest.mark.fork
def test_a_datasets_own_timer_still_reaches_its_handler_in_a_worker():
    def give_up(number, frame):
        raise TimeoutError

    def row(index):
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
        while True:
            pass

    before = signal.signal(signal.SIGVTALRM, give_up)
    try:
        with pytest.raises(TimeoutError, match="index 0"):
            list(make(Calls(1, row), num_workers=1))
    finally:
        signal.signal(signal.SIGVTALRM, before)


@pytest.mark.timeout(0)  # pytest-timeout's own alarm would be the script's.
@pytest.mark.filterwarnings("ignore:The sample at index 1 was skipped")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.fork
def test_a_sample_that_the_datasets_own_alarm_gives_up_on_is_a_bad_sample(workers):
    def give_up(number, frame):
        raise TimeoutError

    def row(index):
        if index == 1:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            time.sleep(5)
        return index

    before = signal.signal(signal.SIGALRM, give_up)
    try:
        loader = make(Calls(3, row), num_workers=workers, options={"on_error": "skip"})
        assert flat(loader) == [0, 2]
        signal.setitimer(signal.ITIMER_REAL, 0.5)  # This one is the script's.
        with pytest.raises(TimeoutError):
            list(make(Calls(1, lambda index: time.sleep(5)), options={"on_error": "skip"}))
    finally:
        signal.signal(signal.SIGALRM, before)
