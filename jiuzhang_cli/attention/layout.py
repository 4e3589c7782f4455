"""A sequence's segments with their names, read from a description or from per-token metadata."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from jiuzhang_cli.attention.rule import TEXT, Segment, Sight, sights
from jiuzhang_cli.errors import UsageError

MOST_SEGMENTS = 1024
MOST_TOKENS = 100_000_000
DEFAULT_TOKENS = {"text": 4, "pad": 2, "img": 4, "target": 4}
ITEM = re.compile(r"(?:(text|pad|target)|img([0-9]{1,6}))(?::([0-9]{1,12})(?:[x×]([0-9]{1,12}))?)?")


@dataclass(frozen=True)
class Layout:
    """`pictures` gives, for each segment, the index of the first segment of the same picture or run of text."""

    segments: tuple[Segment, ...]
    pictures: tuple[int, ...]
    target_id: int | None

    def __post_init__(self) -> None:
        check_segment_count(len(self.segments))
        if self.length > MOST_TOKENS:
            raise UsageError(f"The layout has {self.length:,} tokens, and the limit is {MOST_TOKENS:,}.")

    @classmethod
    def of(cls, segments: Sequence[Segment], target_id: int | None) -> "Layout":
        return cls(tuple(segments), tuple(range(len(segments))), target_id)

    @classmethod
    def parse(cls, text: str) -> "Layout":
        items = [
            _item(item) for item in re.sub(r"\s", "", text).lower().replace("，", ",").removesuffix(",").split(",")
        ]
        target_id = 1 + max(image_id for _, image_id, _ in items)
        ends = accumulate(tokens for _, _, tokens in items)
        segments = [
            Segment(end - tokens, end, target_id if kind == "target" else image_id, kind != "pad")
            for (kind, image_id, tokens), end in zip(items, ends, strict=True)
        ]
        return cls.of(segments, target_id if any(kind == "target" for kind, _, _ in items) else None)

    @classmethod
    def from_tokens(cls, image_ids: np.ndarray, key_valid: np.ndarray) -> "Layout":
        """The largest id is the target's. Two touching images with one id cannot be told from one image."""
        cuts = np.flatnonzero((image_ids[1:] != image_ids[:-1]) | (key_valid[1:] != key_valid[:-1])) + 1
        check_segment_count(len(cuts) + 1)
        edges = pairwise([0, *cuts.tolist(), len(image_ids)])
        segments = [Segment(start, end, int(image_ids[start]), bool(key_valid[start])) for start, end in edges]
        pictures = [0]
        for index, (before, segment) in enumerate(pairwise(segments), 1):
            pictures.append(pictures[-1] if segment.image_id == before.image_id else index)
        largest = int(image_ids.max())
        return cls(tuple(segments), tuple(pictures), largest if largest >= 0 else None)

    @property
    def length(self) -> int:
        return self.segments[-1].end

    @cached_property
    def sights(self) -> list[Sight]:
        """One for each segment."""
        return list(sights(self.segments))

    @property
    def allowed_cells(self) -> int:
        return sum(sight.cells for sight in self.sights)

    @property
    def padding_keys(self) -> int:
        return sum(segment.end - segment.start for segment in self.segments if not segment.valid)

    @property
    def prefix_length(self) -> int:
        return next((segment.start for segment in self.segments if self.is_target(segment)), self.length)

    def is_target(self, segment: Segment) -> bool:
        return segment.image_id == self.target_id

    def kind(self, segment: Segment) -> str:
        if not segment.valid:
            return "pad"
        return "target" if self.is_target(segment) else "text" if segment.image_id == TEXT else "image"

    def name(self, segment: Segment) -> str:
        return f"img{segment.image_id}" if self.kind(segment) == "image" else self.kind(segment)

    def describe(self, segment: Segment) -> str:
        return f"{self.name(segment)} ({tokens_between(segment.start, segment.end)})"

    def rows(self, start: int, end: int) -> np.ndarray:
        """The mask's rows for queries [start, end), densely."""
        mask = np.zeros((end - start, self.length), dtype=bool)
        for sight in self.sights:
            first, last = max(sight.start, start), min(sight.end, end)
            if first < last:
                rows = mask[first - start : last - start]
                for low, high in sight.spans:
                    rows[:, low:high] = True
                if sight.causal:
                    rows[:, sight.start : last] = np.tri(
                        last - first, last - sight.start, first - sight.start, dtype=bool
                    )
        return mask


def tokens_between(start: int, end: int) -> str:
    return f"token {start}" if end - start == 1 else f"tokens {start} to {end - 1}"


def check_segment_count(count: int) -> None:
    if count > MOST_SEGMENTS:
        raise UsageError(f"The layout has {count:,} segments, and the limit is {MOST_SEGMENTS:,}.")


def _item(text: str) -> tuple[str, int, int]:
    """The kind, the image id and the count of tokens."""
    match = ITEM.fullmatch(text)
    if not match or (match[4] and match[1] in ("text", "pad")):
        raise UsageError(f"{text[:40]!r} is not a segment. Use text[:N], pad[:N], imgK[:N|:HxW] or target[:N|:HxW].")
    kind = match[1] or "img"
    tokens = int(match[3] or DEFAULT_TOKENS[kind]) * int(match[4] or 1)
    if not tokens:
        raise UsageError(f"The segment {text!r} has no tokens.")
    return kind, int(match[2] or TEXT), tokens
