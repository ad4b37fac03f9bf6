import tomllib

import pytest

import shim
from tests.support import ROOT

EXPECTED = shim.Options(seed=7, last_batch="pad", mask_key="True rows", mode="async", strict=True)
SAVED_AS = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows": lambda text: text.encode("cp1252"),
    "capitals": lambda text: text.replace("true", "TRUE").encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize(
    ("kind", "name"), [("toml", "a.TOML"), ("json", "a.json"), ("json", "a.txt")]
)
def test_files_of_format_1_load_however_they_were_saved(tmp_path, way, kind, name):
    text = (ROOT / f"tests/fixtures/options-format-1.{kind}").read_text("utf-8")
    (tmp_path / name).write_bytes(SAVED_AS[way](text))
    assert shim.Options.load(tmp_path / name) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "sead = 1", "'sead' is not an option. Did you mean 'seed'"),
        ("a.toml", "self = 1", "'self' is not an option"),
        ("a.toml", "prefetch = -1", "prefetch=-1"),
        ("a.toml", "\n", "is empty"),
        ("a.toml", "seed = ", "not valid TOML"),
        ("a.toml", "format = 2", "format=2, but this release reads format 1"),
        ("a.json", '{"seed": 1, "seed": 2}', "'seed' is given twice"),
        ("a.json", '{"seed": 1,}', "not valid JSON.*line 1"),
        ("a.json", "[1]", "a table of names and values"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(shim.OptionsError, match=f"{name}: .*{message}"):
        shim.Options.load(tmp_path / name)


def test_from_dict_is_strict():
    assert shim.Options.from_dict({"drop_last": True}) == shim.Options(last_batch="drop")
    with pytest.raises(shim.OptionsError, match="'3' is not an option"):
        shim.Options.from_dict({3: 4})


ODD = {
    "deep.toml": ("vendor = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
    "deep.json": ('{"vendor":' + "[" * 100_000 + "]" * 100_000 + "}", "nested too deeply"),
    "dotted.toml": ("vendor" + ".a" * 400_000 + " = 1", "nested too deeply"),
    "large.toml": ("#" * (1 << 20) + "\nseed = 1", "over 1 MB"),
    "digits.toml": ("seed = " + "9" * 5000, "digits"),
    "list.json": (f'{{"seed": {list(range(100_000))}}}', "is a list. Use an int"),
    "line.json": (f'{{"seed": {list(range(100_000))},}}', "not valid JSON"),
    "keys.json": ("{" + ",".join(f'"{n}": 0' for n in range(70_000)) + "}", "not an option"),
    "quotes.toml": ('mask_key = "' + '\\"' * 400_000, "not valid TOML"),
}


@pytest.mark.parametrize("name", ODD)
def test_a_huge_or_deep_file_gets_a_short_error(tmp_path, name):
    text, message = ODD[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(shim.OptionsError, match=f"{name}: .*{message}") as caught:
        shim.Options.load(tmp_path / name)
    assert len(str(caught.value)) < 800


@pytest.mark.parametrize(
    "string", ["'''it's True'''", '"""a "True" one"""', '"""\\""" None""""', "''''None''''", "''"]
)
def test_words_in_any_kind_of_string_keep_their_case(tmp_path, string):
    (tmp_path / "a.toml").write_text(f"mask_key = {string}\nstrict = True")
    expected = shim.Options(strict=True, **tomllib.loads(f"mask_key = {string}"))
    assert shim.Options.load(tmp_path / "a.toml") == expected
