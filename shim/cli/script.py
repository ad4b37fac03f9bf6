"""Running a script or a module as `python` would.

`runpy` puts the old `__main__` back at the end, when threads and exit handlers still need the new.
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

_replaced: list[types.ModuleType] = []  # Our own __main__, whose frames are still running.


def find_script(path: str) -> types.ModuleType:
    if spec := importlib.machinery.PathFinder.find_spec("__main__", [os.path.abspath(path)]):
        _lead_path_with(os.path.abspath(path))  # A folder, or a zip file.
        return importlib.util.module_from_spec(spec)
    if os.path.isdir(path):
        raise TargetError(f"The folder {path!r} has no __main__.py. Name a script in it.")
    if not os.path.isfile(path):
        raise TargetError(f"{path!r} is not a file. Name a script, or a module after -m.")
    _lead_path_with(os.path.dirname(os.path.realpath(path)))
    module = types.ModuleType("__main__")
    module.__file__ = os.path.abspath(path)
    module.__loader__ = importlib.machinery.SourceFileLoader("__main__", module.__file__)
    return module


def find_module(name: str) -> types.ModuleType:
    """This imports the packages above it, so their code may run."""
    _lead_path_with(os.getcwd())
    try:
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(name := f"{name}.__main__")
    except (ImportError, ValueError) as error:
        raise TargetError(f"The module {name!r} cannot be found: {error}.") from error
    if spec is None or not hasattr(spec.loader, "get_code"):
        raise TargetError(f"There is no module named {name!r}. Give its name without '.py'.")
    module = importlib.util.module_from_spec(spec)
    module.__name__ = "__main__"
    return module


def _lead_path_with(folder: str) -> None:
    if not sys.flags.safe_path:
        before, sys.path[0] = sys.path[0], folder
        if Path(before).resolve() == Path(__file__).resolve().parents[2]:
            sys.path.append(before)  # Spawned workers must find this uninstalled checkout too.


def execute(module: Any) -> None:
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
        _start_traceback_at(error.__traceback__ and error.__traceback__.tb_next)
        raise


def _start_traceback_at(start: types.TracebackType | None) -> None:
    hook = sys.excepthook
    sys.excepthook = lambda kind, error, _: hook(kind, error.with_traceback(start), start)
