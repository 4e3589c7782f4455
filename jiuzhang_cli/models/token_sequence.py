"""A sequence of text with pictures set into it, as both the text encoder and the transformer lay it out."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from jiuzhang_cli.attention.rule import Segment
from jiuzhang_cli.engine.builder import Scope, Value, call
from jiuzhang_cli.models.picture_layers import Grid


@dataclass(frozen=True)
class TokenSequence:
    """Runs of text with pictures between them.

    Picture i comes after run i. There is one more run than there are pictures, and any may be empty.
    """

    runs: tuple[int, ...]  # the length of each
    grids: tuple[Grid, ...] = ()

    @classmethod
    def around(cls, places: Sequence[int], length: int, grids: tuple[Grid, ...]) -> "TokenSequence":
        """Make the sequence for a text of this `length`, with one placeholder at each of the pictures' `places`."""
        return cls(tuple(end - start - 1 for start, end in pairwise([-1, *places, length])), grids)

    @property
    def text_tokens(self) -> int:
        return sum(self.runs)

    @property
    def image_tokens(self) -> int:
        return sum(height * width for height, width in self.grids)

    def __len__(self) -> int:
        return self.text_tokens + self.image_tokens

    def then(self, grid: Grid) -> "TokenSequence":
        """Return the sequence with one more picture at its end."""
        return TokenSequence((*self.runs, 0), (*self.grids, grid))

    def padded_to(self, multiple: int) -> "TokenSequence":
        """Return a longer sequence, whose plans also run this one.

        One with pictures stays, as their places are fixed.
        """
        return self if self.grids else TokenSequence((len(self) + -len(self) % multiple,))

    @property
    def images(self) -> tuple[Segment, ...]:
        """List the pictures' segments. Each has its own id, so two that touch stay two."""
        segments = []
        end = 0
        for index, (height, width) in enumerate(self.grids):
            start = end + self.runs[index]
            end = start + height * width
            segments.append(Segment(start, end, index))
        return tuple(segments)

    @property
    def text_spans(self) -> list[tuple[int, int]]:
        """List where each run of text starts and ends."""
        starts = [0, *(image.end for image in self.images)]
        return [(start, start + run) for start, run in zip(starts, self.runs, strict=True)]

    def positions(self, centred: bool) -> np.ndarray:
        """Compute each token's place on RoPE's three axes, shaped [1, tokens, 3].

        Text counts up on all three. A picture holds the count on the first, has its rows and columns on the others, and
        then advances the count by its longer side. Its grid is `centred` on zero for the transformer, and starts at the
        count for the text encoder.
        """
        pieces = []
        count = 0
        for run, (height, width) in self._runs_and_grids():
            pieces.append(np.arange(count, count + run)[:, None].repeat(3, axis=1))
            count += run
            corner = (count, height // 2 - height, width // 2 - width) if centred else (count, count, count)
            pieces.append(np.indices((1, height, width)).reshape(3, -1).T + corner)
            count += max(height, width)
        return np.concatenate(pieces, dtype=np.int64)[None]

    def interleaved(self, at: Scope, text: Value, images: Value) -> Value:
        """Assemble the whole sequence, from `text` with every run end to end and `images` with every picture."""
        pieces = []
        text_taken = 0
        images_taken = 0
        for run, (height, width) in self._runs_and_grids():
            if run:
                pieces.append(call("take", text, axis=1, start=text_taken, end=text_taken + run))
                text_taken += run
            if height:
                pieces.append(call("take", images, axis=1, start=images_taken, end=images_taken + height * width))
                images_taken += height * width
        return call("concat", *pieces, at=at, axis=1)

    def _runs_and_grids(self) -> list[tuple[int, Grid]]:
        """Pair each run with the picture after it. The last run's picture is empty."""
        return list(zip(self.runs, (*self.grids, (0, 0)), strict=True))
