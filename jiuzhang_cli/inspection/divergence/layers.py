"""A comparison's errors, layer by layer, as a table and as a plot."""

import re
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jiuzhang_cli.inspection.figures import (
    LEGEND_AT_RIGHT,
    SERIES_COLOURS,
    VERMILION,
    literal_text,
    save_figure,
)
from jiuzhang_cli.inspection.tables import shortened, table
from jiuzhang_cli.inspection.tracing.diff import Finding

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LONGEST_NAME = 46
MOST_LABELS = 48
# Equal values have no place on a logarithmic axis, so they are drawn here, below float32's rounding.
SMALLEST_DRAWN = 1e-9
STAGE_COLOURS = (*SERIES_COLOURS, "#999999", "#000000")


class Layer(NamedTuple):
    part: str
    name: str
    findings: list[Finding]  # in the order of the run

    @property
    def first_error(self) -> float:
        """Return the largest error in the layer's first run. Later runs inherit the errors of every later layer."""
        first = self.findings[0].at
        return max(found.error for found in self.findings if found.at.key[:2] == first.key[:2])

    @property
    def largest_error(self) -> float:
        return max(found.error for found in self.findings)

    @property
    def differing(self) -> int:
        return sum(bool(found.fault) for found in self.findings)

    def as_json(self) -> dict[str, Any]:
        counts = {"compared": len(self.findings), "differing": self.differing}
        errors = {"first_error": self.first_error, "largest_error": self.largest_error}
        return {"part": self.part, "layer": self.name, **counts, **errors}


def by_layer(findings: list[Finding]) -> list[Layer]:
    """Group findings by part and layer, in the order in which the layers end. A backend may start some early."""
    parts: dict[str, dict[str, list[Finding]]] = defaultdict(dict)
    for finding in findings:
        layers = parts[finding.at.domain]
        name = layer_name(finding.at.pond, finding.at.machine)
        layers[name] = layers.pop(name, [])  # which moves it to the end
        layers[name].append(finding)
    return [Layer(part, name, found) for part, layers in parts.items() for name, found in layers.items()]


def layer_name(pond: str, machine: str) -> str:
    """Cut a pond's name after its first number, or else drop the ending that says which step of the layer wrote it."""
    if numbered := re.match(r".*?\.\d+(?=[.:]|$)", pond):
        return numbered[0]
    return re.sub(r"(?<=.):input$", "", pond).removesuffix(f".{machine}")


def layer_table(layers: list[Layer]) -> str:
    rows = []
    for part, group in groupby(layers, key=lambda layer: layer.part):
        rows.append([shortened(part or "layer", LONGEST_NAME), "differing", "first run", "any run"])
        for layer in group:
            counts = f"{layer.differing}/{len(layer.findings)}"
            errors = [f"{error:.1e}" for error in (layer.first_error, layer.largest_error)]
            rows.append([shortened(layer.name, LONGEST_NAME), counts, *errors])
        rows.append([""] * len(rows[0]))
    return table(rows, left=1)


def label_layers(axes: "Axes", names: list[str]) -> None:
    labelled = range(0, len(names), len(names) // MOST_LABELS + 1)
    endings = [".".join(names[place].split(".")[-3:]) for place in labelled]
    axes.set_xticks(labelled, endings, rotation=90, fontsize=7, **literal_text())


def save_error_plot(layers: list[Layer], first: Finding | None, tolerance: float, title: str, path: Path) -> None:
    """Plot a dot for each pond that was compared, over its layer."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.subplots()
    dots: dict[str, list[tuple[int, float]]] = defaultdict(list)  # by stage
    for place, layer in enumerate(layers):
        for finding in layer.findings:
            dot = (place, max(finding.error, SMALLEST_DRAWN))
            dots[finding.at.stage].append(dot)
            if finding is first:
                axes.plot(*dot, "o", color=VERMILION, fillstyle="none", ms=11, zorder=3, label="first difference")
    for index, (stage, points) in enumerate(dots.items()):
        colour = STAGE_COLOURS[index % len(STAGE_COLOURS)]
        beside = 0.5 * ((index + 0.5) / len(dots) - 0.5)  # so that one stage does not hide another
        places = [place + beside for place, _ in points]
        axes.plot(places, [error for _, error in points], ".", ms=3, color=colour, label=stage, rasterized=True)
    if tolerance:
        axes.axhline(tolerance, color=VERMILION, linestyle="--", linewidth=1, label="tolerance")

    label_layers(axes, [layer.name for layer in layers])
    axes.set(yscale="log", ylabel="relative error")
    axes.set_title(title, fontsize=11, **literal_text())
    axes.legend(**LEGEND_AT_RIGHT)
    save_figure(figure, path, dpi=130)
