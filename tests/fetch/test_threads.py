"""The option `threads`. A barrier, and not a clock, shows that samples are loaded at once."""

import contextlib
import functools
import http.client
import http.server
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader

from shim.errors import LoaderTimeoutError
from tests.support import Calls, Noisy, Stream, assert_same, eventually, flat, make, run_script

THREADS = {"threads": 4}
AUTOCAST = functools.partial(torch.autocast, "cpu")


def ours():
    return {thread for thread in threading.enumerate() if thread.name == "shim"}


@contextlib.contextmanager
def server_that_answers_in_groups_of(size):
    barrier = threading.Barrier(size, timeout=60)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            barrier.wait()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.path[1:].encode())

        def log_message(self, *arguments):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = size

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.mark.parametrize("workers", [0, 2])
def test_threads_multiply_with_workers_and_keep_the_order(workers):
    def download(index):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", f"/{index}")
            return int(connection.getresponse().read())

    with server_that_answers_in_groups_of(4 * max(workers, 1)) as port:
        loader = make(Calls(32, download), 8, num_workers=workers, options=THREADS)
        assert flat(loader) == list(range(32))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_first_error_in_the_batchs_order_is_raised(workers):
    def row(index):
        time.sleep(0.05 * (index == 5))
        if index in (5, 6):
            raise (KeyError if index == 5 else ValueError)(index)
        return index

    batches = iter(make(Calls(12, row), 4, num_workers=workers, options=THREADS))
    assert next(batches).tolist() == [0, 1, 2, 3]
    with pytest.raises(KeyError, match="loading the sample at index 5"):
        next(batches)
    assert flat(batches) == [8, 9, 10, 11]
    loader = make(Calls(12, row), 4, num_workers=workers, options=THREADS | {"on_error": "skip"})
    with pytest.warns(match="index 5 was skipped"):
        assert flat(loader) == [0, 1, 2, 3, 4, 7, 8, 9, 10, 11]


def test_no_sample_is_loaded_once_the_caller_has_its_batch_or_error():
    running = set()

    def row(index):
        running.add(index)
        time.sleep(0.05 * (index % 8 > 0))
        running.remove(index)
        return 1 // (index != 8)

    next(batches := iter(make(Calls(24, row), 8, options=THREADS)))
    assert not running
    with pytest.raises(ZeroDivisionError):
        next(batches)
    time.sleep(0.01)
    assert not running


def test_a_timeout_names_the_stuck_sample():
    dataset = Calls(4, lambda index: time.sleep(999 * (index == 2)) or index)
    with pytest.raises(LoaderTimeoutError, match="loading the sample at index 2"):
        list(make(dataset, 4, num_workers=1, timeout=2, options=THREADS))


def test_ctrl_c_loses_no_batch_and_a_stuck_thread_does_not_hold_up_the_exit(tmp_path):
    source = """
        import os, signal, time
        from tests.support import Calls, flat, make

        signal.signal(signal.SIGINT, signal.default_int_handler)
        stuck = [1]

        def row(index):
            if index == 1 and stuck and stuck.pop():
                time.sleep(0.1)
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(999)
            return index

        batches = iter(make(Calls(6, row), 2, options={"threads": 2}))
        try:
            next(batches)
        except KeyboardInterrupt:
            print(flat(batches))
    """
    assert run_script(tmp_path, source).stdout == "[0, 1, 2, 3, 4, 5]\n"


def test_threads_last_for_the_epoch_and_no_longer():
    before, local, made = ours(), threading.local(), []

    def row(index):
        if not hasattr(local, "connection"):
            local.connection = made.append(index)
        return index

    loader = make(Calls(80, row), 8, options=THREADS)
    list(loader)
    assert len(made) <= 4
    next(iter(loader))
    assert eventually(lambda: ours() <= before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad, AUTOCAST])
def test_threads_have_the_callers_grad_mode(mode):
    dataset = Calls(
        4,
        lambda i: (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
        ),
    )
    with mode():
        assert_same(list(make(dataset, 4, options=THREADS)), list(DataLoader(dataset, 4)))


@pytest.mark.parametrize("workers", [0, 1])
def test_with_a_seed_draws_in_threads_get_a_warning(workers, recwarn):
    options = THREADS | {"seed": 0}
    list(make(Calls(16, lambda i: time.sleep(0) or i), 4, num_workers=workers, options=options))
    assert not recwarn
    with pytest.warns(match="the seed does not reproduce these batches"):
        list(make(Noisy(16), 4, num_workers=workers, options=options))


def test_threads_fill_the_cache(keeps_everything):
    loader = make(Calls(8, int), 4, options=THREADS | {"cache": True, "fast_paths": False})
    assert flat(loader) == flat(loader) == list(range(8))
    assert "cached samples: 8 hits of 16" in loader.report()


class InBulk(Calls):
    def __getitems__(self, indices):
        return indices


@pytest.mark.parametrize(
    ("dataset", "size", "why"),
    [
        (Stream(4), 2, "the dataset is iterable"),
        (Calls(4, int), None, "batch_size is None"),
        (InBulk(4, int), 2, "__getitems__ loads a batch in one call"),
        (torch.arange(4), 2, "the fast path opens no files"),
    ],
)
def test_where_they_cannot_apply_the_report_says_so(dataset, size, why):
    assert_same(
        list(loader := make(dataset, size, options=THREADS)), list(DataLoader(dataset, size))
    )
    assert f"threads: it does not apply, since {why}" in loader.report()
