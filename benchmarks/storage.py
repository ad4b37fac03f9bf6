"""Slow storage: a sleep, a loopback HTTP server, and files that are slow to open."""

import functools
import http.client
import http.server
import multiprocessing
import sys
import time
from typing import Any

import torch
from torch.utils.data import Dataset

from benchmarks import images
from benchmarks.workloads import Workload

NAMES = ("remote", "remote-http", "folder-slow")
_DELAY, _FILE_DELAY, _THREADS = 0.02, 0.005, 32
_BODY = bytes(16 << 10)
# torch's only way to hide a wait is more workers than there are CPUs.
_MANY_WORKERS = (8, 32)


class Remote(Dataset[Any]):
    def __init__(self, length: int, delay: float = _DELAY) -> None:
        self._length, self._delay = length, delay

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        time.sleep(self._delay)
        return torch.full((1024,), float(index)), index


class OverHttp(Remote):
    def __init__(self, length: int, port: int) -> None:
        super().__init__(length)
        self._port = port

    def __getitem__(self, index: int) -> Any:
        connection = http.client.HTTPConnection("127.0.0.1", self._port)
        connection.request("GET", f"/{index}")
        data = bytearray(connection.getresponse().read())
        connection.close()
        return torch.frombuffer(data, dtype=torch.uint8), index


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        time.sleep(_DELAY)
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + _BODY)


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Workers are ended in the middle of their requests."""


@functools.cache
def _port() -> int:
    with _Server(("127.0.0.1", 0), _Handler) as server:
        multiprocessing.get_context("fork").Process(
            target=server.serve_forever, daemon=True
        ).start()
        return server.server_port


@functools.cache
def _slow_down_opens() -> None:
    """As on a network file system. It applies to paths that go through `/./`."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str) and arguments[0].startswith("/./"):
            time.sleep(_FILE_DELAY)

    sys.addaudithook(hook)


def build(name: str, tiny: bool, device: torch.device) -> Workload:
    more = () if tiny else _MANY_WORKERS
    if name == "folder-slow":
        _slow_down_opens()
        folder: Any = (workload := images.build("folder", tiny, device)).dataset
        folder.samples = [(f"/.{path}", label) for path, label in folder.samples]
        return Workload(folder, workload.batch_size, is_random=True, more_workers=more[:1])
    length = 16 if tiny else 1_000_000
    dataset = Remote(length) if name == "remote" else OverHttp(length, _port())
    options = {"threads": _THREADS}
    return Workload(dataset, 2 if tiny else 32, options=options, more_workers=more)
