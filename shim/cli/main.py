"""The command line: `python -m shim`, also installed as `dataloader-shim`."""

import argparse
import atexit
import itertools
import os
import re
import sys
from pathlib import Path

from shim.backends import default_device
from shim.cli import demo, run, script
from shim.cli.check import command as check
from shim.cli.ranks import Ranks
from shim.errors import ShimError
from shim.options import Options

_FIELDS = (
    *("seed", "last_batch", "num_workers", "backend", "fast_paths"),
    *("cache", "threads", "persistent_workers"),
)
_FLAGS = {"true": True, "false": False}
# It also takes in sizes such as 8GB, so that the error is about the size and not a missing script.
_SIZE = re.compile(r"true|false|-?[\d._e]*\d[kmgt]?i?b?", re.IGNORECASE)


class _BareCache(str):
    """Stands for a `--cache` with no size, which would take the script's name for one."""


def main(prog: str | None = None) -> None:
    parser = argparse.ArgumentParser(prog, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser("demo", help="train a small model with torch's loader, then ours")
    show.add_argument("--steps", type=_positive, default=demo.STEPS, help="steps in each run")
    commands.add_parser(
        "check", help="compare the loader with torch's on this machine's best device"
    )
    run = commands.add_parser(
        "run",
        help="run a script with its loaders taken over, and report on them",
        usage="%(prog)s [options] (script.py | -m module) [arguments ...]",
        allow_abbrev=False,
    )
    run.add_argument("--seed", type=int, metavar="N", help="make the batches reproducible")
    run.add_argument("--last-batch", metavar="P", help="keep, drop or pad")
    run.add_argument("--num-workers", type=_int_or_text, metavar="N", help="a count, or auto")
    run.add_argument("--backend", metavar="B", help="cpu, gpu, xla, ipu, csx or a plug-in's name")
    run.add_argument("--fast-paths", action=argparse.BooleanOptionalAction, help="on by default")
    run.add_argument(
        "--cache", type=_size, nargs="?", metavar="BYTES", help="keep loaded samples in memory"
    )
    run.add_argument("--no-cache", dest="cache", action="store_const", const=False)
    run.add_argument("--threads", type=int, metavar="N", help="samples to load at once")
    run.add_argument(
        "--persistent-workers",
        action=argparse.BooleanOptionalAction,
        help="keep workers between epochs",
    )
    run.add_argument("--options", type=Path, metavar="FILE", help="TOML or JSON; flags beat it")
    run.add_argument("--report", type=Path, metavar="FILE", help="also save the report as JSON")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run this module")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script, then its arguments")
    arguments = parser.parse_args(_with_cache_marked(sys.argv[1:]))
    if arguments.command == "demo":
        demo.run(arguments.steps)
    elif arguments.command == "check":
        sys.exit(0 if check.run() else 1)
    else:
        _run(run, arguments)


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    is_module = arguments.module is not None
    # argparse ends the first list at a "--" among the module's own arguments.
    words = [*(arguments.module or ()), *arguments.script]
    words = ["--cache" if type(word) is _BareCache else word for word in words]
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        parser.error("name a script, or a module after -m")
    given = {name: value for name in _FIELDS if (value := getattr(arguments, name)) is not None}
    try:
        options = Options.load(arguments.options) if arguments.options else Options()
        options = options.replace(**given)
        # The script may change directory.
        files = {name: getattr(arguments, name) for name in ("options", "report")}
        files = {name: path.absolute() for name, path in files.items() if path}
        target = ["-m", words[0]] if is_module else [os.path.abspath(words[0])]
        ranks = Ranks([_as_flag(*each) for each in (given | files).items()], target)
        report = run.open_scope(options, files.get("report"), ranks)
        sys.argv[:] = words
        module = (script.find_module if is_module else script.find_script)(words[0])
    except (ShimError, OSError) as error:
        parser.error(str(error))
    if is_module:
        sys.argv[0] = module.__file__ or words[0]
    atexit.register(report)  # Handlers run last to first, so this follows the script's own.
    try:
        script.execute(module)
    except Exception as error:
        default_device.explain(error, since=0.0, way_out="run it with --backend cpu")
        raise


def _as_flag(name: str, value: object) -> str:
    flag = name.replace("_", "-")
    if isinstance(value, bool) and name != "cache":
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag}={value}"


def _with_cache_marked(words: list[str]) -> list[str]:
    return [
        _BareCache("--cache=true") if word == "--cache" and not _SIZE.fullmatch(after) else word
        for word, after in itertools.pairwise([*words, ""])
    ]


def _size(text: str) -> int | str:
    return _FLAGS.get(text.lower(), _int_or_text(text))


def _int_or_text(text: str) -> int | str:
    try:
        return int(text)
    except ValueError:
        return text


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
