"""The chart of every dataset's ratio."""

from pathlib import Path
from typing import Any

_TICKS = (0.5, 1, 2, 5, 10, 20, 50)


def draw(saved: dict[str, Any], chart: Path) -> None:
    """Draw a panel for each group, with a bar for default options and a dot for a warm cache."""
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 9})
    groups = {name: results for name, results in saved["groups"].items() if results}
    height = 1.6 + 0.24 * max(map(len, groups.values()))
    figure, panels = plt.subplots(
        ncols=len(groups), figsize=(5.5 * len(groups), height), layout="constrained", squeeze=False
    )
    for axes, (group, results) in zip(panels[0], groups.items(), strict=True):
        _draw_group(axes, results)
        axes.set_title(group, loc="left")
    panels[0, 0].legend(loc="lower right", frameon=False)
    figure.supxlabel(f"Times as fast as torch's loader, with no workers, on {saved['hardware']}")
    figure.savefig(chart, metadata={"Date": None} if chart.suffix == ".svg" else None)


def _draw_group(axes: Any, results: dict[str, dict[str, Any]]) -> None:
    names = sorted(results, key=lambda name: results[name]["default"])
    ratios = [results[name]["default"] for name in names]
    labels = [f"{name}  {ratio:.2f}x" for name, ratio in zip(names, ratios, strict=True)]
    # Bars start from parity, so a loss points the other way.
    lengths = [ratio - 1 for ratio in ratios]
    axes.barh(labels, lengths, left=1, color="#2f6fb0", label="default options")
    warm = [results[name]["warm"] for name in names]
    if None not in warm:
        axes.scatter(warm, labels, color="#d9822b", s=14, zorder=2, label="cache=True, warm")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick}x" for tick in _TICKS])
    axes.set_xlim(left=0.7)
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
