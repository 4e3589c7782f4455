"""A sequence of text with pictures set into it, as both the text encoder and the transformer lay it out."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from jiuzhang_cli.attention.rule import Segment
from jiuzhang_cli.engine.builder import Scope, Value, call

Grid = tuple[int, int]  # height and width, in tokens


@dataclass(frozen=True)
class TokenSequence:
    """Picture i comes after text run i. There is one more run than there are pictures, and any may be empty."""

    runs: tuple[int, ...]
    grids: tuple[Grid, ...] = ()

    @property
    def text_tokens(self) -> int:
        return sum(self.runs)

    @property
    def image_tokens(self) -> int:
        return sum(height * width for height, width in self.grids)

    def __len__(self) -> int:
        return self.text_tokens + self.image_tokens

    def then(self, grid: Grid) -> "TokenSequence":
        return TokenSequence((*self.runs, 0), (*self.grids, grid))

    @property
    def images(self) -> tuple[Segment, ...]:
        """Each picture has its own id, from its size and not from its neighbours, so two that touch stay two."""
        sizes = [height * width for height, width in self.grids]
        ends = accumulate(run + size for run, size in zip(self.runs, sizes, strict=False))
        return tuple(Segment(end - size, end, index) for index, (end, size) in enumerate(zip(ends, sizes, strict=True)))

    def text_indexes(self) -> Tensor:
        starts = [0, *(image.end for image in self.images)]
        return torch.cat([torch.arange(start, start + run) for start, run in zip(starts, self.runs, strict=True)])

    def positions(self, centred: bool) -> Tensor:
        """[1, tokens, 3]. Text counts on all three axes. A picture holds the count on the first, and then advances it.

        Its grid is centred on zero for the transformer, and starts at the count for the text encoder.
        """
        parts, count = [], 0
        for run, grid in zip(self.runs, (*self.grids, (0, 0)), strict=True):
            parts.append(torch.arange(count, count + run)[:, None].expand(-1, 3))
            count += run
            rows, columns = (torch.arange(size) + (size // 2 - size if centred else count) for size in grid)
            parts.append(torch.cartesian_prod(torch.tensor([count]), rows, columns))
            count += max(grid)
        return torch.cat(parts)[None]

    def interleaved(self, at: Scope, text: Value, images: Value) -> Value:
        """`text` holds every run, and `images` every picture, end to end."""
        pieces, text_end, image_end = [], 0, 0
        for run, (height, width) in zip(self.runs, (*self.grids, (0, 0)), strict=True):
            for source, start, count in ((text, text_end, run), (images, image_end, height * width)):
                if count:
                    pieces.append(call("take", source, axis=1, start=start, end=start + count))
            text_end, image_end = text_end + run, image_end + height * width
        return call("concat", *pieces, at=at, axis=1)
