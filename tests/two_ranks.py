"""What torchrun runs for the fixture `failures`. Starting is slow, so one launch serves all."""

import datetime
import importlib
import json
import multiprocessing
import os
import sys
import traceback
from pathlib import Path

import torch.distributed as dist

from tests.support import checks_in

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["tests.support"])
    module = importlib.import_module(sys.argv[1])
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=40))
    failures = {}
    for name in checks_in(vars(module)):
        folder = Path(name).absolute()
        folder.mkdir(exist_ok=True)
        try:
            getattr(module, name)(folder)
            failures[name] = ""
        except BaseException:
            failures[name] = traceback.format_exc()
    Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(failures))
    dist.barrier()
    # A DDP model keeps gloo's threads alive. One that frees its last work while Python is shutting
    # down aborts the process.
    os._exit(0)
