"""The kinds of cell that a picture of a mask tells apart, and where each lies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.attention.checks import Block, Check, padding_blocks
from jiuzhang_cli.attention.layout import Layout


class Kind(NamedTuple):
    character: str
    meaning: str
    colour: str  # from Okabe and Ito's palette, which colour-blind readers can tell apart


# In painting order: where kinds meet in one block of a reduced picture, the later one shows.
HIDDEN = Kind(".", "hidden", "#FFFFFF")
CAUSAL = Kind("#", "causal", "#56B4E9")
SAME_IMAGE = Kind("@", "same image", "#009E73")
PADDING = Kind("-", "padding column", "#BBBBBB")
FAULT = Kind("X", "failed check", "#D55E00")
KINDS = (HIDDEN, CAUSAL, SAME_IMAGE, PADDING, FAULT)


def blocks_by_kind(layout: Layout, checks: Sequence[Check]) -> dict[Kind, list[Block]]:
    causal = [Block(sight.start, sight.end, *span) for sight in layout.sights for span in sight.spans]
    causal += [Block(s.start, s.end, s.start, s.end, triangle=True) for s in layout.sights if s.causal]
    images = [segment for segment in layout.segments if segment.image_id >= 0]
    same = [Block.of(q, k) for q in images for k in images if q.image_id == k.image_id and k.valid]
    faults = [block for check in checks for block in check.blocks]
    return {CAUSAL: causal, SAME_IMAGE: same, PADDING: padding_blocks(layout), FAULT: faults}


def any_in_blocks(cells: np.ndarray, scale: int) -> np.ndarray:
    starts = np.arange(0, len(cells), scale)
    reduced: np.ndarray = np.logical_or.reduceat(np.logical_or.reduceat(cells, starts, axis=1), starts, axis=0)
    return reduced


def raster(layout: Layout, checks: Sequence[Check], wrong: np.ndarray | None, scale: int) -> np.ndarray:
    """An index into KINDS for each square of `scale` x `scale` cells."""
    side = -(-layout.length // scale)
    picture = np.zeros((side, side), dtype=np.uint8)
    for kind, blocks in blocks_by_kind(layout, checks).items():
        for top, bottom, left, right, triangle in blocks:
            area = picture[top // scale : -(-bottom // scale), left // scale : -(-right // scale)]
            area[np.tri(len(area), dtype=bool) if triangle else ...] = KINDS.index(kind)
    if wrong is not None:
        picture[any_in_blocks(wrong, scale)] = KINDS.index(FAULT)
    return picture
