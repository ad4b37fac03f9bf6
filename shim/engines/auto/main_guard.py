"""Whether the script can be imported again, as a worker that is not forked would do."""

import multiprocessing
import sys
from pathlib import Path

from shim.engines.process.messages import ProcessContext


def workers_would_run_the_script(context: ProcessContext | None) -> bool:
    """Whether starting a worker would run the script again, because it has no `__main__` guard.

    A worker that is not forked imports the script. A script that was written for no workers has
    had no need of a guard.
    """
    start_method = (context or multiprocessing).get_start_method(allow_none=True)
    if not start_method:
        start_method = multiprocessing.get_all_start_methods()[0]  # The first is the default.
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None)
    if start_method == "fork" or path is None:
        return False
    module_name = getattr(main.__spec__, "name", "")
    if module_name.rpartition(".")[2] == "__main__":
        return False  # multiprocessing leaves a package's main module alone.
    try:
        return b"__main__" not in Path(path).read_bytes()
    except OSError:
        return False
