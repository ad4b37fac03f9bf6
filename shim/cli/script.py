"""Running a script or a module as `python` would.

This does not use `runpy`, which puts the old `__main__` back when the script ends. The script's
threads and exit handlers still need the new one then.
"""

import builtins
import importlib.machinery
import importlib.util
import os
import sys
import types
from pathlib import Path
from typing import Any

from shim.errors import TargetError

# This keeps our own __main__ alive once it has been replaced, since its frames are still running.
_replaced: list[types.ModuleType] = []


def find_script(path: str) -> types.ModuleType:
    """Return the module, not yet executed, that `python path` would run. Set sys.path for it."""
    spec = importlib.machinery.PathFinder.find_spec("__main__", [os.path.abspath(path)])
    if spec is not None:  # The path is a folder or a zip file that has a __main__.py.
        _set_first_path_entry(os.path.abspath(path))
        return importlib.util.module_from_spec(spec)
    if os.path.isdir(path):
        raise TargetError(f"The folder {path!r} has no __main__.py. Name a script in it.")
    if not os.path.isfile(path):
        raise TargetError(f"{path!r} is not a file. Name a script, or a module after -m.")
    _set_first_path_entry(os.path.dirname(os.path.realpath(path)))
    module = types.ModuleType("__main__")
    module.__file__ = os.path.abspath(path)
    module.__loader__ = importlib.machinery.SourceFileLoader("__main__", module.__file__)
    return module


def find_module(name: str) -> types.ModuleType:
    """Return the module, not yet executed, that `python -m name` would run. Set sys.path for it.

    This imports the packages above the module, so their code may run.
    """
    _set_first_path_entry(os.getcwd())
    try:
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            name = f"{name}.__main__"
            spec = importlib.util.find_spec(name)
    except (ImportError, ValueError) as error:
        raise TargetError(f"The module {name!r} cannot be found: {error}.") from error
    if spec is None or not hasattr(spec.loader, "get_code"):
        raise TargetError(f"There is no module named {name!r}. Give its name without '.py'.")
    module = importlib.util.module_from_spec(spec)
    module.__name__ = "__main__"
    return module


def _set_first_path_entry(folder: str) -> None:
    """Replace the first entry of sys.path with `folder`, unless Python was asked not to add one."""
    if sys.flags.safe_path:
        return
    replaced = sys.path[0]
    sys.path[0] = folder
    checkout = Path(__file__).resolve().parents[2]
    if Path(replaced).resolve() == checkout:
        sys.path.append(replaced)  # Spawned workers must find this uninstalled checkout too.


def execute(module: Any) -> None:
    """Run a module from `find_script` or `find_module` as `__main__`."""
    vars(module).update(__builtins__=builtins, __annotations__={})
    vars(module).setdefault("__cached__", None)
    _replaced.append(sys.modules["__main__"])
    sys.modules["__main__"] = module
    try:
        if module.__spec__ is None:
            source = Path(module.__file__).read_bytes()
            code = compile(source, module.__file__, "exec", dont_inherit=True)
        else:
            code = module.__loader__.get_code(module.__spec__.name)
        exec(code, vars(module))
    except BaseException as error:
        traceback = error.__traceback__
        script_frames = None if traceback is None else traceback.tb_next
        _start_traceback_at(script_frames)
        raise


def _start_traceback_at(start: types.TracebackType | None) -> None:
    """Make Python print an uncaught error's traceback from `start` on, without our own frames."""
    original_hook = sys.excepthook

    def hook(
        kind: type[BaseException], error: BaseException, _: types.TracebackType | None
    ) -> None:
        original_hook(kind, error.with_traceback(start), start)

    sys.excepthook = hook
