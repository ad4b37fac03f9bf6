"""`python -m benchmarks [workload ...]`"""

import argparse
import functools
import gc
import json
import os
import statistics
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import shim
from benchmarks import as_written, hardware, images, measure, storage, trainer, workloads
from benchmarks.contenders import PEERS, contenders, missing_peers
from benchmarks.studies import STUDIES
from benchmarks.workloads import Workload

Row = dict[str, Any]
WORKLOADS: dict[str, Callable[[bool, torch.device], Workload]] = {
    "frames": lambda tiny, device: Workload(workloads.Frames(tiny), 64),
    "tokens": lambda tiny, device: Workload(workloads.Tokens(tiny), 32),
    "tabular": lambda tiny, device: workloads.tabular(tiny),
    "arrow": lambda tiny, device: workloads.arrow(tiny),
    "arrow-ragged": lambda tiny, device: workloads.arrow_ragged(tiny),
    "jpeg": lambda tiny, device: Workload(workloads.Jpegs(tiny), 2 if tiny else 64, is_random=True),
    "jpeg-device": workloads.jpeg_device,
    "resnet18": workloads.resnet18,
    "hf-trainer": lambda tiny, device: workloads.arrow(tiny, in_trainer=True),
    **{name: functools.partial(as_written.build, name) for name in as_written.NAMES},
    **{name: functools.partial(images.build, name) for name in images.NAMES},
    **{name: functools.partial(storage.build, name) for name in storage.NAMES},
}
# One workload leaves an audit hook in the process, which would slow whatever came after it.
NAMES = sorted([*WORKLOADS, *STUDIES], key=lambda name: name == "folder-slow")


def _arguments() -> argparse.Namespace:
    cores = os.cpu_count() or 1
    counts = sorted({0, 1, 2} if cores <= 4 else {0, 2, cores // 4, cores // 2, cores - 2})
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(NAMES)}; default all")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--workers", type=int, nargs="+", default=counts, help="counts to try")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="may be none")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="least length of a round")
    parser.add_argument("--json", type=Path, help="save the results here")
    parser.add_argument("--tiny", action="store_true", help="only show that everything runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(NAMES):
        parser.error(f"no workload is called {unknown.pop()!r}; use {', '.join(NAMES)}")
    if arguments.tiny:
        arguments.rounds, arguments.seconds = 1, 0
    return arguments


def _run(name: str, arguments: argparse.Namespace) -> list[Row]:
    torch.manual_seed(0)
    device = arguments.device
    workload = WORKLOADS[name](arguments.tiny, device)
    field = contenders(workload, arguments.peers, arguments.workers, device)
    for contender in field:
        measure.check(contender, workload, device)
    time_round = trainer.time_round if workload.in_trainer else measure.time_round
    # Taking turns spreads the machine's slow spells over everybody.
    rounds = [
        [time_round(contender, workload, device, arguments.seconds) for contender in field]
        for _ in range(arguments.rounds)
    ]
    rows = []
    for contender, results in zip(field, zip(*rounds, strict=True), strict=True):
        medians = map(statistics.median, zip(*results, strict=True))
        rates = [result.samples_per_second for result in results]
        row = dict(zip(measure.Round._fields, medians, strict=True))
        rows.append({"name": str(contender), **vars(contender), **row, "rounds": rates})
    return rows


def _ratios(rows: list[Row]) -> dict[str, float]:
    auto = next(row["samples_per_second"] for row in rows if row["auto"])
    rows = [row for row in rows if not row["auto"]]

    def best(libraries: tuple[str, ...], workers: int | None = None) -> float:
        chosen = [r for r in rows if r["library"] in libraries and workers in (None, r["workers"])]
        return float(max((row["samples_per_second"] for row in chosen), default=0))

    ratios = {"auto against our best count": auto / best(("shim",))}
    if not best(PEERS):
        return ratios
    ratios["best against best peer"] = best(("shim",)) / best(PEERS)
    ratios["auto against best peer"] = auto / best(PEERS)
    # DALI has other pixels and needs other code, so it gets ratios of its own.
    for label, peers in (("", PEERS[:-1]), (", against DALI", PEERS[-1:])):
        for count in sorted({row["workers"] for row in rows if row["library"] in peers}):
            if ours := best(("shim",), count):
                ratios[f"{count} workers each{label}"] = ours / best(peers, count)
    if limit := best(("limit",)):
        ratios["against the limit"] = best(("shim",)) / limit
        ratios["best peer against the limit"] = best(PEERS) / limit
    return ratios


def _print(name: str, rows: list[Row], ratios: dict[str, float]) -> None:
    print(f"\n{name:<30} samples/s  spread    GB/s  CPU s/M  peak MB  first batch")
    for row in rows:
        rate = row["samples_per_second"]
        spread = (max(row["rounds"]) - min(row["rounds"])) / rate
        print(
            f"  {row['name']:<28}{rate:>10,.0f}{spread:>8.0%}{row['gigabytes_per_second']:>8.2f}"
            f"{row['cpu_seconds_per_million']:>9.0f}{row['peak_megabytes']:>9,.0f}"
            f"{row['first_batch_seconds']:>11.3f} s"
        )
    print("  " + "; ".join(f"{label}: {ratio:.2f}x" for label, ratio in ratios.items()), flush=True)


def _scope_microseconds() -> float:
    def enter_and_leave() -> None:
        with shim.to_device_dataloader(seed=0):
            pass

    return min(timeit.repeat(enter_and_leave, number=1000, repeat=5)) * 1000


def main() -> None:
    arguments = _arguments()
    warnings.filterwarnings("ignore", message=".*set_vital.*")  # torchdata's, for every loader.
    warnings.filterwarnings("ignore", message="This DataLoader will create")
    saved: dict[str, Any] = {
        "hardware": hardware.describe(arguments.device),
        "torch": torch.__version__,
    }
    print(f"{saved['hardware']}; torch {saved['torch']}")
    if missing := missing_peers():
        print(f"Not installed, so not compared: {', '.join(missing)}. See docs/benchmarks.md.")
    saved["scope_microseconds"] = _scope_microseconds()
    print(f"Entering and leaving a scope: {saved['scope_microseconds']:.0f} us")
    saved |= {"rounds": arguments.rounds, "workloads": {}, "studies": {}}
    for name in filter((arguments.workloads or NAMES).__contains__, NAMES):
        if arguments.tiny:
            gc.freeze()  # Each round begins with a collection, which would take most of the time.
        if name in STUDIES:
            settings = arguments.tiny, arguments.device, arguments.rounds, arguments.seconds
            figures = saved["studies"][name] = STUDIES[name](*settings)
            print(f"\n{name}", *(f"{k:<50}{v:>10,.1f}" for k, v in figures.items()), sep="\n  ")
        else:
            rows = _run(name, arguments)
            saved["workloads"][name] = {"rows": rows, "ratios": _ratios(rows)}
            _print(name, rows, _ratios(rows))
        if arguments.json:
            arguments.json.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
