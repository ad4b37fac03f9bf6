"""The libraries and types that go on working in a fork of a process that has used them.

A name stands for that module and for those inside it.
"""

import builtins
import sys
import types

# The objects of these modules are data in memory, or are made to be shared with a fork. The fork
# check does not look inside them.
_DATA = (
    *("numpy", "pandas", "scipy", "PIL", "pyarrow.lib", "tokenizers", "sentencepiece", "regex"),
    *("array", "datetime", "decimal", "fractions", "mmap", "pathlib", "re", "uuid", "zlib"),
    *("abc", "_abc", "_struct", "logging", "typing"),
    *("multiprocessing.managers", "multiprocessing.sharedctypes", "multiprocessing.synchronize"),
)
# The objects of these modules are as safe as the objects that they hold.
_HOLDERS = (
    *("torch", "torchvision", "torchaudio", "shim"),
    *("albumentations", "datasets", "monai", "timm", "transformers", "trl"),
    *("argparse", "collections", "_collections", "dataclasses", "enum", "functools", "itertools"),
    *("operator", "random", "_random", "_thread", "types", "weakref", "_weakrefset"),
    *("gzip", "_compression", "compression", "io", "_io", "tarfile", "tempfile", "zipfile"),
)
# The functions of these modules leave nothing behind that a fork would miss. Their objects may: a
# `cv2.VideoCapture` has decoding threads, and a `sqlite3.Connection` has locks on its file.
_FUNCTIONS = (
    *("cv2", "einops", "h5py", "imageio", "librosa", "matplotlib", "nibabel", "pycocotools"),
    *("safetensors", "skimage", "soundfile", "tqdm", "yaml"),
    *sys.stdlib_module_names,
)

# Python's own classes are listed one by one, because any native class that names no module also
# gives "builtins" as its module, as lmdb's classes do.
_BUILT_IN = {
    value
    for value in (*vars(builtins).values(), *vars(types).values())
    if isinstance(value, type) and value.__module__ == "builtins"
}
# The objects of these classes hold a frame, which may be in the middle of anything.
_BUILT_IN -= {types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType, types.FrameType}
_BUILT_IN |= {type({}.keys()), type({}.values()), type({}.items())}


def is_data(cls: type) -> bool:
    return _is_among(cls.__module__, _DATA)


def has_safe_instances(cls: type) -> bool:
    return cls in _BUILT_IN or _is_among(cls.__module__, _DATA + _HOLDERS)


def has_safe_functions(module: str) -> bool:
    return _is_among(module, _DATA + _HOLDERS + _FUNCTIONS)


def _is_among(module: str, listed: tuple[str, ...]) -> bool:
    parts = str(module).split(".")
    prefixes = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
    return any(prefix in listed for prefix in prefixes)
