"""Finding the file that a sample was being read from when it raised. Most messages do not say."""

import io
import os
import sys
import traceback

_FILE_OBJECTS = (io.BufferedReader, io.TextIOWrapper, io.FileIO)
# A function that has more files than this at hand is not reading one sample.
_MOST_FILES = 3


def files_of(error: BaseException) -> list[str]:
    """Return the files that are named by the variables of the innermost call that has any."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "shim" or frame.f_code.co_name == "<module>":
            continue
        paths = filter(None, map(_path_of, list(frame.f_locals.values())))
        found = list(dict.fromkeys(filter(_is_data_file, paths)))
        if 0 < len(found) <= _MOST_FILES:
            return found
    return []


def _path_of(value: object) -> str | None:
    """No code of the user's is run here, since an error in it would hide the first one."""
    kind = type(value)
    if kind in _FILE_OBJECTS:
        try:
            return _path_of(value.name)  # type: ignore[attr-defined]
        except (AttributeError, ValueError):  # It is in memory, or has been detached.
            return None
    if issubclass(kind, getattr(sys.modules.get("PIL.ImageFile"), "ImageFile", ())):
        return _path_of(vars(value).get("filename"))
    is_a_path = issubclass(kind, str) or kind.__module__.startswith("pathlib")
    return str(value) if is_a_path else None


def _is_data_file(path: str) -> bool:
    return not path.endswith((".py", ".pyc", ".so")) and os.path.isfile(path)
