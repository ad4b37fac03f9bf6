"""Which file Pillow was reading when it raised. Most of its messages do not say. Pillow >= 9."""

import io
import os
import sys
import traceback


def file_of(error: BaseException) -> str | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not any(frame.f_globals.get("__name__", "").startswith("PIL.") for frame in frames):
        return None
    image_file = getattr(sys.modules.get("PIL.ImageFile"), "ImageFile", ())
    for frame in reversed(frames):
        for value in frame.f_locals.values():
            if type(value) is io.BufferedReader and not isinstance(value.name, int):
                return os.fsdecode(value.name)
            if issubclass(type(value), image_file) and getattr(value, "filename", None):
                return os.fsdecode(value.filename)
    return None
