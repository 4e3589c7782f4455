"""Levels and memory over the steps of a run."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jiuzhang_cli.inspection.figures import (
    BLUE,
    LEGEND_AT_RIGHT,
    SERIES_COLOURS,
    SKY_BLUE,
    VERMILION,
    literal_text,
    save_figure,
)
from jiuzhang_cli.inspection.tracing.recorder import Record
from jiuzhang_cli.units import format_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_POINTS = 4096
STAGE_COLOURS = (*SERIES_COLOURS, VERMILION, "#999999", "#000000")


class Point(NamedTuple):
    step: int  # counted from the start of the run
    stage: str
    level: int  # of the pond written, or 0 if that is a cache
    cache_level: int
    live_bytes: int
    reserved_bytes: int

    def merged(self, later: "Point") -> "Point":
        return Point(
            step=self.step,
            stage=later.stage if later.level > self.level else self.stage,
            level=max(self.level, later.level),
            cache_level=max(self.cache_level, later.cache_level),
            live_bytes=max(self.live_bytes, later.live_bytes),
            reserved_bytes=max(self.reserved_bytes, later.reserved_bytes),
        )


class Series:
    """Neighbouring points merge into their maxima as the run grows, so memory stays flat and no peak is lost."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.steps = 0
        self.steps_per_point = 1
        self.cache_level = 0

    def __call__(self, record: Record, event: object) -> None:
        (written,) = record["writes"]
        is_cache = written["role"] == "cache"
        if is_cache:
            self.cache_level = written["level"]
        level = 0 if is_cache else written["level"]
        point = Point(
            self.steps, record["stage"], level, self.cache_level, record["live_bytes"], record["reserved_bytes"]
        )
        if self.steps % self.steps_per_point:
            point = self.points.pop().merged(point)
        self.points.append(point)
        self.steps += 1
        if self.steps == self.steps_per_point * MOST_POINTS:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points = [earlier.merged(later) for earlier, later in pairs]
            self.steps_per_point *= 2

    def save_plot(self, path: Path, title: str) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 5.5), layout="constrained")
        levels, memory = figure.subplots(2, sharex=True)
        levels.set_title(title, fontsize=11, **literal_text())
        self._draw_levels(levels)
        self._draw_memory(memory)
        save_figure(figure, path, dpi=130)

    def _draw_levels(self, axes: "Axes") -> None:
        stages = dict.fromkeys(point.stage for point in self.points)
        for index, stage in enumerate(stages):
            levels = {point.step: point.level for point in self.points if point.stage == stage and point.level}
            colour = STAGE_COLOURS[index % len(STAGE_COLOURS)]
            axes.plot(list(levels), list(levels.values()), ".", markersize=2.5, color=colour, label=stage)
        cached = {point.step: point.cache_level for point in self.points if point.cache_level}
        if cached:
            axes.step(list(cached), list(cached.values()), "k", where="post", linewidth=1.2, label="each cache")
        axes.set(yscale="log", ylabel="level of the pond written")
        axes.legend(markerscale=3, **LEGEND_AT_RIGHT)

    def _draw_memory(self, axes: "Axes") -> None:
        steps = [point.step for point in self.points]
        live = [point.live_bytes for point in self.points]
        reserved = [point.reserved_bytes for point in self.points]
        axes.fill_between(steps, live, step="post", color=SKY_BLUE, label="live")
        axes.step(steps, reserved, where="post", color=BLUE, label="reserved")

        peak = max(self.points, key=lambda point: (point.reserved_bytes, point.live_bytes))
        label = f"peak {format_bytes(peak.reserved_bytes)}, in {peak.stage}"
        side = "right" if 2 * peak.step > self.steps else "left"
        axes.plot(peak.step, peak.reserved_bytes, "o", color=VERMILION, clip_on=False)
        axes.annotate(label, (peak.step, peak.reserved_bytes), (0, 7), textcoords="offset points", ha=side)

        axes.set(xlabel="step", ylabel="memory", ylim=(0, 1.18 * peak.reserved_bytes))
        axes.yaxis.set_major_formatter(lambda value, position: format_bytes(value) if value else "0")
        axes.legend(**LEGEND_AT_RIGHT)
