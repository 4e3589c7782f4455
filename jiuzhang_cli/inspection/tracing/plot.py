"""The picture of a run's water levels: a tank for each pond, and under them the memory, all against the steps."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jiuzhang_cli.inspection.figures import BLUE, GREEN, ORANGE, literal_text, save_figure
from jiuzhang_cli.inspection.tables import shortened
from jiuzhang_cli.inspection.tracing.levels import (
    CACHES,
    CACHES_RESERVED,
    FIRST_TANK,
    SCRATCH,
    SCRATCH_RESERVED,
    WEIGHTS,
    Levels,
    Section,
    Tank,
)
from jiuzhang_cli.units import format_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Lengths are in inches.
WIDTH = 11.0
LEFT, RIGHT, TOP, BOTTOM = 2.7, 0.75, 0.7, 0.5
SCRATCH_HEIGHT = 0.17
CACHE_HEIGHT = 0.42
MEMORY_HEIGHT = 0.5
HEADING_HEIGHT = 0.26
GAP = 0.04
THINNEST_WATER = 0.012  # so that a pond with anything in it does not look dry
LONGEST_NAME = 42
MOST_DRAWN_COLUMNS = 900  # each is then at least a pixel wide
EMPTY = "#EEF2F5"
INK = "#333333"
FAINT_INK = "#777777"


class Strip(NamedTuple):
    """A tank as it is drawn. Its figures have a value for each column of the run."""

    name: str
    height: float
    colour: str
    capacity: int
    held: np.ndarray
    reserved: np.ndarray | None = None


def save_levels_plot(levels: Levels, path: Path, title: str) -> None:
    from matplotlib.figure import Figure

    bounds = _section_bounds(levels.sections)
    edges, columns = _drawn_columns(levels.sections, bounds)
    headed = {**_pond_strips(levels.tanks, columns[FIRST_TANK:]), "memory": _memory_strips(columns)}
    height = sum(HEADING_HEIGHT + sum(strip.height + GAP for strip in strips) for strips in headed.values())
    figure = Figure(figsize=(WIDTH, TOP + height + BOTTOM))
    whole = figure.get_figheight()
    axes = figure.add_axes((LEFT / WIDTH, BOTTOM / whole, 1 - (LEFT + RIGHT) / WIDTH, height / whole))
    axes.set(xlim=(0, 1), ylim=(0, height), yticks=[], frame_on=False)

    top = height
    for heading, strips in headed.items():
        top -= HEADING_HEIGHT
        _label(axes, heading, top + 0.09, weight="bold")
        for strip in strips:
            top -= strip.height + GAP
            _draw_strip(axes, strip, edges, top + GAP)
    _draw_sections(axes, levels, bounds, height)
    axes.text(1.008, height - HEADING_HEIGHT + 0.09, "capacity", fontsize=8, color=FAINT_INK, va="center")
    peak = f"peak memory {format_bytes(levels.peak.nbytes)}, in {levels.peak.stage}"
    figure.text(0.012, 1 - 0.28 / whole, f"Water levels of {title}", fontsize=12, weight="bold", **literal_text())
    figure.text(0.988, 1 - 0.28 / whole, f"{levels.steps:,} steps; {peak}", fontsize=9, ha="right", color=INK)
    save_figure(figure, path, dpi=130)


def _pond_strips(tanks: Sequence[Tank], held: np.ndarray) -> dict[str, list[Strip]]:
    """Give the strips by heading: each stage's scratch ponds, and then all the caches."""
    headed: dict[str, list[Strip]] = {}
    has_one_stage = len({tank.stage for tank in tanks}) == 1
    for tank, values in sorted(zip(tanks, held, strict=False), key=lambda pair: pair[0].is_cache):
        if tank.is_cache:
            headed.setdefault("caches", []).append(Strip(tank.name, CACHE_HEIGHT, GREEN, tank.capacity, values))
        else:
            heading = "scratch ponds" if has_one_stage else tank.stage
            headed.setdefault(heading, []).append(Strip(tank.name, SCRATCH_HEIGHT, BLUE, tank.capacity, values))
    return headed


