"""The one attention rule, worked out on runs of tokens so that nothing S x S is ever built:

allowed(q, k) = (q >= k or image_id[q] == image_id[k] >= 0) and key_valid[k]
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

TEXT = -1


class Segment(NamedTuple):
    """Tokens [start, end) that share an image id and a validity."""

    start: int
    end: int
    image_id: int = TEXT
    valid: bool = True


class Sight(NamedTuple):
    """What the queries [start, end) see: every key in `spans`, and if `causal`, their own keys up to themselves."""

    start: int
    end: int
    spans: tuple[tuple[int, int], ...]
    causal: bool

    @property
    def cells(self) -> int:
        queries = self.end - self.start
        own = queries * (queries + 1) // 2 if self.causal else 0
        return queries * sum(end - start for start, end in self.spans) + own


def filled(segments: Iterable[Sequence[int]], length: int) -> list[Segment]:
    """A whole layout of `length` tokens, in which whatever `segments` leaves out is text."""
    layout, reached = [], 0
    for start, end, image_id, valid in segments:
        layout += [Segment(reached, start), Segment(start, end, image_id, bool(valid))]
        reached = end
    return [segment for segment in [*layout, Segment(reached, length)] if segment.start < segment.end]


def sights(layout: Sequence[Segment]) -> Iterator[Sight]:
    for queries in layout:
        spans: list[tuple[int, int]] = []
        for keys in layout:
            if keys.valid and (keys.end <= queries.start or keys.image_id == queries.image_id >= 0):
                adjoins = bool(spans) and spans[-1][1] == keys.start
                spans.append((spans.pop()[0] if adjoins else keys.start, keys.end))
        yield Sight(queries.start, queries.end, tuple(spans), causal=queries.valid and queries.image_id < 0)
