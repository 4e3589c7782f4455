"""A benchmark as bars: one panel for each figure, one bar for each engine."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jiuzhang_cli.inspection.benchmarks.results import OURS, figure_text
from jiuzhang_cli.inspection.figures import BLUE, GREY, save_figure


class Bar(NamedTuple):
    engine: str
    typical: float
    runs: list[float]

    @property
    def end(self) -> float:
        return max([self.typical, *self.runs])


def save_plot(report: dict[str, Any], path: Path) -> None:
    panels = _panels(report)
    heights = [len(bars) + 0.3 for bars in panels.values()]
    figure = Figure(figsize=(7.5, 0.5 + 0.26 * sum(heights) + 0.35 * len(panels)), layout="constrained")
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, bars) in zip(column, panels.items(), strict=True):
        _draw_panel(axes, title, bars)
    figure.suptitle("Less is better. Ticks mark single runs.", fontsize=9)
    save_figure(figure, path, dpi=130)


def _panels(report: dict[str, Any]) -> dict[str, list[Bar]]:
    """Group the bars under their panels' titles."""
    titles = {result["name"]: f"{result['name']} ({result['unit']})" for result in report["results"]}
    panels = defaultdict(list)
    for result in report["results"]:
        panels[titles[result["name"]]].append(Bar(result["engine"], result["typical"], result["runs"]))
    for change in report.get("baseline", ()):
        panels[titles[change["name"]]].append(Bar("baseline", change["before"], []))
    return panels


def _draw_panel(axes: Axes, title: str, bars: list[Bar]) -> None:
    longest = max(bar.end for bar in bars) or 1
    for row, bar in enumerate(bars):
        axes.barh(bar.engine, bar.typical, color=BLUE if bar.engine.startswith(OURS) else GREY)
        axes.plot(bar.runs, [row] * len(bar.runs), "k|", markersize=5)
        axes.text(bar.end + 0.01 * longest, row, figure_text(bar.typical), va="center", size=8)
    axes.set(xlim=(0, 1.12 * longest), xticks=[], ylim=(len(bars) - 0.5, -0.5))
    axes.set_title(title, loc="left", fontsize=9)
    axes.tick_params(labelsize=8, length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
