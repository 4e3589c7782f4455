"""Levels and memory over the steps of a run."""

from typing import NamedTuple

from jiuzhang_cli.inspection.tracing.recorder import Record
from jiuzhang_cli.units import format_bytes

MOST_POINTS = 4096
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999999", "#000000")


class Point(NamedTuple):
    step: int
    stage: str
    level: int
    cache_level: int
    live_bytes: int
    reserved_bytes: int

    def merged(self, later: "Point") -> "Point":
        return Point(self.step, (later if later.level > self.level else self).stage, *map(max, self[2:], later[2:]))


class Series:
    """Neighbouring points merge into their maxima as the run grows, so memory stays flat and no peak is lost."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.steps, self.stride, self.cache_level = 0, 1, 0

    def __call__(self, record: Record, _: object) -> None:
        (written,) = record["writes"]
        is_cache = written["role"] == "cache"
        self.cache_level = written["level"] if is_cache else self.cache_level
        levels = (0 if is_cache else written["level"], self.cache_level)
        point = Point(self.steps, record["stage"], *levels, record["live_bytes"], record["reserved_bytes"])
        self.points.append(self.points.pop().merged(point) if self.steps % self.stride else point)
        self.steps += 1
        if self.steps == self.stride * MOST_POINTS:
            self.points, self.stride = list(map(Point.merged, self.points[::2], self.points[1::2])), 2 * self.stride

    def plot(self, title: str, format: str) -> bytes:
        from matplotlib.figure import Figure
        from matplotlib.ticker import FuncFormatter

        from jiuzhang_cli.inspection.figures import literal_text, saved

        figure, points = Figure(figsize=(9, 5.5), layout="constrained"), self.points
        levels, memory = figure.subplots(2, sharex=True)
        steps = [point.step for point in points]
        for index, stage in enumerate(dict.fromkeys(point.stage for point in points)):
            own = [point for point in points if point.stage == stage and point.level]
            colour = COLOURS[index % len(COLOURS)]
            levels.plot([p.step for p in own], [p.level for p in own], ".", markersize=2.5, color=colour, label=stage)
        if cached := [point for point in points if point.cache_level]:
            levels.step(
                [p.step for p in cached],
                [p.cache_level for p in cached],
                "k",
                where="post",
                linewidth=1.2,
                label="each cache",
            )
        levels.set(yscale="log", ylabel="level of the pond written")
        levels.set_title(title, fontsize=11, **literal_text())
        levels.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8, markerscale=3)

        memory.fill_between(steps, [p.live_bytes for p in points], step="post", color=COLOURS[4], label="live")
        memory.step(steps, [p.reserved_bytes for p in points], where="post", color=COLOURS[0], label="reserved")
        peak = max(points, key=lambda point: (point.reserved_bytes, point.live_bytes))
        memory.plot(peak.step, peak.reserved_bytes, "o", color=COLOURS[5], clip_on=False)
        label = f"peak {format_bytes(peak.reserved_bytes)}, in {peak.stage}"
        side = "right" if 2 * peak.step > self.steps else "left"
        memory.annotate(label, (peak.step, peak.reserved_bytes), (0, 7), textcoords="offset points", ha=side)
        memory.set(xlabel="step", ylabel="memory", ylim=(0, 1.18 * peak.reserved_bytes))
        memory.yaxis.set_major_formatter(FuncFormatter(lambda value, _: format_bytes(value) if value else "0"))
        memory.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
        return saved(figure, format, dpi=130)
