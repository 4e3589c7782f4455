"""Attention as a figure: a heat map or heat on a picture above, and the segments' shares by layer below."""

import os
from collections.abc import Callable, Mapping, Sequence
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import FuncFormatter, PercentFormatter
from PIL import Image

from jiuzhang_cli.inspection.attention_maps.subject import ShareTable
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
MOST_LABELLED_HEAD_TOKENS = 24
MOST_WORD_COLUMNS = 16
TILE_GAP = 0.08  # as a share of a tile


def save_plot(path: Path, title: str, draw_heat: Callable[[SubFigure], float], shares: ShareTable | None) -> None:
    """Save a heat map over the shares' bars. `draw_heat` fills the upper part, and gives the height that it needs."""
    figure = Figure(layout="constrained")
    parts = figure.add_gridspec(2 if shares else 1, 1)
    heights = [draw_heat(figure.add_subfigure(parts[0]))]
    if shares:
        heights.append(_draw_shares(figure.add_subfigure(parts[1]), shares))
    parts.set_height_ratios(heights)
    figure.set_size_inches(WIDTH, sum(heights) + PANEL_TITLE_HEIGHT)
    figure.suptitle(title, fontsize=11, **literal_text())
    save_figure(figure, path, dpi=130)


def draw_heat_map(figure: SubFigure, weights: np.ndarray, scale: int, tokens: Sequence[str], prompt: int) -> float:
    """Draw a text's attention, and give the height that it needs. Closed cells stay white.

    A cell is `scale` tokens wide, and the answer starts after `prompt` tokens.
    """
    axes = figure.add_subplot()
    side = len(weights) * scale
    colours = LogNorm(FAINTEST_WEIGHT, 1, clip=True)
    cells = np.ma.masked_equal(weights, 0)
    image = axes.imshow(cells, "viridis", colours, aspect="auto", extent=(0, side, side, 0), interpolation="none")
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
    """Shorten text to one line, with what would not print spelled out."""
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text).strip() or repr(text)
    return shown if len(shown) <= LONGEST_LABEL else shown[: LONGEST_LABEL - 1] + "…"


def draw_text_heads(figure: SubFigure, maps: Mapping[str, np.ndarray], tokens: Sequence[str]) -> float:
    """Draw each layer's [heads, queries, keys]. A lone layer's panels have room for the tokens of a short text."""
    colours = ScalarMappable(LogNorm(FAINTEST_WEIGHT, 1, clip=True), "viridis")
    masked = [np.ma.masked_equal(heads, 0) for heads in maps.values()]
    bar: dict[str, Any] = {"label": "weight", "extend": "min", "format": "%g"}
    if len(maps) > 1:
        return _draw_tiles(figure, masked, _short_names(list(maps)), ("layer", "head"), None, colours, bar)
    (heads,) = masked
    columns = min(ceil(len(heads) ** 0.5), MOST_PANEL_COLUMNS)
    panels = figure.subplots(ceil(len(heads) / columns), columns, sharex=True, sharey=True, squeeze=False)
    side = len(tokens)
    font = {"fontsize": min(9, 330 / columns / side + 1), **literal_text()}
    for index, (axes, head) in enumerate(zip(panels.flat, heads, strict=False)):
        axes.imshow(head, **_painted(colours), aspect="auto", extent=(0, side, side, 0), interpolation="none")
        axes.set_title(f"head {index}", fontsize=9)
        axes.tick_params(length=0)
        if side <= MOST_LABELLED_HEAD_TOKENS:
            axes.set_xticks(np.arange(side) + 0.5, map(_label, tokens), rotation=90, **font)
            axes.set_yticks(np.arange(side) + 0.5, map(_label, tokens), **font)
    for axes in panels.flat[len(heads) :]:
        axes.set_axis_off()
    figure.supxlabel("keys", fontsize=10)
    figure.supylabel("queries", fontsize=10)
    figure.colorbar(colours, ax=panels, shrink=0.5, **bar)
    return 0.88 * WIDTH * len(panels) / columns + PANEL_TITLE_HEIGHT


