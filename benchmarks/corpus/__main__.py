"""`python -m benchmarks.corpus [dataset ...]`"""

import argparse
import dataclasses
import json
import os
import statistics
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

# Libraries read these as they are imported. CPU time is only comparable on one thread.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["OPENCV_FOR_THREADS_NUM"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import torch

from benchmarks import hardware, photographs
from benchmarks.corpus import chart, media, rows
from benchmarks.corpus.measure import Builder, Result, measure

GROUPS: dict[str, dict[str, Builder]] = {"media": media.CASES, "rows": rows.CASES}
_RATIOS = ("default", "cold", "warm")
_OWN_PHOTOGRAPHS = 160


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.corpus")
    parser.add_argument("names", nargs="*", help="media, rows, or single datasets; default all")
    parser.add_argument("--photos", help="a folder of class folders; default generated JPEGs")
    parser.add_argument("--data", help="keep the datasets' files in this folder")
    parser.add_argument("--seconds", type=float, default=2.0, help="torch's least time for each")
    parser.add_argument("--no-cache", action="store_true", help="leave out cache=True")
    parser.add_argument("--json", type=Path, help="save the results here")
    parser.add_argument("--chart", type=Path, help="draw every dataset's ratio here")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in (*GROUPS, *media.CASES, *rows.CASES):
            parser.error(f"no dataset is called {name!r}; benchmarks/corpus has their names")
    return arguments


def _print_result(name: str, result: Result) -> None:
    parts = [f"{name:30}", "equal  " if result.equal else "DIFFERS", f"{result.torch_ms:7.2f} ms"]
    for label in _RATIOS:
        if (ratio := getattr(result, label)) is not None:
            parts.append(f"{label} {ratio:5.2f}x")
    print(*parts, result.path[:60], sep="  ", flush=True)


def _print_summary(group: str, results: list[Result]) -> None:
    for label in _RATIOS:
        ratios = [getattr(result, label) for result in results]
        if ratios and None not in ratios:
            print(
                f"{group}, {label}: median {statistics.median(ratios):.2f}x, geometric mean "
                f"{statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x"
            )


def _measure_group(group: str, arguments: argparse.Namespace, folder: str) -> dict[str, Result]:
    results = {}
    for name, builder in GROUPS[group].items():
        if arguments.names and not {group, name} & set(arguments.names):
            continue
        try:
            results[name] = measure(builder, folder, arguments.seconds, not arguments.no_cache)
        except ImportError as error:
            print(f"{name:30}  not run: {error}")
        else:
            _print_result(name, results[name])
    _print_summary(group, list(results.values()))
    return results


def main() -> None:
    arguments = _arguments()
    warnings.simplefilter("ignore")
    os.environ["PHOTOS"] = arguments.photos or photographs.generated(_OWN_PHOTOGRAPHS)
    saved: dict[str, Any] = {"hardware": hardware.describe(torch.device("cpu")), "groups": {}}
    is_equal = True
    with tempfile.TemporaryDirectory() as scratch:
        for group in GROUPS:
            results = _measure_group(group, arguments, arguments.data or scratch)
            saved["groups"][group] = {name: dataclasses.asdict(r) for name, r in results.items()}
            is_equal &= all(result.equal for result in results.values())
    if arguments.json:
        arguments.json.write_text(json.dumps(saved, indent=1) + "\n")
    if arguments.chart:
        chart.draw(saved, arguments.chart)
    sys.exit(0 if is_equal else 1)


if __name__ == "__main__":
    main()