def _memory_strips(columns: np.ndarray) -> list[Strip]:
    """Make a strip for each kind of memory. Each has a scale of its own, since the weights would dwarf the rest."""
    kinds = [
        ("weights", ORANGE, WEIGHTS, WEIGHTS),
        ("caches", GREEN, CACHES, CACHES_RESERVED),
        ("scratch", BLUE, SCRATCH, SCRATCH_RESERVED),
    ]
    return [
        Strip(name, MEMORY_HEIGHT, colour, int(columns[reserved].max()), columns[held], columns[reserved])
        for name, colour, held, reserved in kinds
        if columns[reserved].any()
    ]


def _section_bounds(sections: Sequence[Section]) -> np.ndarray:
    """Share out the width, so that a short section can be read beside one that has a thousand times its steps."""
    widths = [np.clip(section.steps**0.5, 15, 40) for section in sections]
    for index, (section, following) in enumerate(zip(sections, sections[1:], strict=False)):
        if section.detail and following.detail:  # the enlarged layers
            widths[index] = 32
    return np.asarray(np.cumsum([0, *widths]) / sum(widths))


def _drawn_columns(sections: Sequence[Section], bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the columns' edges, and their figures as [figures, columns]. Those too thin to see merge into maxima."""
    edges = []
    columns = []
    for section, left, right in zip(sections, bounds, bounds[1:], strict=False):
        merged = ceil(len(section.columns) / ((right - left) * MOST_DRAWN_COLUMNS))
        firsts = np.arange(0, len(section.columns), merged)
        edges.append(left + (right - left) * firsts * section.steps_per_column / section.steps)
        columns.append(np.maximum.reduceat(section.columns, firsts))
    return np.append(np.concatenate(edges), 1), np.concatenate(columns).T


def _draw_strip(axes: "Axes", strip: Strip, edges: np.ndarray, floor: float) -> None:
    axes.fill_between([0, 1], floor, floor + strip.height, color=EMPTY, linewidth=0)
    if strip.reserved is not None:
        _fill(axes, edges, floor, strip.height * strip.reserved / strip.capacity, strip.colour, alpha=0.25)
    depths = np.where(strip.held > 0, np.maximum(strip.height * strip.held / strip.capacity, THINNEST_WATER), 0)
    _fill(axes, edges, floor, depths, strip.colour, alpha=1)
    middle = floor + strip.height / 2
    _label(axes, shortened(strip.name, LONGEST_NAME), middle)
    axes.text(1.008, middle, format_bytes(strip.capacity), fontsize=8, color=FAINT_INK, va="center")


def _fill(axes: "Axes", edges: np.ndarray, floor: float, depths: np.ndarray, colour: str, alpha: float) -> None:
    """Draw each stretch of one depth as one step, which keeps a vector file small."""
    starts = np.flatnonzero(np.diff(depths, prepend=-1))
    steps = np.append(edges[starts], 1)
    axes.stairs(floor + depths[starts], steps, baseline=floor, fill=True, color=colour, alpha=alpha, lw=0, snap=False)


def _label(axes: "Axes", text: str, height: float, weight: str = "normal") -> None:
    axes.text(-0.008, height, text, fontsize=8, color=INK, ha="right", va="center", weight=weight, **literal_text())


def _draw_sections(axes: "Axes", levels: Levels, bounds: np.ndarray, height: float) -> None:
    """Name each section above, and count the steps below."""
    for section, left, right in zip(levels.sections, bounds, bounds[1:], strict=False):
        stages, detail = _section_words(section)
        middle = (left + right) / 2
        axes.text(middle, height + 0.03, stages, fontsize=8, color=INK, ha="center", weight="bold")
        axes.text(middle, height - 0.14, detail, fontsize=7.5, color=FAINT_INK, ha="center")
    axes.vlines(bounds[1:-1], 0, height + 0.15, color=FAINT_INK, linewidth=0.6, clip_on=False)
    first_steps = [*(section.first_step for section in levels.sections), levels.steps]
    axes.set_xticks(bounds, [f"{step:,}" for step in first_steps], fontsize=8, color=INK)
    axes.set_xlabel("step (each section has a scale of its own; pale memory is reserved, and not in use)", fontsize=8)


def _section_words(section: Section) -> tuple[str, str]:
    stages = list(section.runs)
    runs = sum(section.runs.values())
    later = "1 more run" if runs == 1 else f"{runs:,} more runs"
    names = stages[0] if len(stages) == 1 else f"{max(stages, key=section.runs.__getitem__)}, ..."
    return names, later if section.holds_later_runs else section.detail or "first run"
