"""A sequence's segments with their names, read from a description or from per-token metadata."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.attention.rule import TEXT, Segment, Visibility, visibility
from jiuzhang_cli.errors import UsageError

MOST_SEGMENTS = 1024
MOST_TOKENS = 100_000_000
DEFAULT_TOKENS = {"text": 4, "doc": 4, "pad": 2, "img": 4, "target": 4}
ITEM = re.compile(
    r"(?:(?P<kind>text|pad|target|doc)(?:(?<=doc)[0-9]{1,6})?|img(?P<image_id>[0-9]{1,6}))"
    r"(?::(?P<height>[0-9]{1,12})(?:[x×](?P<width>[0-9]{1,12}))?)?"
)


@dataclass(frozen=True)
class Layout:
    """A sequence as segments of text, padding and pictures, from which its mask follows.

    `pictures` gives, for each segment, the index of the first segment of the same picture or run of text.
    """

    segments: tuple[Segment, ...]
    pictures: tuple[int, ...]
    target_id: int | None
    window: int | None = None  # only plain text has one: see `causal`
    names: Mapping[int, str] = field(default_factory=dict, compare=False)  # of any segments with one, by their start
    is_joint: bool = False  # see `joint`
    # Where each document starts, if several are packed into the sequence. No token sees another document.
    documents: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_segment_count(len(self.segments))
        if self.length > MOST_TOKENS:
            raise UsageError(f"The layout has {self.length:,} tokens, and the limit is {MOST_TOKENS:,}.")

    @classmethod
    def of(cls, segments: Sequence[Segment], target_id: int | None) -> "Layout":
        """Make a layout in which each segment is a picture, or a run of text, of its own."""
        return cls(tuple(segments), tuple(range(len(segments))), target_id)

    @classmethod
    def causal(cls, length: int, window: int | None = None) -> "Layout":
        """Lay out plain text. With a sliding `window`, a query sees only that many keys, itself included."""
        return cls((Segment(0, length),), (0,), None, window)

    @classmethod
    def joint(cls, segments: Sequence[Segment], target_id: int, names: Mapping[int, str]) -> "Layout":
        """Lay out a sequence with no mask. Every token sees every other, so none is in a prefix."""
        return replace(cls.of(segments, target_id), names=names, is_joint=True)

    @classmethod
    def parse(cls, text: str) -> "Layout":
        """Read a description such as `text:5,img0:2x2,target`."""
        tidied = re.sub(r"\s", "", text).lower().replace("，", ",").removesuffix(",")
        items = [_parse_item(item) for item in tidied.split(",")]
        target_id = 1 + max(item.image_id for item in items)
        segments = []
        start = 0
        for item in items:
            image_id = target_id if item.kind == "target" else item.image_id
            segments.append(Segment(start, start + item.tokens, image_id, valid=item.kind != "pad"))
            start += item.tokens
        has_target = any(item.kind == "target" for item in items)
        starts = {0, *(segment.start for segment, item in zip(segments, items, strict=True) if item.kind == "doc")}
        return cls.of(segments, target_id if has_target else None).packed(sorted(starts))

    @classmethod
    def from_tokens(cls, image_ids: np.ndarray, key_valid: np.ndarray) -> "Layout":
        """Make a layout from each token's image id and validity. The largest id is the target's.

        Two touching images with one id cannot be told from one image.
        """
        changes = (image_ids[1:] != image_ids[:-1]) | (key_valid[1:] != key_valid[:-1])
        cuts = np.flatnonzero(changes) + 1
        check_segment_count(len(cuts) + 1)
        spans = pairwise([0, *cuts.tolist(), len(image_ids)])
        segments = [Segment(start, end, int(image_ids[start]), bool(key_valid[start])) for start, end in spans]
        pictures = [0]
        for index, (before, segment) in enumerate(pairwise(segments), 1):
            pictures.append(pictures[-1] if segment.image_id == before.image_id else index)
        largest = int(image_ids.max())
        return cls(tuple(segments), tuple(pictures), largest if largest >= 0 else None)

    def packed(self, starts: Sequence[int]) -> "Layout":
        """Cut the layout into documents that start at these tokens, of which the first is 0."""
        if len(starts) < 2:
            return self
        segments = []
        pictures = []
        for segment, picture in zip(self.segments, self.pictures, strict=True):
            cuts = [start for start in starts if segment.start < start < segment.end]
            for start, end in pairwise([segment.start, *cuts, segment.end]):
                segments.append(segment._replace(start=start, end=end))
                pictures.append(picture)
        renumbered = tuple(pictures.index(picture) for picture in pictures)
        return replace(self, segments=tuple(segments), pictures=renumbered, documents=tuple(starts))

    def document_of(self, token: int) -> int:
        return max(bisect_right(self.documents, token) - 1, 0)

    @property
    def length(self) -> int:
        return self.segments[-1].end

    @cached_property
    def visibility(self) -> list[Visibility]:
        """List what each segment sees."""
        if self.is_joint:
            everything = ((0, self.length),)
            return [Visibility(segment.start, segment.end, everything, causal=False) for segment in self.segments]
        documents = groupby(self.segments, key=lambda segment: self.document_of(segment.start))
        return [seen for _, segments in documents for seen in visibility(list(segments), self.window)]

    @property
    def allowed_cells(self) -> int:
        return sum(seen.cells for seen in self.visibility)

    @property
    def padding_keys(self) -> int:
        return sum(segment.end - segment.start for segment in self.segments if not segment.valid)

    @property
    def prefix_length(self) -> int:
        """Count the tokens before the target, which do not see it."""
        if self.is_joint:
            return 0
        return next((segment.start for segment in self.segments if self.is_target(segment)), self.length)

    def is_target(self, segment: Segment) -> bool:
        return segment.image_id == self.target_id

    def kind(self, segment: Segment) -> str:
        if not segment.valid:
            return "pad"
        if self.is_target(segment):
            return "target"
        return "text" if segment.image_id == TEXT else "image"

    def name(self, segment: Segment) -> str:
        kind = self.kind(segment)
        if kind == "text" and self.documents:
            return f"doc{self.document_of(segment.start)}"
        return self.names.get(segment.start, f"img{segment.image_id}" if kind == "image" else kind)

    def describe(self, segment: Segment) -> str:
        return f"{self.name(segment)} ({tokens_between(segment.start, segment.end)})"

    def rows(self, start: int, end: int) -> np.ndarray:
        """Build the mask's rows for queries [start, end), densely."""
        mask = np.zeros((end - start, self.length), dtype=bool)
        for seen in self.visibility:
            top = max(seen.start, start)
            bottom = min(seen.end, end)
            if top >= bottom:
                continue
            rows = mask[top - start : bottom - start]
            for left, right in seen.spans:
                rows[:, left:right] = True
            if seen.causal:
                own_keys = rows[:, seen.start : bottom]
                diagonal = top - seen.start
                own_keys |= np.tri(len(rows), bottom - seen.start, diagonal, dtype=bool)
                if seen.window and seen.window < self.length:
                    own_keys &= ~np.tri(len(rows), bottom - seen.start, diagonal - seen.window, dtype=bool)
        return mask


def tokens_between(start: int, end: int) -> str:
    return f"token {start}" if end - start == 1 else f"tokens {start} to {end - 1}"


def check_segment_count(count: int) -> None:
    if count > MOST_SEGMENTS:
        raise UsageError(f"The layout has {count:,} segments, and the limit is {MOST_SEGMENTS:,}.")


class _Item(NamedTuple):
    kind: str
    image_id: int
    tokens: int


def _parse_item(text: str) -> _Item:
    match = ITEM.fullmatch(text)
    if not match or (match["width"] and match["kind"] in ("text", "doc", "pad")):
        forms = "text[:N], doc[:N], pad[:N], imgK[:N|:HxW] or target[:N|:HxW]"
        raise UsageError(f"{text[:40]!r} is not a segment. Use {forms}.")
    kind = match["kind"] or "img"
    tokens = int(match["height"] or DEFAULT_TOKENS[kind]) * int(match["width"] or 1)
    if not tokens:
        raise UsageError(f"The segment {text!r} has no tokens.")
    return _Item(kind, int(match["image_id"] or TEXT), tokens)
