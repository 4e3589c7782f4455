"""A sequence of text and pictures, as it is laid out token by token, and the sizes that its pictures may have."""

import numpy as np

from jiuzhang_cli.attention.rule import Segment
from jiuzhang_cli.models.picture_layers import Grid
from jiuzhang_cli.units import Size

STEPS = 16  # from the square to the tallest
# What Instruct and Distil add after the others, whatever their base size: 3:4, 9:16, 4:3 and 16:9.
EXTRA_BUCKETS = ((768, 1024), (720, 1280), (1024, 768), (1280, 720))


class TokenSequence:
    def __init__(self) -> None:
        self.ids: list[int] = []
        self.guided: list[int] = []  # the indexes of the tokens that guidance's second branch blanks out
        self.blocks: list[Segment] = []  # the spans that see all of themselves
        self._grids: dict[int, Grid] = {}  # by the index of the first token

    def __len__(self) -> int:
        return len(self.ids)

    def add(self, *ids: int) -> None:
        self.ids += ids

    def add_guided(self, ids: list[int]) -> None:
        self.guided += range(len(self), len(self) + len(ids))
        self.ids += ids

    def add_grid(self, placeholder: int, grid: Grid) -> None:
        self._grids[len(self)] = grid
        self.ids += [placeholder] * (grid[0] * grid[1])

    def end_block(self, start: int) -> None:
        """Make one block of the tokens from `start` on."""
        self.blocks.append(Segment(start, len(self), image_id=len(self.blocks)))

    def blanked(self, blank: int) -> list[int]:
        """Return the ids of guidance's second branch. It is as long as the first, so the two share their positions."""
        ids = list(self.ids)
        for index in self.guided:
            ids[index] = blank
        return ids

    def positions(self) -> np.ndarray:
        """Return each token's y and x. Both are its index, except in a grid, which is centred on its indexes."""
        positions = np.arange(len(self), dtype=np.int64)[:, None].repeat(2, axis=1)
        for start, (height, width) in self._grids.items():
            tokens = height * width
            corner = (start + (tokens - height) // 2, start + (tokens - width) // 2)
            positions[start : start + tokens] = np.indices((height, width)).reshape(2, -1).T + corner
        return positions


def buckets(base: int, with_extras: bool) -> list[Size]:
    """List the only sizes that the model draws and reads: widest first, and any extras last."""
    changes = [step * base // STEPS for step in range(1, STEPS + 1)]
    tall = [(max(base - change, base // 2), base + change) for change in changes]
    wide = [(height, width) for width, height in reversed(tall)]
    return [*wide, (base, base), *tall, *(EXTRA_BUCKETS if with_extras else ())]


def nearest_bucket(size: Size, choices: list[Size]) -> Size:
    """Choose the first of the sizes that are nearest in shape. The area does not count."""
    width, height = size
    return min(choices, key=lambda bucket: abs(bucket[1] / bucket[0] - height / width))
