"""Reading an options file, as editors really save one."""

import codecs
import collections
import json
import re
import tomllib
from pathlib import Path
from typing import Any

from shim.errors import OptionsError

FORMAT = 1
# Real ones have a few lines. These bounds keep the wrong file from costing time or memory.
_MAX_BYTES, _MAX_KEY_PARTS = 1 << 20, 100
# A comment or a string, which must stay as it is, or else a bare word in any letter case.
_TOKEN = re.compile(
    r"#.*"
    r'|"""(?:\\[\s\S]|(?!""")[^\\])*+"{0,5}'
    r"|'''(?:(?!''')[\s\S])*+'{0,5}"
    r'|"(?:\\.|[^"\\])*+"?'
    r"|'[^']*+'?"
    r"|\b(true|false|null|none)\b",
    re.IGNORECASE,
)


def read(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise OptionsError("The file is over 1 MB, so it is not an options file.")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    text = _TOKEN.sub(_lower_case, text.replace("\r\n", "\n").replace("\r", "\n"))
    if not text.strip():
        raise OptionsError("The file is empty.")
    suffix = path.suffix.lower()
    is_json = suffix == ".json" or (suffix != ".toml" and text.lstrip().startswith("{"))
    keys = re.split(r"[\n=,]", _TOKEN.sub("", text))
    if not is_json and any(key.count(".") >= _MAX_KEY_PARTS for key in keys):
        raise RecursionError  # tomllib would take quadratic time over it.
    try:
        return json.loads(text, object_pairs_hook=_unique) if is_json else tomllib.loads(text)
    except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
        place = re.search(r"line (\d+)", str(error))
        line = f" The line is {text.split(chr(10))[int(place[1]) - 1].strip()!r}." if place else ""
        kind = "JSON" if is_json else "TOML"
        raise OptionsError(f"This is not valid {kind}: {error}.{line}") from None


def _lower_case(token: re.Match[str]) -> str:
    return token[0] if token[1] is None else token[1].lower().replace("none", "null")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    counts = collections.Counter(name for name, _ in pairs)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise OptionsError(f"{twice[0]!r} is given twice. Keep one of them.")
    return dict(pairs)


def without_format(values: dict[str, Any]) -> dict[str, Any]:
    """Check the optional `format` key, and take it out."""
    version = values.get("format", FORMAT)
    if type(version) is not int or version != FORMAT:
        raise OptionsError(
            f"format={version!r}, but this release reads format {FORMAT}. Upgrade dataloader-shim."
        )
    return {name: value for name, value in values.items() if name != "format"}