def draw_picture_heads(figure: SubFigure, names: Sequence[str], whole: str, maps: Mapping[str, np.ndarray]) -> float:
    """Draw each layer's [heads, sources, height, width]. Only a lone layer has room for a tile for each source."""
    if len(maps) == 1 and names:
        (heads,) = maps.values()
        shown = _strongest(heads.mean(axis=0), MOST_WORD_COLUMNS)
        tiles = list(heads[:, shown])
        rows, titles = [str(head) for head in range(len(heads))], ("head", "")
        columns, label = [_label(names[index]) for index in shown], "share of attention"
    else:
        tiles = [heads.sum(axis=1) for heads in maps.values()]
        rows, titles = _short_names(list(maps)), ("layer", "head")
        columns, label = None, f"share of attention that {whole} get"
    largest = max(float(row.max()) for row in tiles) or 1
    colours = ScalarMappable(LogNorm(FAINTEST_WEIGHT * largest, largest, clip=True), "inferno")
    bar = {"label": label, "extend": "min", "format": FuncFormatter(_percent)}
    return _draw_tiles(figure, tiles, rows, titles, columns, colours, bar)


def _draw_tiles(
    figure: SubFigure,
    tiles: Sequence[np.ndarray],
    rows: Sequence[str],
    titles: tuple[str, str],
    columns: Sequence[str] | None,
    colours: ScalarMappable,
    bar: Mapping[str, Any],
) -> float:
    """Draw rows of small maps on one scale. Columns with no names are numbered. A tall grid is laid on its side."""
    axes = figure.add_subplot()
    names = [rows, columns or [str(index) for index in range(max(map(len, tiles)))]]
    down, across = (1, 0) if len(names[0]) > 1.5 * len(names[1]) else (0, 1)
    for row, maps in enumerate(tiles):
        for column, values in enumerate(maps):
            left, top = (row, column)[across] + TILE_GAP / 2, (row, column)[down] + TILE_GAP / 2
            extent = (left, left + 1 - TILE_GAP, top + 1 - TILE_GAP, top)
            axes.imshow(values, **_painted(colours), aspect="auto", extent=extent, interpolation="nearest")
    is_turned = max(map(len, names[across])) > 6
    font = {"fontsize": 8, **literal_text()}
    axes.set_xticks(np.arange(len(names[across])) + 0.5, names[across], rotation=90 if is_turned else 0, **font)
    axes.set_yticks(np.arange(len(names[down])) + 0.5, names[down], **font)
    axes.set(xlim=(0, len(names[across])), ylim=(len(names[down]), 0), xlabel=titles[across], ylabel=titles[down])
    axes.set_frame_on(False)
    axes.tick_params(length=0)
    figure.colorbar(colours, ax=axes, shrink=0.8, **bar)
    labels_height = 0.06 * max(map(len, names[across])) if is_turned else 0
    tile_height = 0.84 * WIDTH / len(names[across]) * tiles[0].shape[1] / tiles[0].shape[2]
    return min(tile_height * len(names[down]), 1.4 * WIDTH) + 2 * PANEL_TITLE_HEIGHT + labels_height


def _painted(colours: ScalarMappable) -> dict[str, Any]:
    return {"cmap": colours.cmap, "norm": colours.norm}


def _percent(share: float, position: int) -> str:
    return f"{100 * share:g}%"


def _strongest(maps: np.ndarray, most: int) -> list[int]:
    """Pick the maps with the largest means, in their own order."""
    return sorted(np.argsort(-maps.mean(axis=(1, 2)))[:most].tolist())


