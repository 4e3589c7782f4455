"""A mask as text: a grid of characters, its segments, and the checks' verdicts."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.attention.rule import Segment
from jiuzhang_cli.inspection.masks.cells import FAULT, HIDDEN, KINDS, USUAL_KINDS, CellKind, Squares, meaning_in, raster
from jiuzhang_cli.inspection.masks.report import Report
from jiuzhang_cli.inspection.tables import table, wrapped
from jiuzhang_cli.units import format_bytes

FEWEST_COLUMNS = 8
MOST_ROWS = 64
MOST_HEADING_LINES = 4


class Piece(NamedTuple):
    text: str
    colour: str = ""


def report_text(report: Report, terminal_width: int) -> list[Piece]:
    pieces = _grid(report, terminal_width)
    pieces.append(Piece(f"\n{_segments_table(report.layout)}\n{_summary(report)}\n"))
    for check in report.checks:
        verdict = "ok    " if check.ok else "FAIL  "
        line = wrapped(f"{verdict}{check.name}: {check.detail}", indent=len(verdict))
        pieces.append(Piece(line, "" if check.ok else FAULT.colour))
    return pieces


def _grid(report: Report, terminal_width: int) -> list[Piece]:
    """Draw the mask in characters. If it is too large for the terminal, each stands for a square of tokens."""
    layout = report.layout
    name_width = max(len(layout.name(segment)) for segment in layout.segments)
    number_width = len(str(layout.length - 1))
    margin = name_width + 1 + number_width + 1
    room = max(terminal_width - margin - 1, FEWEST_COLUMNS)
    squares = Squares.of(layout, min(room, MOST_ROWS))
    picture = raster(layout, report.checks, report.marks, squares)
    cell_width = 2 if 2 * len(picture) <= room else 1

    # Where several segments start in one square, the longest names it.
    shortest_first = sorted(layout.segments, key=lambda segment: segment.end - segment.start)
    names = {squares.holding(segment.start): layout.name(segment) for segment in shortest_first}
    indent = margin + cell_width - 1
    pieces = [Piece(" " * indent + line + "\n") for line in _headings(names, cell_width, terminal_width - indent)]
    for row, kinds in enumerate(picture):
        pieces.append(Piece(f"{names.get(row, ''):<{name_width}} {squares.starts[row]:>{number_width}} "))
        for index, run in groupby(kinds):
            kind = KINDS[index]
            pieces.append(Piece(kind.character.rjust(cell_width) * len(list(run)), _colour(kind)))
        pieces.append(Piece("\n"))
    caption = "Rows are queries and columns are keys.\n"
    if squares.scale > 1:
        caption += f"Each character is a block of up to {squares.scale} x {squares.scale} tokens.\n"
    return [*pieces, Piece("\n"), *_legend(layout, picture), Piece(caption)]


def _colour(kind: CellKind) -> str:
    """Give a kind's colour in a terminal. Hidden cells get none, as white would vanish on a light one."""
    return "" if kind == HIDDEN else kind.colour


def _headings(names: dict[int, str], cell_width: int, room: int) -> list[str]:
    """Lay out the names over their columns.

    Each goes on the first line where it is whole and touches no other, or is left out.
    """
    lines = [""] * MOST_HEADING_LINES
    for column, name in sorted(names.items()):
        start = column * cell_width
        label = f"|{name}"
        if start + len(label) > room:
            label = f"{name}|"
            start -= len(name)
        free = next((index for index, line in enumerate(lines) if not line or len(line) < start), None)
        if free is not None:
            lines[free] = lines[free].ljust(start) + label
    return [line for line in lines if line]


def _legend(layout: Layout, picture: np.ndarray) -> list[Piece]:
    """Explain the grid's characters. Faults have a line of their own, and only where there are any."""
    faults = [KINDS[index] for index in np.unique(picture) if KINDS[index] not in USUAL_KINDS]
    pieces: list[Piece] = []
    for kinds in (USUAL_KINDS, faults):
        for kind in kinds:
            ending = "\n" if kind == kinds[-1] else "   "
            pieces += [Piece(kind.character, _colour(kind)), Piece(f" {meaning_in(layout, kind)}{ending}")]
    return pieces


def _segments_table(layout: Layout) -> str:
    rows = [["segment", "kind", "span", "tokens", "image id", "part"]]
    for segment in layout.segments:
        span = f"[{segment.start}, {segment.end})"
        tokens = str(segment.end - segment.start)
        part = _part(layout, segment)
        rows.append([layout.name(segment), layout.kind(segment), span, tokens, str(segment.image_id), part])
    return table(rows, left=len(rows[0]))


def _part(layout: Layout, segment: Segment) -> str:
    if layout.is_target(segment):
        return "target"
    if layout.is_joint:
        return "context"
    return "prefix" if segment.end <= layout.prefix_length else "after"


def _summary(report: Report) -> str:
    layout = report.layout
    text = (
        f"{layout.length:,} tokens, {layout.prefix_length:,} in the prefix.\n"
        f"{report.allowed_cells:,} of {layout.length**2:,} cells are allowed (density {report.density:.1%}).\n"
    )
    if layout.documents:
        text += f"{len(layout.documents):,} documents are packed together, and none sees another.\n"
    if layout.window:
        text += f"The sliding window is {layout.window:,} keys, the query's own included.\n"
    if layout.is_joint:
        text += "Every token sees every other, so nothing is cached between steps.\n"
    elif report.model:
        text += f"The prefix cache takes {format_bytes(report.model.cache_bytes)}.\n"
    return text
