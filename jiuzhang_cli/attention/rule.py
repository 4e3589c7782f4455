"""The one attention rule, worked out on runs of tokens so that nothing S x S is ever built:

allowed(q, k) = (q >= k or image_id[q] == image_id[k] >= 0) and key_valid[k]
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

TEXT = -1  # the image id of text

Span = tuple[int, int]  # tokens [start, end)


class Segment(NamedTuple):
    """Tokens [start, end) that share an image id and a validity."""

    start: int
    end: int
    image_id: int = TEXT
    valid: bool = True


class Visibility(NamedTuple):
    """What the queries [start, end) see: every key in `spans`, and if `causal`, their own keys up to themselves.

    With a `window`, each sees only that many of its own keys, itself included.
    """

    start: int
    end: int
    spans: tuple[Span, ...]
    causal: bool
    window: int | None = None

    @property
    def cells(self) -> int:
        """Count the (query, key) pairs that are allowed."""
        queries = self.end - self.start
        in_spans = queries * sum(end - start for start, end in self.spans)
        if not self.causal:
            return in_spans
        out_of_window = max(queries - (self.window or queries), 0)
        return in_spans + _triangle(queries) - _triangle(out_of_window)


def _triangle(side: int) -> int:
    return side * (side + 1) // 2


def filled(segments: Iterable[Sequence[int]], length: int) -> list[Segment]:
    """Make a whole layout of `length` tokens, in which whatever `segments` leaves out is text."""
    layout = []
    reached = 0
    for start, end, image_id, valid in segments:
        layout.append(Segment(reached, start))
        layout.append(Segment(start, end, image_id, bool(valid)))
        reached = end
    layout.append(Segment(reached, length))
    return [segment for segment in layout if segment.start < segment.end]


def visibility(layout: Sequence[Segment], window: int | None = None) -> Iterator[Visibility]:
    """Yield what each segment of a whole layout sees."""
    for queries in layout:
        spans = _joined(keys for keys in layout if _sees_all(queries, keys))
        causal = queries.valid and queries.image_id < 0
        yield Visibility(queries.start, queries.end, spans, causal, window)


def _sees_all(queries: Segment, keys: Segment) -> bool:
    is_earlier = keys.end <= queries.start
    is_same_image = keys.image_id == queries.image_id >= 0
    return keys.valid and (is_earlier or is_same_image)


def _joined(segments: Iterable[Segment]) -> tuple[Span, ...]:
    """Give the segments' spans, with those that touch made one."""
    spans: list[Span] = []
    for segment in segments:
        if spans and spans[-1][1] == segment.start:
            spans[-1] = (spans[-1][0], segment.end)
        else:
            spans.append((segment.start, segment.end))
    return tuple(spans)
