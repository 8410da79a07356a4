"""Draws the results as bars."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(results: dict[str, Any], path: Path) -> None:
    races = results["races"]
    rows = -(-len(races) // 2)
    figure = Figure(figsize=(9, 0.4 + 1.55 * rows), layout="constrained")
    figure.suptitle(f"One guarded step on {results['hardware']}: shorter is better", fontsize=11)
    for n, (title, race) in enumerate(races.items(), 1):
        times = {name: row["median_ms"] for name, row in race["contenders"].items() if "median_ms" in row}
        first, axes = next(iter(times.values())), figure.add_subplot(rows, 2, n)
        bars = axes.barh(
            list(times), times.values(), color=["#c2410c" if "recipe" in name else "#94a3b8" for name in times]
        )
        axes.bar_label(bars, [f"{ms:.3g} ms ({ms / first:.1f}x)" for ms in times.values()], padding=3, fontsize=8)
        axes.set(xticks=[], xlim=(0, 1.45 * max(times.values())))
        axes.set_title(title, loc="left", fontsize=10)
        axes.tick_params(length=0, labelsize=9)
        axes.invert_yaxis()
        axes.spines[:].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "recipe"}):
        figure.savefig(path, metadata={"Date": None})
