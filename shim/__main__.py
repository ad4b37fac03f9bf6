"""The command line: `python -m shim`."""

import argparse

from shim import demo


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shim")
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser("demo", help="train a small model with torch's loader, then ours")
    show.add_argument("--steps", type=_positive, default=demo.STEPS, help="steps in each run")
    demo.run(parser.parse_args().steps)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


if __name__ == "__main__":
    main()
