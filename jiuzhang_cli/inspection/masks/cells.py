"""The kinds of cell that a picture of a mask tells apart, and where each lies."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.attention.checks import Block, Check, padding_blocks
from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.inspection.figures import GREEN, GREY, ORANGE, PURPLE, SKY_BLUE, VERMILION


class CellKind(NamedTuple):
    character: str
    meaning: str
    colour: str


HIDDEN = CellKind(".", "hidden", "#FFFFFF")
CAUSAL = CellKind("#", "causal", SKY_BLUE)
SAME_IMAGE = CellKind("@", "same image", GREEN)
PADDING = CellKind("-", "padding column", GREY)
FAULT = CellKind("X", "failed check", VERMILION)
UNEXPLAINED_CLOSED = CellKind("o", "closed, unexplained", ORANGE)
UNEXPLAINED_OPEN = CellKind("+", "open, unexplained", PURPLE)
USUAL_KINDS = (HIDDEN, CAUSAL, SAME_IMAGE, PADDING)
# In painting order: where kinds meet in one square of a reduced picture, the later one shows.
KINDS = (*USUAL_KINDS, FAULT, UNEXPLAINED_CLOSED, UNEXPLAINED_OPEN)


def meaning_in(layout: Layout, kind: CellKind) -> str:
    """Word a kind of cell for this layout's legend. With no mask at all, no cell is open for being causal."""
    return "open" if kind == CAUSAL and layout.is_joint else kind.meaning


def blocks_by_kind(layout: Layout, checks: Sequence[Check]) -> dict[CellKind, list[Block]]:
    """List the blocks to paint, by their kind of cell. The layout's window cuts a triangle down to a band."""
    causal = []
    for seen in layout.visibility:
        causal += [Block(seen.start, seen.end, left, right) for left, right in seen.spans]
        if seen.causal:
            causal.append(Block(seen.start, seen.end, seen.start, seen.end, triangle=True))
    images = [segment for segment in layout.segments if segment.image_id >= 0]
    same_image = [
        Block.of(queries, keys)
        for queries in images
        for keys in images
        if keys.valid and keys.image_id == queries.image_id
    ]
    faults = [block for check in checks for block in check.blocks]
    return {CAUSAL: causal, SAME_IMAGE: same_image, PADDING: padding_blocks(layout), FAULT: faults}


class Squares(NamedTuple):
    """How a reduced picture cuts the tokens, along both axes, into runs of at most `scale`."""

    starts: np.ndarray
    scale: int

    @classmethod
    def of(cls, layout: Layout, most: int) -> "Squares":
        """Divide a mask into at most this many squares a side.

        Unless the segments are too many, each has its own, however short it is.
        """
        segments = layout.segments
        if layout.length <= most or 2 * len(segments) > most:
            scale = ceil(layout.length / most)
            return cls(np.arange(0, layout.length, scale), scale)
        scale = ceil(layout.length / (most - len(segments) + 1))
        return cls(np.concatenate([np.arange(segment.start, segment.end, scale) for segment in segments]), scale)

    def holding(self, token: int) -> int:
        return int(np.searchsorted(self.starts, token, side="right")) - 1

    def span(self, start: int, end: int) -> slice:
        return slice(self.holding(start), self.holding(end - 1) + 1)

    def any_in(self, cells: np.ndarray) -> np.ndarray:
        """Tell for each square whether any of its cells is set."""
        by_column = np.logical_or.reduceat(cells, self.starts, axis=1)
        return np.asarray(np.logical_or.reduceat(by_column, self.starts, axis=0))


def raster(
    layout: Layout, checks: Sequence[Check], marks: Mapping[CellKind, np.ndarray], squares: Squares
) -> np.ndarray:
    """Give an index into KINDS for each square. `marks` has further cells to paint, by their kind."""
    side = len(squares.starts)
    picture = np.zeros((side, side), dtype=np.uint8)
    for kind, blocks in blocks_by_kind(layout, checks).items():
        for block in blocks:
            area = picture[squares.span(block.top, block.bottom), squares.span(block.left, block.right)]
            covered = _causal_squares(len(area), layout.window, squares.scale) if block.triangle else ...
            area[covered] = KINDS.index(kind)
    for kind, cells in marks.items():
        picture[squares.any_in(cells)] = KINDS.index(kind)
    return picture


def _causal_squares(side: int, window: int | None, scale: int) -> np.ndarray:
    squares = np.tri(side, dtype=bool)
    if window and window < side * scale:
        squares_back = ceil((window - 1) / scale)
        squares &= ~np.tri(side, k=-squares_back - 1, dtype=bool)
    return squares
