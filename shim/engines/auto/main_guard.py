"""Whether the script can be imported again, as a worker that is not forked would do."""

import multiprocessing
import sys
from pathlib import Path
from typing import Any


def workers_would_run_the_script(context: Any) -> bool:
    """Unless it is forked, a worker imports the script. One that has no workers needs no guard."""
    chosen = (context or multiprocessing).get_start_method(allow_none=True)
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None)
    if (chosen or multiprocessing.get_all_start_methods()[0]) == "fork" or path is None:
        return False
    if getattr(main.__spec__, "name", "").rpartition(".")[2] == "__main__":
        return False  # multiprocessing leaves a package's main module alone.
    try:
        return b"__main__" not in Path(path).read_bytes()
    except OSError:
        return False
