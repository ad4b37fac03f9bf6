"""The command line: `python -m shim`, also installed as `dataloader-shim`."""

import argparse
import atexit
import itertools
import os
import re
import sys
import traceback
import types
from pathlib import Path
from typing import Any

from shim.backends import default_device
from shim.cli import compare, demo, run, script
from shim.cli.check import command as check
from shim.cli.ranks import Ranks
from shim.comparing import race
from shim.errors import ShimError
from shim.options import Options

# These fields of `Options` have a flag of their own.
_FIELDS = (
    "seed",
    "last_batch",
    "num_workers",
    "backend",
    "fast_paths",
    "cache",
    "cache_dir",
    "threads",
    "persistent_workers",
)
_BOOLEANS = {"true": True, "false": False}
# This matches a word that is meant as the value of `--cache`. It also matches invalid sizes such as
# 8GB, so that the error is about the size and not about a missing script.
_SIZE = re.compile(r"true|false|-?[\d._e]*\d[kmgt]?i?b?", re.IGNORECASE)


class _BareCache(str):
    """Replaces a `--cache` that has no size, or argparse would take the script's name for one.

    Its type tells it apart later, in case it turns out to be one of the script's own arguments.
    """


def main(prog: str | None = None) -> None:
    parser = argparse.ArgumentParser(prog, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    demo_parser = commands.add_parser(
        "demo", help="train a small model with torch's loader, with ours, and with the cache"
    )
    demo_parser.add_argument(
        "--steps", type=_positive, default=demo.STEPS, help="steps in each run"
    )
    commands.add_parser(
        "check", help="compare the loader with torch's on this machine's best device"
    )
    run_parser = commands.add_parser(
        "run",
        help="run a script with its loaders taken over, and report on them",
        usage="%(prog)s [options] (script.py | -m module) [arguments ...]",
        allow_abbrev=False,
    )
    _add_run_arguments(run_parser)
    compare_parser = commands.add_parser(
        "compare",
        help="race a script's training loader under torch and under shim, without training",
        usage="%(prog)s [options] (script.py | -m module) [arguments ...]",
        allow_abbrev=False,
    )
    _add_compare_arguments(compare_parser)
    arguments = parser.parse_args(_with_cache_marked(sys.argv[1:]))
    if arguments.command == "demo":
        demo.run(arguments.steps)
    elif arguments.command == "check":
        sys.exit(0 if check.run() else 1)
    elif arguments.command == "compare":
        _compare_script(compare_parser, arguments)
    else:
        _run_script(run_parser, arguments)


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    _add_option_flags(parser)
    parser.add_argument(
        "--backend", metavar="B", help="cpu, gpu, xla, ipu, csx or a plug-in's name"
    )
    parser.add_argument("--options", type=Path, metavar="FILE", help="TOML or JSON; flags beat it")
    parser.add_argument("--report", type=Path, metavar="FILE", help="also save the report as JSON")
    _add_script_arguments(parser)


def _add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seconds", type=float, default=race.SECONDS, metavar="S", help="about how long to take"
    )
    _add_option_flags(parser)
    _add_script_arguments(parser)


def _add_option_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, metavar="N", help="make the batches reproducible")
    parser.add_argument("--last-batch", metavar="P", help="keep, drop or pad")
    parser.add_argument("--num-workers", type=_int_or_text, metavar="N", help="a count, or auto")
    parser.add_argument("--fast-paths", action=argparse.BooleanOptionalAction, help="on by default")
    parser.add_argument(
        "--cache", type=_size, nargs="?", metavar="BYTES", help="keep what was read in memory"
    )
    parser.add_argument("--no-cache", dest="cache", action="store_const", const=False)
    parser.add_argument(
        "--cache-dir", metavar="FOLDER", help="keep it on disk instead, for later runs too"
    )
    parser.add_argument("--threads", type=int, metavar="N", help="samples to load at once")
    parser.add_argument(
        "--persistent-workers",
        action=argparse.BooleanOptionalAction,
        help="keep workers between epochs",
    )


