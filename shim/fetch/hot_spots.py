"""Dividing a profile of the user's loading into their own functions, transforms and library calls.

Note [Hot spots]
A function is opened up if it is the user's own, or if it leads to one of theirs or to a transform.
Each call from an opened function to any other is one hot spot, with all the time beneath it. So no
time is counted twice, and nothing is named that the user has never heard of.
"""

import collections
import cProfile
import dis
import os
import re
import types
from collections.abc import Iterator
from typing import Any

import torch.utils.data

from shim import introspection
from shim.stats import HotSpot

# cProfile has a code object for a Python function, and a text for any other.
Function = types.CodeType | str

_MOST_SPOTS = 8
_LEAST_SHARE = 0.02
_TRANSFORM_METHODS = ("__call__", "forward", "transform", "_transform", "apply")
_TRANSFORM_FILES = re.compile("transform(?!ers)|augment")
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO = os.path.join(_OUR_FOLDER, "cli", "demo.py")
_TORCHS_FOLDER = os.path.dirname(torch.utils.data.__file__)
_METHOD = re.compile(r"<method '(\w+)' of '(?:.*\.)?(\w+)' objects>")
_BUILT_IN = re.compile(r"<(?:built-in (?:method|function) )?(?:builtins\.)?([\w.]+)>")


def hot_spots(profile: cProfile.Profile) -> list[HotSpot]:
    """Return the parts that took most of a profile's time, the largest first."""
    entries: list[Any] = profile.getstats()
    opened = _opened(entries)
    seconds: dict[tuple[str, str], float] = collections.defaultdict(float)
    for entry in entries:
        if entry.code in opened:
            for place, taken in _parts_of(entry, opened):
                seconds[place] += taken
    total = sum(entry.inlinetime for entry in entries) or 1.0
    spots = [HotSpot(name, site, taken / total) for (name, site), taken in seconds.items()]
    spots.sort(key=lambda spot: -spot.share)
    return [spot for spot in spots[:_MOST_SPOTS] if spot.share >= _LEAST_SHARE]


def _opened(entries: list[Any]) -> set[Function]:
    callers: dict[Function, list[Function]] = collections.defaultdict(list)
    for entry in entries:
        for call in entry.calls or ():
            callers[call.code].append(entry.code)
    unvisited = [entry.code for entry in entries if _is_users(entry.code) or _is_a_loop(entry.code)]
    for function in list(callers):
        if _is_a_transform(function):
            unvisited += callers[function]
    opened = set()
    while unvisited:
        function = unvisited.pop()
        if function not in opened:
            opened.add(function)
            # Above the loop there is such as `next`, whose other callers lead to nothing.
            unvisited += () if _is_a_loop(function) else callers[function]
    return opened


def _parts_of(entry: Any, opened: set[Function]) -> Iterator[tuple[tuple[str, str], float]]:
    """Yield the name, the site and the seconds of each hot spot in one opened function."""
    caller = entry.code
    is_users = _is_users(caller)
    if is_users:
        yield (f"the lines of {_name_of(caller)}", _definition_of(caller)), entry.inlinetime
    for call in entry.calls or ():
        callee = call.code
        if callee in opened or _is_ours(callee):
            continue
        name = _name_of(callee)
        site = _call_site(caller, name) if is_users else None
        yield (name, site or _definition_of(callee)), call.totaltime


def _is_ours(function: Function) -> bool:
    if isinstance(function, str):
        return "shim." in function
    return function.co_filename.startswith(_OUR_FOLDER) and function.co_filename != _DEMO


def _is_users(function: Function) -> bool:
    if isinstance(function, str) or _is_ours(function):
        return False
    return not introspection.is_installed(function.co_filename)


def _is_a_loop(function: Function) -> bool:
    """Whether this is the code, torch's or ours, that asks the dataset for a batch's samples."""
    if isinstance(function, str):
        return False
    file = function.co_filename
    if file.startswith(_TORCHS_FOLDER):
        return os.path.basename(file) in ("fetch.py", "dataset.py")
    return os.path.dirname(file) == os.path.dirname(__file__)


def _is_a_transform(function: Function) -> bool:
    if isinstance(function, str) or function.co_name not in _TRANSFORM_METHODS:
        return False
    return bool(_TRANSFORM_FILES.search(function.co_filename))


def _name_of(function: Function) -> str:
    if isinstance(function, str):
        if method := _METHOD.fullmatch(function):
            return f"{method[2]}.{method[1]}"
        built_in = _BUILT_IN.fullmatch(function)
        return built_in[1] if built_in else function
    name = re.sub(r"(\.<locals>)?\.<(listcomp|dictcomp|genexpr)>", "", function.co_qualname)
    name = name.rpartition("<locals>.")[2]
    if _is_a_transform(function) and not _is_users(function):
        return name.partition(".")[0]
    if "." in name or _is_users(function):
        return name
    return f"{_module_of(function)}.{name}"


def _module_of(function: types.CodeType) -> str:
    folder, file = os.path.split(function.co_filename)
    stem = os.path.splitext(file)[0]
    if stem.startswith("<"):  # It is such as "<frozen posixpath>".
        return file.strip("<>").rpartition(" ")[2]
    return os.path.basename(folder) if stem == "__init__" else stem


def _definition_of(function: Function) -> str:
    if isinstance(function, str):
        return ""
    return f"{_short(function.co_filename)}:{function.co_firstlineno}"


def _call_site(caller: types.CodeType, callee: str) -> str:
    """Return the first line of `caller` that has the callee's name, or else its own first line."""
    owner, _, name = callee.rpartition(".")
    names = (name, owner.rpartition(".")[2]) if name.startswith("__") else (name,)
    for instruction in dis.get_instructions(caller):
        is_a_load = instruction.opname.startswith("LOAD_") and type(instruction.argval) is str
        if is_a_load and instruction.argval in names and instruction.positions:
            return f"{_short(caller.co_filename)}:{instruction.positions.lineno}"
    return _definition_of(caller)


def _short(file: str) -> str:
    """Return a library's file from its package down, and any other by its name alone."""
    _, is_installed, within = file.rpartition("-packages" + os.sep)
    return within if is_installed else os.path.basename(file)
