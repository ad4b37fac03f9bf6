"""Running a script in a fork of an interpreter that has imported torch, which saves seconds.

The fork has not imported shim, and it ends as any program does, with its exit handlers.
"""

import atexit
import functools
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path


@functools.cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # The fork gets its own first entry of sys.path, so the server must not have one.
    server = subprocess.Popen([sys.executable, "-P", __file__], **pipes)
    atexit.register(server.communicate)
    return server


def run(arguments, folder, environment):
    """Do as `subprocess.run` of Python would, for a script or for `-m` and a module."""
    server = _server()
    with tempfile.TemporaryDirectory() as output:
        request = [list(map(str, arguments)), str(folder), dict(environment), output]
        print(json.dumps(request), file=server.stdin, flush=True)
        pid = int(server.stdout.readline())
        try:
            code = int(server.stdout.readline())
        except BaseException:  # The test has run out of time.
            os.kill(pid, signal.SIGKILL)
            server.stdout.readline()
            raise
        texts = [Path(output, name).read_text() for name in ("stdout", "stderr")]
    return subprocess.CompletedProcess(arguments, code, *texts)


def _serve():
    """Fork for each request. Return the request in the fork, and None when there are no more."""
    for line in sys.stdin:
        pid = os.fork()
        if pid == 0:
            return json.loads(line)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    return None


def _become(arguments, folder, environment, output):
    for number, path in enumerate((os.devnull, f"{output}/stdout", f"{output}/stderr")):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    np.random.seed()
    torch.default_generator.seed()
    sys.orig_argv = [sys.executable, *arguments]
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, folder)
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).absolute().parent))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    import numpy as np
    import torch

    if (request := _serve()) is not None:
        _become(*request)
