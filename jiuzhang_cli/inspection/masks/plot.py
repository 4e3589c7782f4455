"""A mask as a figure. It is drawn from the segments as vector shapes, so its size does not follow the token count."""

from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from jiuzhang_cli.attention.checks import Block
from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.inspection.figures import save_figure
from jiuzhang_cli.inspection.masks.cells import HIDDEN, CellKind, Squares, blocks_by_kind, meaning_in
from jiuzhang_cli.inspection.masks.report import Report

# Up to these lengths single cells can be seen, so they are ruled, and diagonals are drawn as stairs.
RULED_TOKENS = 64
STEPPED_TOKENS = 512
MOST_MARKS = 128  # along a side, so that one wrong cell can be seen
# A label needs this share of the axis to itself.
LABEL_ROOM = 0.03
CHARACTER_ROOM = 0.018  # and this much for each character, unless it is turned on end
# A shorter segment is drawn with about this share of the axis.
NARROWEST = 0.05
INK = "#333333"
FAINT_INK = "#00000018"

Corner = tuple[int, int]  # key, query


def save_plot(report: Report, path: Path) -> None:
    layout = report.layout
    figure = Figure(figsize=(5.4, 6.1), layout="constrained")
    axes = figure.add_subplot(xlim=(0, layout.length), ylim=(layout.length, 0), box_aspect=1)
    widths = _widths(layout)
    _scale_axes(axes, layout, widths)
    kinds = _draw_cells(axes, report)
    if layout.length <= RULED_TOKENS:
        _draw_lines(axes, list(range(layout.length)), layout.length, FAINT_INK, width=0.4)
    if len(layout.segments) <= RULED_TOKENS:
        _draw_lines(axes, [segment.start for segment in layout.segments], layout.length, INK, width=0.5)
    _label_axes(axes, layout, widths)
    axes.set_title(_title(report), fontsize=10)
    swatches = [
        Patch(facecolor=kind.colour, edgecolor=INK, linewidth=0.5, label=meaning_in(layout, kind)) for kind in kinds
    ]
    figure.legend(
        handles=swatches,
        loc="outside lower center",
        ncols=3 if len(kinds) > 5 else 5,
        frameon=False,
        fontsize=8,
        columnspacing=1.2,
    )
    save_figure(figure, path, dpi=200)


def outline(block: Block, window: int | None, stepped: bool) -> list[Corner]:
    """List a block's corners, clockwise from the top left. A window cuts off a triangle's lower left corner."""
    top, bottom, left, right, triangle = block
    if not triangle:
        return [(left, top), (right, top), (right, bottom), (left, bottom)]
    diagonal = [(left, top)]
    if stepped:
        diagonal = [corner for query in range(top, bottom) for corner in ((query, query), (query + 1, query))]
    if not window or window >= bottom - top:
        return [*diagonal, (right, bottom), (left, bottom)]
    window_edge = [(right - window, bottom)]
    if stepped:
        queries = reversed(range(top + window, bottom))
        window_edge = [(query + 1 - window, y) for query in queries for y in (query + 1, query)]
    return [*diagonal, (right, bottom), *window_edge, (left, top + window)]


def _draw_cells(axes: Axes, report: Report) -> list[CellKind]:
    """Draw the mask, and list the kinds of cell that the picture has."""
    layout = report.layout
    kinds = []
    for kind, blocks in blocks_by_kind(layout, report.checks).items():
        shapes = [outline(block, layout.window, layout.length <= STEPPED_TOKENS) for block in blocks]
        axes.add_collection(PolyCollection(shapes, facecolors=kind.colour, edgecolors="face", linewidths=0.3))
        if blocks:
            kinds.append(kind)
    squares = Squares.of(layout, MOST_MARKS)
    edges = [*squares.starts, layout.length]
    for kind, cells in report.marks.items():
        marks = np.ma.masked_equal(squares.any_in(cells), False)
        if marks.count():
            axes.pcolormesh(edges, edges, marks, cmap=ListedColormap([kind.colour]), rasterized=True, zorder=1.5)
            kinds.append(kind)
    return list(dict.fromkeys([*kinds, HIDDEN]))


def _draw_lines(axes: Axes, edges: list[int], length: int, colour: str, width: float) -> None:
    axes.hlines(edges, 0, length, colour, linewidth=width)
    axes.vlines(edges, 0, length, colour, linewidth=width)


def _widths(layout: Layout) -> np.ndarray:
    """Give each segment its share of an axis, with a floor. Ten tokens would vanish beside a picture of thousands."""
    shares = np.array([segment.end - segment.start for segment in layout.segments]) / layout.length
    if layout.length > RULED_TOKENS:
        shares = shares.clip(min=min(NARROWEST, 1 / len(shares)))
    return np.asarray(shares / shares.sum())


def _scale_axes(axes: Axes, layout: Layout, widths: np.ndarray) -> None:
    tokens = [0, *(segment.end for segment in layout.segments)]
    places = [0, *widths.cumsum()]
    functions = (lambda x: np.interp(x, tokens, places), lambda x: np.interp(x, places, tokens))
    axes.set_xscale("function", functions=functions)
    axes.set_yscale("function", functions=functions)


def _label_axes(axes: Axes, layout: Layout, widths: np.ndarray) -> None:
    """Name the segments along the axes: the widest first, and others where there is room."""
    middles = widths.cumsum() - widths / 2
    named: list[int] = []
    for index in np.argsort(-widths, kind="stable").tolist():
        if all(abs(middles[index] - middles[other]) >= LABEL_ROOM for other in named):
            named.append(index)
    named.sort()
    segments = [layout.segments[index] for index in named]
    ticks = [(segment.start + segment.end) / 2 for segment in segments]
    names = [layout.name(segment) for segment in segments]
    needed = [CHARACTER_ROOM * (len(first) + len(second) + 2) / 2 for first, second in pairwise(names)]
    axes.set_xticks(ticks, names, rotation=0 if (np.diff(middles[named]) >= needed).all() else 90)
    is_to_scale = np.allclose(widths * layout.length, [segment.end - segment.start for segment in layout.segments])
    if not is_to_scale:
        names = [f"{name}: {segment.end - segment.start:,}" for name, segment in zip(names, segments, strict=True)]
    axes.set_yticks(ticks, names)
    axes.tick_params(length=0, labelsize=9)
    axes.set(xlabel="keys" if is_to_scale else "keys (short segments are drawn wider)", ylabel="queries")


def _title(report: Report) -> str:
    parts = [f"{report.layout.length:,} tokens"]
    if report.model and report.model.layers_differ:
        parts.append(f"layer {report.model.layer}")
    if report.layout.window:
        parts.append(f"window {report.layout.window:,}")
    return ", ".join([*parts, f"{report.density:.1%} of cells allowed"])
