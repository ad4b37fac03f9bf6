"""Reading an options file, in any of the encodings and line endings that editors save."""

import codecs
import collections
import json
import re
import tomllib
from pathlib import Path
from typing import Any

from shim.errors import OptionsError

FORMAT = 1
# A real options file has a few lines. These bounds keep a file that was named by mistake from
# costing time or memory.
_MAX_BYTES = 1 << 20
_MAX_KEY_PARTS = 100
# This matches a comment or a string, which must stay as it is, or else a bare true, false, null or
# none in any letter case. Only the bare word is captured as a group.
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
    """Return the parsed contents of a TOML or JSON file, which may not be a mapping."""
    text = _read_text(path)
    text = _TOKEN.sub(_normalize_keyword, text)
    if not text.strip():
        raise OptionsError("The file is empty.")
    is_json = _is_json(path, text)
    if not is_json and _has_too_deep_a_key(text):
        raise RecursionError  # tomllib would take quadratic time over such a key.
    try:
        if is_json:
            return json.loads(text, object_pairs_hook=_dict_without_duplicates)
        return tomllib.loads(text)
    except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
        kind = "JSON" if is_json else "TOML"
        quotation = _quote_bad_line(text, error)
        raise OptionsError(f"This is not valid {kind}: {error}.{quotation}") from None


def _read_text(path: Path) -> str:
    """Decode the file, and end each of its lines with a plain newline."""
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise OptionsError("The file is over 1 MB, so it is not an options file.")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _normalize_keyword(token: re.Match[str]) -> str:
    """Respell a word such as `True` or `None` for the parsers. Leave comments and strings alone."""
    keyword = token[1]
    if keyword is None:
        return token[0]
    return keyword.lower().replace("none", "null")


def _is_json(path: Path, text: str) -> bool:
    suffix = path.suffix.lower()
    if suffix in (".json", ".toml"):
        return suffix == ".json"
    return text.lstrip().startswith("{")


def _has_too_deep_a_key(toml: str) -> bool:
    without_comments_or_strings = _TOKEN.sub("", toml)
    keys = re.split(r"[\n=,]", without_comments_or_strings)
    return any(key.count(".") >= _MAX_KEY_PARTS for key in keys)


def _quote_bad_line(text: str, error: Exception) -> str:
    """Return a sentence that quotes the line which a parser's error names, if it names one."""
    match = re.search(r"line (\d+)", str(error))
    if match is None:
        return ""
    line_number = int(match[1])
    line = text.split("\n")[line_number - 1]
    return f" The line is {line.strip()!r}."


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    counts = collections.Counter(name for name, _ in pairs)
    repeated = [name for name, count in counts.items() if count > 1]
    if repeated:
        raise OptionsError(f"{repeated[0]!r} is given twice. Keep one of them.")
    return dict(pairs)


def without_format(values: dict[str, Any]) -> dict[str, Any]:
    """Check the optional `format` key, and return the other values."""
    version = values.get("format", FORMAT)
    if type(version) is not int or version != FORMAT:
        raise OptionsError(
            f"format={version!r}, but this release reads format {FORMAT}. Upgrade dataloader-shim."
        )
    return {name: value for name, value in values.items() if name != "format"}
