"""`python -m benchmarks.chart results.json chart.svg`: the README's chart."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def draw(results: Path, chart: Path) -> None:
    saved = json.loads(results.read_text())
    ratios = {
        name: workload["ratios"]["best against best peer"]
        for name, workload in saved["workloads"].items()
    }
    names = sorted(ratios, key=ratios.__getitem__)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart"})
    figure, axes = plt.subplots(figsize=(7.5, 1.3 + 0.3 * len(names)), layout="constrained")
    # Bars start from parity, so a loss points the other way.
    bars = axes.barh(names, [ratios[name] - 1 for name in names], left=1, color="#2f6fb0")
    for bar, name in zip(bars, names, strict=True):
        label = f" {ratios[name]:.{2 if ratios[name] < 2 else 1}f}x"
        axes.text(max(ratios[name], 1), bar.get_center()[1], label, va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_xlim(min(0.8, *ratios.values()), 1.6 * max(ratios.values()))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("Samples/s against the best peer, each with its best settings", loc="left")
    axes.set_xlabel(f"Log scale. Measured on {saved['hardware']}")
    figure.savefig(chart, metadata={"Date": None} if chart.suffix == ".svg" else None)


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