def _add_script_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run this module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script, then its arguments")


def _run_script(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    """Carry out `shim run`: open a scope for the process, and run the script or module in it."""
    is_module = arguments.module is not None
    words = _script_words(parser, arguments)
    flags = vars(arguments)
    given = _given_options(arguments)
    try:
        options = Options.load(arguments.options) if arguments.options else Options()
        options = options.replace(**given)
        # The paths are made absolute, because the script may change directory.
        files = {name: flags[name].absolute() for name in ("options", "report") if flags[name]}
        if "cache_dir" in given:
            given["cache_dir"] = options.cache_dir
        target = ["-m", words[0]] if is_module else [os.path.abspath(words[0])]
        flags_for_ranks = [_as_flag(name, value) for name, value in (given | files).items()]
        ranks = Ranks(flags_for_ranks, target)
        report = run.open_scope(options, files.get("report"), ranks)
        module = _main_module(words, is_module)
    except (ShimError, OSError) as error:
        parser.error(str(error))
    # Exit handlers run last to first, so the report comes after the script's own handlers.
    atexit.register(report)
    try:
        script.execute(module)
    except Exception as error:
        default_device.explain(error, since=0.0, way_out="run it with --backend cpu")
        raise


def _compare_script(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    """Carry out `shim compare`. The process ends where the script's training would begin."""
    is_module = arguments.module is not None
    words = _script_words(parser, arguments)
    command = ["-m", *words] if is_module else words
    try:
        compare.wait_for_training(
            compare.Request(arguments.seconds, _given_options(arguments), command)
        )
        module = _main_module(words, is_module)
    except (ShimError, OSError) as error:
        parser.error(str(error))
    try:
        script.execute(module)
    except SystemExit as ending:
        if ending.code not in (None, 0):
            traceback.print_exception(ending, limit=0)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
    else:
        if compare.has_started_ranks():
            return  # Each of those has made its own comparison.
    parser.exit(compare.NOT_COMPARED, f"shim compare: {compare.NO_LOOP}\n")


def _given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    flags = vars(arguments)
    return {name: flags[name] for name in _FIELDS if flags.get(name) is not None}


def _main_module(words: list[str], is_module: bool) -> types.ModuleType:
    """Find the script or module, and give it its own `sys.argv`."""
    sys.argv[:] = words
    if not is_module:
        return script.find_script(words[0])
    module = script.find_module(words[0])
    sys.argv[0] = module.__file__ or words[0]
    return module


def _script_words(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[str]:
    """Return the name of the script or module, followed by its arguments as they were typed."""
    # argparse ends the module's list at a "--" among the module's own arguments, and puts the rest
    # in the script's list.
    words = [*(arguments.module or ()), *arguments.script]
    words = ["--cache" if type(word) is _BareCache else word for word in words]
    if words[:1] == ["--"]:
        words = words[1:]
    if not words:
        parser.error("name a script, or a module after -m")
    return words


def _as_flag(name: str, value: object) -> str:
    """Return the command-line flag that sets `name` to `value`."""
    flag = name.replace("_", "-")
    if isinstance(value, bool) and name != "cache":
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag}={value}"


def _with_cache_marked(words: list[str]) -> list[str]:
    """Replace each `--cache` that is not followed by a size with a `_BareCache`."""
    marked: list[str] = []
    for word, next_word in itertools.pairwise([*words, ""]):
        if word == "--cache" and not _SIZE.fullmatch(next_word):
            marked.append(_BareCache("--cache=true"))
        else:
            marked.append(word)
    return marked


def _size(text: str) -> int | str:
    """Parse the value of `--cache`. Bad text is returned as it is, for `Options` to refuse."""
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    return _int_or_text(text)


def _int_or_text(text: str) -> int | str:
    try:
        return int(text)
    except ValueError:
        return text


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
