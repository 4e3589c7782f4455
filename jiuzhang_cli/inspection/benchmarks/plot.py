"""A benchmark as bars: one panel for each figure, one bar for each engine."""

from itertools import groupby
from typing import Any

from matplotlib.figure import Figure

from jiuzhang_cli.inspection.benchmarks.results import OURS
from jiuzhang_cli.inspection.figures import saved


def plot(report: dict[str, Any], format: str) -> bytes:
    before = {change["name"]: change["before"] for change in report.get("baseline", ())}
    panels = []
    for name, group in groupby(report["results"], key=lambda result: result["name"]):
        results = list(group)
        bars = [(result["engine"], result["typical"], result["runs"]) for result in results]
        panels.append(
            (f"{name} ({results[0]['unit']})", bars + ([("baseline", before[name], [])] if name in before else []))
        )
    heights = [len(bars) + 0.3 for _, bars in panels]
    figure = Figure(figsize=(7.5, 0.5 + 0.26 * sum(heights) + 0.35 * len(panels)), layout="constrained")
    for axes, (title, bars) in zip(
        figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0], panels, strict=True
    ):
        longest = max(max([value, *runs]) for _, value, runs in bars) or 1
        for row, (engine, value, runs) in enumerate(bars):
            axes.barh(engine, value, color="#0072B2" if engine.startswith(OURS) else "#BBBBBB")
            axes.plot(runs, [row] * len(runs), "k|", markersize=5)
            axes.text(
                max([value, *runs]) + 0.01 * longest,
                row,
                f"{value:,.0f}" if value >= 100 else f"{value:.3g}",
                va="center",
                size=8,
            )
        axes.set(xlim=(0, 1.12 * longest), xticks=[], ylim=(len(bars) - 0.5, -0.5))
        axes.set_title(title, loc="left", fontsize=9)
        axes.tick_params(labelsize=8, length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Less is better. Ticks mark single runs.", fontsize=9)
    return saved(figure, format, dpi=130)
