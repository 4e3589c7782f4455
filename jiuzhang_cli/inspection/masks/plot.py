"""A mask as a figure. It is drawn from the segments as vector shapes, so its size does not follow the token count."""

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from jiuzhang_cli.attention.checks import Block
from jiuzhang_cli.inspection.figures import saved
from jiuzhang_cli.inspection.masks.cells import FAULT, HIDDEN, any_in_blocks, blocks_by_kind
from jiuzhang_cli.inspection.masks.report import Report

# Up to these lengths single cells can be seen, so they are ruled, and diagonals are drawn as stairs.
RULED_TOKENS = 64
STEPPED_TOKENS = 512
# A label needs this share of the axis to itself.
LABEL_ROOM = 0.03


def outline(block: Block, stepped: bool) -> list[tuple[int, int]]:
    top, bottom, left, right, triangle = block
    if not triangle:
        return [(left, top), (right, top), (right, bottom), (left, bottom)]
    stairs = [corner for n in range(top, bottom) for corner in ((n, n), (n + 1, n))] if stepped else [(left, top)]
    return [*stairs, (right, bottom), (left, bottom)]


def plot(report: Report, format: str) -> bytes:
    layout, length = report.layout, report.layout.length
    figure = Figure(figsize=(5.4, 6.1), layout="constrained")
    axes = figure.add_subplot(xlim=(0, length), ylim=(length, 0), aspect="equal")
    shown = []
    for kind, blocks in blocks_by_kind(layout, report.checks).items():
        shapes = [outline(block, length <= STEPPED_TOKENS) for block in blocks]
        axes.add_collection(PolyCollection(shapes, facecolors=kind.colour, edgecolors="face", linewidths=0.3))
        shown += [kind] if blocks or (kind == FAULT and report.wrong is not None) else []
    if report.wrong is not None:
        scale = -(-length // STEPPED_TOKENS)
        marks = np.ma.masked_equal(any_in_blocks(report.wrong, scale), False)
        extent = (0, len(marks) * scale, len(marks) * scale, 0)
        axes.imshow(marks, ListedColormap([FAULT.colour]), extent=extent, interpolation="none", zorder=1.5)

    rules = [(list(range(length)), "#00000018", 0.4)] if length <= RULED_TOKENS else []
    rules += [([s.start for s in layout.segments], "#333333", 0.5)] if len(layout.segments) <= RULED_TOKENS else []
    for edges, colour, width in rules:
        axes.hlines(edges, 0, length, colour, linewidth=width)
        axes.vlines(edges, 0, length, colour, linewidth=width)
    labels: dict[float, str] = {}
    for segment in sorted(layout.segments, key=lambda s: s.start - s.end):
        middle = (segment.start + segment.end) / 2
        is_visible = segment.end - segment.start > length / STEPPED_TOKENS
        if is_visible and all(abs(middle - taken) >= LABEL_ROOM * length for taken in labels):
            labels[middle] = layout.name(segment)
    axes.set_xticks(list(labels), list(labels.values()), rotation=90 if len(labels) > 6 else 0)
    axes.set_yticks(list(labels), list(labels.values()))
    axes.tick_params(length=0, labelsize=9)
    axes.set(xlabel="keys", ylabel="queries")
    axes.set_title(f"{length:,} tokens, {report.density:.1%} of cells allowed", fontsize=10)
    handles = [Patch(facecolor=k.colour, edgecolor="#333333", linewidth=0.5, label=k.meaning) for k in (*shown, HIDDEN)]
    figure.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False, fontsize=8, columnspacing=1.2)
    return saved(figure, format, dpi=200)
