"""Attention as a figure: a heat map or heat on a picture above, and the segments' shares by layer below."""

import os
from collections.abc import Callable, Sequence
from math import ceil
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import PercentFormatter
from PIL import Image

from jiuzhang_cli.inspection.attention_maps.shares import ShareTable
from jiuzhang_cli.inspection.figures import (
    GREY,
    LEGEND_AT_RIGHT,
    SERIES_COLOURS,
    VERMILION,
    literal_text,
    save_figure,
)
from jiuzhang_cli.multimodal.pixels import on_white

WIDTH = 9  # inches, as are all lengths here
SHARES_HEIGHT = 2.4
SEGMENT_COLOURS = (GREY, *SERIES_COLOURS, VERMILION)
FAINTEST_WEIGHT = 1e-3
MOST_TOKEN_LABELS = 80
LONGEST_LABEL = 16  # characters
MOST_LAYER_LABELS = 16
MOST_SHARE_PANELS = 6
MOST_PICTURE_PANELS = 48
MOST_PANEL_COLUMNS = 6
PANEL_TITLE_HEIGHT = 0.3
LARGEST_PANEL_PIXELS = 384


def save_plot(path: Path, title: str, draw_heat: Callable[[SubFigure], float], shares: ShareTable) -> None:
    """`draw_heat` fills the upper part, and gives the height that it needs."""
    figure = Figure(layout="constrained")
    parts = figure.add_gridspec(2, 1)
    heat_height = draw_heat(figure.add_subfigure(parts[0]))
    shares_height = _draw_shares(figure.add_subfigure(parts[1]), shares)
    parts.set_height_ratios([heat_height, shares_height])
    figure.set_size_inches(WIDTH, heat_height + shares_height + PANEL_TITLE_HEIGHT)
    layers = shares.layers[0] if len(shares.layers) == 1 else f"{len(shares.layers)} layers"
    figure.suptitle(f"{title}: mean attention over the heads of {layers}", fontsize=11, **literal_text())
    save_figure(figure, path, dpi=130)


def draw_heat_map(figure: SubFigure, weights: np.ndarray, scale: int, tokens: Sequence[str], prompt: int) -> float:
    """A cell is `scale` tokens wide, and the answer starts after `prompt` tokens. Closed cells stay white."""
    axes = figure.add_subplot()
    side = len(weights) * scale
    colours = LogNorm(FAINTEST_WEIGHT, 1, clip=True)
    cells = np.ma.masked_equal(weights, 0)
    image = axes.imshow(cells, "viridis", colours, extent=(0, side, side, 0), interpolation="none")
    every = ceil(len(tokens) / MOST_TOKEN_LABELS)
    positions = np.arange(0, len(tokens), every)
    labels = [_label(tokens[at]) if every == 1 else f"{_label(tokens[at])} {at}" for at in positions.tolist()]
    font = {"fontsize": min(10, 400 / len(positions) + 1), **literal_text()}
    axes.set_xticks(positions + 0.5, labels, rotation=90, **font)
    axes.set_yticks(positions + 0.5, labels, **font)
    axes.tick_params(length=0)
    axes.set(xlabel="keys", ylabel="queries", xlim=(0, len(tokens)), ylim=(len(tokens), 0))
    if prompt < len(tokens):
        axes.axhline(prompt, color=VERMILION, linewidth=1)
        axes.annotate("answer", (len(tokens), prompt), (3, 0), textcoords="offset points", va="top", rotation=270)
    figure.colorbar(image, label="weight", shrink=0.5, extend="min", format="%g")
    return 0.87 * WIDTH


def _label(text: str) -> str:
    """On one line, with what would not print spelled out."""
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text).strip() or repr(text)
    return shown if len(shown) <= LONGEST_LABEL else shown[: LONGEST_LABEL - 1] + "…"


def draw_heat_on_picture(figure: SubFigure, picture: Image.Image, names: Sequence[str], maps: np.ndarray) -> float:
    """Each map is stretched over its own range, and its title gives its mean. The strongest are kept of many."""
    means = maps.mean(axis=(1, 2))
    shown = sorted(np.argsort(-means)[: MOST_PICTURE_PANELS - 1])
    rows = ceil((len(shown) + 1) / MOST_PANEL_COLUMNS)
    columns = max(ceil((len(shown) + 1) / rows), 3)
    first, *panels = figure.subplots(rows, columns, squeeze=False).flat
    for axes in (first, *panels):
        axes.set_axis_off()
    picture = on_white(picture)
    picture.thumbnail((LARGEST_PANEL_PIXELS, LARGEST_PANEL_PIXELS))
    first.imshow(picture)
    first.set_title(f"{len(shown)} strongest of {len(names)}" if len(shown) < len(names) else "picture", fontsize=10)
    extent = first.images[0].get_extent()
    for axes, index in zip(panels, shown, strict=False):
        axes.imshow(picture.convert("L"), "gray", vmin=0, vmax=255)
        axes.imshow(maps[index], "inferno", alpha=0.7, extent=extent, interpolation="bilinear")
        axes.set_title(f"{_label(names[index])}  {means[index]:.1%}", fontsize=10, **literal_text())
    panel_height = min(picture.height / picture.width, 2) * WIDTH / columns
    return rows * (panel_height + PANEL_TITLE_HEIGHT)


def _draw_shares(figure: SubFigure, shares: ShareTable) -> float:
    """A panel for each segment of queries, with a stacked bar for each layer. One that has no choice is left out."""
    segments = list(enumerate(shares.queries))
    with_choice = [(index, name) for index, name in segments if shares.values[:, index].any(axis=0).sum() > 1]
    shown = (with_choice or segments)[-MOST_SHARE_PANELS:]
    panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    places = np.arange(len(shares.layers))
    names = _short_names(shares.layers)
    longest_name = max(map(len, names))
    is_turned = longest_name > 3
    every = ceil(len(places) / (MOST_LAYER_LABELS * (3 if is_turned else 2) // len(shown)))
    colours = SEGMENT_COLOURS if len(shares.keys) <= len(SEGMENT_COLOURS) else colormaps["tab20"](np.arange(20))
    for axes, (index, segment) in zip(panels, shown, strict=True):
        below = np.zeros(len(places))
        for column, keys in enumerate(shares.keys):
            values = shares.values[:, index, column]
            if shares.values[:, :, column].any():
                axes.bar(places, values, 0.9, below, color=colours[column % len(colours)], label=keys)
            below += values
        axes.set_xticks(places[::every], names[::every], rotation=90 if is_turned else 0, fontsize=8)
        axes.set_title(f"from {segment}", fontsize=10)
        axes.set(xlabel="layer", ylim=(0, 1), xmargin=0.01)
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    panels[-1].legend(reverse=True, title="to", **LEGEND_AT_RIGHT)
    return SHARES_HEIGHT + (0.06 * longest_name if is_turned else 0)


def _short_names(layers: Sequence[str]) -> list[str]:
    """Without the dotted parts that all of them start or end with."""
    if len(layers) == 1:
        return [""]
    parts = [layer.split(".") for layer in layers]
    start = len(os.path.commonprefix(parts))
    end = len(os.path.commonprefix([layer[::-1] for layer in parts]))
    return [".".join(layer[start : len(layer) - end]) for layer in parts]
