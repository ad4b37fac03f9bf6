"""What a dataset may hold or call, if a change to anything that it reads is to be seen.

Code is looked into unless it is on these lists. A listed library's results are taken to depend only
on their arguments, on generators that we know and on files that we see it open. The exceptions to
that are named here too, and an audit is the defence against any that are missing.
"""

import _thread
import collections
import datetime
import decimal
import enum
import functools
import logging
import os
import pathlib
import re
import struct
import sys
import time
import types
from typing import Any

import numpy as np
import torch

from shim import introspection

# These cannot change, and refer to nothing that can.
VALUES = (
    *(str, bytes, int, float, complex, types.NoneType, types.EllipsisType, range, slice),
    *(np.generic, np.dtype, torch.dtype, torch.device, torch.memory_format, torch.layout),
    *(pathlib.PurePath, re.Pattern, enum.Enum, struct.Struct, decimal.Decimal),
    *(datetime.date, datetime.time, datetime.timedelta),
)
# Whatever these hold decides no sample.
_INERT = (
    *(logging.Logger, _thread.LockType, _thread.RLock),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.GenericAlias, types.UnionType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
    type(collections.namedtuple("_", "field").field),  # type: ignore[attr-defined]
)
# Arrow's tables cannot change.
_INERT_MODULES = ("_abc", "typing", "pyarrow.lib")
# These native classes keep all that they hold where `_readers` in changes.py finds it.
_TRANSPARENT = (
    *(object, dict, list, tuple, set, frozenset, types.SimpleNamespace),
    *(collections.OrderedDict, collections.defaultdict, collections.deque, torch.Size),
    *(types.FunctionType, types.MethodType, property, staticmethod, classmethod),
    *(functools.partial, type(functools.cache(len))),
)
_NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)

_STANDARD = """
    abc ast base64 binascii bisect builtins cmath codecs collections contextlib copy csv dataclasses
    decimal enum fractions functools genericpath glob gzip hashlib heapq io itertools json logging
    math ntpath numbers operator os pathlib pickle posixpath random re statistics string struct
    textwrap time types typing unicodedata warnings xml zlib
    _codecs _functools _heapq _io _operator _pickle _random _struct
"""
_INSTALLED = """
    albumentations cv2 datasets einops librosa nibabel numpy pandas PIL scipy skimage soundfile timm
    tokenizers torch torchaudio torchvision transformers
"""
# For each library, these names reach the clock, the process, a generator or a file unseen.
_UNSEEN = {
    "builtins": {"input", "eval", "exec", "globals", "id", "hash", "__import__"},
    "os": set(dir(os)) - {*"path sep fspath environ getenv stat listdir scandir".split()},  # noqa: SIM905
    "time": set(dir(time)) - {"sleep"},
    "cv2": {"randn", "randu", "randShuffle", "kmeans", "VideoCapture", "CascadeClassifier", "dnn"},
    "io": {"FileIO", "open_code"},
    "numpy": {"fromfile", "memmap", "open_memmap"},
    "pandas": {"read_parquet", "read_feather", "read_hdf", "read_sql", "now"},
    "librosa": {"stream", "get_duration", "get_samplerate"},
    "soundfile": {"SoundFile", "info", "blocks"},
    "torch": {"get_worker_info", "initial_seed", "distributed", "from_file", "cuda"},
    "torchaudio": {"info", "io"},
    "torchvision": {"read_video", "VideoReader"},
}
# Code uses these names for much else, such as `Image.open`, and seldom for those of `os`.
_UNSEEN["os"] -= {"open", "read", "write", "close", "name", "error", "remove", "replace"}
# We see which file these read only if they are called through their module.
READERS = {"cv2": "imread", "soundfile": "read", "librosa": "load", "torchaudio": "load"}
READERS |= {"io": "open", "_io": "open"}
# OpenCV has many more functions that open a file in C.
_OPENCV_FILES = re.compile("^(im)?read|^load|File|Reader")


def uncalled(name: str) -> str:
    """Return what stands for an attribute that code takes without calling it at once."""
    return f"{name} as a value"


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


@functools.lru_cache(1024)
def is_known_library(module: str) -> bool:
    """Whether a module is on the lists, and not the user's own of that name, such as `datasets`."""
    package = package_of(module)
    if package not in (*_STANDARD.split(), *_INSTALLED.split()):
        return False
    return not introspection.is_users(package)


def unseen_name(module: str, names: set[str]) -> str | None:
    """Return one of `names` that reaches something unseen in this library, if there is one."""
    package = package_of(module)
    return min((name for name in names if _is_unseen(package, name)), default=None)


def _is_unseen(package: str, name: str) -> bool:
    if package == "cv2" and name != READERS[package] and _OPENCV_FILES.search(name):
        return hasattr(sys.modules[package], name) or name == uncalled(READERS[package])
    return name in _UNSEEN.get(package, ()) or name == uncalled(READERS.get(package, ""))


def is_unseen_function(module: str, name: str) -> bool:
    """Whether a library's function that is held by itself, and not by its module, acts unseen."""
    package = package_of(module)
    return _is_unseen(package, name) or name == READERS.get(package)


def is_inert(cls: type) -> bool:
    return issubclass(cls, _INERT) or cls.__module__ in _INERT_MODULES


def is_transparent(cls: type) -> bool:
    """Whether an object of this class holds nothing but its attributes, slots and items."""
    return all(base in _TRANSPARENT or _is_written_in_python(base) for base in cls.__mro__)


@functools.lru_cache(1024)
def _is_written_in_python(cls: type) -> bool:
    if cls.__module__ == "typing":
        return True
    heap_type = 1 << 9
    has_native_code = any(type(value) in _NATIVE_METHODS for value in vars(cls).values())
    return bool(cls.__flags__ & heap_type) and not has_native_code


def is_python_module(module: Any) -> bool:
    """Whether a module that is not on the lists is Python code, whose names can be followed."""
    is_standard = package_of(module.__name__) in sys.stdlib_module_names
    if is_standard and not introspection.is_users(module.__name__):
        return False
    file = vars(module).get("__file__")
    return type(module) is types.ModuleType and (file is None or file.endswith((".py", ".pyc")))