def draw_heat_on_picture(
    figure: SubFigure, picture: Image.Image, names: Sequence[str], whole: str, maps: np.ndarray
) -> float:
    """Draw where the picture attends to its sources at all, and under that how each place divides this among them.

    The sources' plain maps all look like their sum, as a place that looks at the prompt looks at all of it.
    """
    picture = on_white(picture)
    picture.thumbnail((LARGEST_PANEL_PIXELS, LARGEST_PANEL_PIXELS))
    aspect = min(picture.height / picture.width, 2)
    shown = _strongest(maps, MOST_PICTURE_PANELS) if len(names) > 1 else []
    rows = ceil(len(shown) / MOST_PANEL_COLUMNS)
    columns = max(ceil(len(shown) / max(rows, 1)), 4)
    heights = [0.3 * WIDTH * aspect + PANEL_TITLE_HEIGHT]
    if shown:
        heights.append(rows * (0.88 * WIDTH * aspect / columns + PANEL_TITLE_HEIGHT) + PANEL_TITLE_HEIGHT)
    upper, *lower = figure.subfigures(len(heights), height_ratios=heights, squeeze=False).flat

    total = maps.sum(axis=0)
    plain, heated = upper.subplots(1, 2)
    plain.imshow(picture)
    plain.set_axis_off()
    colours = ScalarMappable(Normalize(0, total.max() or 1), "inferno")
    _overlay(heated, picture, total, colours, f"{whole} get {total.mean():.1%} of the attention")
    upper.colorbar(colours, ax=heated, format=FuncFormatter(_percent), label="share of attention")
    for part in lower:
        _draw_preferences(part, picture, names, maps, shown, (rows, columns))
    return sum(heights)


def _draw_preferences(
    figure: SubFigure,
    picture: Image.Image,
    names: Sequence[str],
    maps: np.ndarray,
    shown: Sequence[int],
    grid: tuple[int, int],
) -> None:
    """Draw each source's part of all the sources' attention at each place, over its usual part, on one scale."""
    tiny = np.finfo(np.float32).tiny
    parts = (maps[shown] + tiny) / (maps.sum(axis=0) + tiny)
    ratios = parts / parts.mean(axis=(1, 2), keepdims=True)
    reach = float(np.clip(max(ratios.max(), 1 / ratios.min()), 1.25, 4))
    colours = ScalarMappable(LogNorm(1 / reach, reach, clip=True), "RdBu_r")
    panels = figure.subplots(*grid, squeeze=False)
    for axes in panels.flat:
        axes.set_axis_off()
    for axes, index, ratio in zip(panels.flat, shown, ratios, strict=False):
        _overlay(axes, picture, ratio, colours, f"{_label(names[index])}  {maps[index].mean():.2%}")
    bar = figure.colorbar(colours, ax=panels, shrink=0.8, ticks=[1 / reach, 1, reach], format="×%.2g")
    bar.minorticks_off()
    which = f" ({len(shown)} strongest of {len(names)})" if len(shown) < len(names) else ""
    heading = "each one's mean share, and where it gains (red) or loses (blue) against the others"
    figure.suptitle(heading + which, fontsize=10)


def _overlay(axes: Axes, picture: Image.Image, heat: np.ndarray, colours: ScalarMappable, title: str) -> None:
    """Draw the heat in its true colours, and over it only the picture's outlines."""
    edges = np.hypot(*np.gradient(np.asarray(picture.convert("L"), float)))
    extent = (0, picture.width, picture.height, 0)
    axes.imshow(heat, **_painted(colours), extent=extent, interpolation="bilinear")
    ink = np.zeros((*edges.shape, 4))
    ink[..., 3] = 0.7 * np.clip(edges / (np.percentile(edges, 97) or 1), 0, 1)
    axes.imshow(ink, extent=extent)
    axes.set_title(title, fontsize=10, **literal_text())
    axes.set_axis_off()


def _draw_shares(figure: SubFigure, shares: ShareTable) -> float:
    """Draw a panel for each segment of queries, with a stacked bar for each layer, and give its height.

    A segment that can attend to only one other is left out.
    """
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
    """Drop the dotted parts that all the names start or end with."""
    if len(layers) == 1:
        return [""]
    parts = [layer.split(".") for layer in layers]
    start = len(os.path.commonprefix(parts))
    end = len(os.path.commonprefix([layer[::-1] for layer in parts]))
    return [".".join(layer[start : len(layer) - end]) for layer in parts]
