"""All that is found out about one mask: its JSON, and in words what one token sees and why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jiuzhang_cli.attention.checks import Check
from jiuzhang_cli.attention.layout import Layout, tokens_between
from jiuzhang_cli.attention.rule import Segment
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.inspection.masks.cells import FAULT, UNEXPLAINED_CLOSED, UNEXPLAINED_OPEN, CellKind
from jiuzhang_cli.inspection.masks.compare import Comparison

MOST_NAMED = 12  # segments, in a report's repr


class ModelFacts(NamedTuple):
    """What a model adds to its request's layout."""

    cache_bytes: int  # that the prefix fills
    layer_windows: Sequence[int | None] = ()  # of a text model
    layer: int = 0  # whose mask the layout is

    @property
    def layers_differ(self) -> bool:
        return len(set(self.layer_windows)) > 1


class Explained(NamedTuple):
    """Someone's mask, from which the layout was inferred."""

    cells: np.ndarray
    remark: str | None  # which one it is, of several that differ


@dataclass(frozen=True, repr=False)
class Report:
    layout: Layout
    checks: Sequence[Check]
    model: ModelFacts | None
    comparison: Comparison | None
    row: str | None  # what the chosen token sees, in words
    explained: Explained | None = None

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    @property
    def length(self) -> int:
        return self.layout.length

    def rows(self, start: int, end: int) -> np.ndarray:
        """Give rows of the shown mask: someone's own if the layout was inferred from it, and otherwise the rule's."""
        return self.explained.cells[start:end] if self.explained else self.layout.rows(start, end)

    @property
    def allowed_cells(self) -> int:
        return int(np.count_nonzero(self.explained.cells)) if self.explained else self.layout.allowed_cells

    @property
    def density(self) -> float:
        return self.allowed_cells / self.length**2

    @property
    def marks(self) -> dict[CellKind, np.ndarray]:
        """Mark the cells where someone's mask parts from the rule."""
        wrong = self.comparison.wrong if self.comparison else None
        if wrong is None:
            return {}
        if self.explained is None:
            return {FAULT: wrong}
        return {UNEXPLAINED_CLOSED: wrong & ~self.explained.cells, UNEXPLAINED_OPEN: wrong & self.explained.cells}

    @property
    def remark(self) -> str | None:
        """Say that the mask is only one of several, where that is so."""
        if self.explained:
            return self.explained.remark
        model = self.model
        if not (model and model.layers_differ):
            return None
        alike = model.layer_windows.count(self.layout.window)
        has = f"a sliding window of {self.layout.window}" if self.layout.window else "no sliding window"
        share = f"{alike} of {len(model.layer_windows)}"
        return f"The layers differ. This is layer {model.layer}, which has {has} ({share} do). --layer shows another."

    def as_json(self) -> dict[str, Any]:
        layout = self.layout
        segments = [
            {"name": layout.name(s), "kind": layout.kind(s), "start": s.start, "end": s.end, "image_id": s.image_id}
            for s in layout.segments
        ]
        fields = {
            "length": layout.length,
            "prefix_length": layout.prefix_length,
            "segments": segments,
            "window": layout.window,
            "allowed_cells": self.allowed_cells,
            "density": self.density,
            "padding_keys": layout.padding_keys,
            "checks": [{"name": check.name, "ok": check.ok, "detail": check.detail} for check in self.checks],
        }
        if layout.documents:
            fields["documents"] = list(layout.documents)
        if self.model:
            fields["prefix_cache_bytes"] = self.model.cache_bytes
        if self.model and self.model.layers_differ:
            fields |= {"layer": self.model.layer, "layer_windows": self.model.layer_windows}
        if self.row:
            fields["row"] = self.row
        if self.comparison:
            fields["unexplained" if self.explained else "against"] = self.comparison.as_json()
        return fields

    def __repr__(self) -> str:
        """Describe the report briefly enough for a failed assertion to show."""
        segments = ",".join(f"{self.layout.name(s)}:{s.end - s.start}" for s in self.layout.segments[:MOST_NAMED])
        more = ",..." if len(self.layout.segments) > MOST_NAMED else ""
        window = f", window {self.layout.window}" if self.layout.window else ""
        failures = "; ".join(f"{check.name} failed: {check.detail}" for check in self.checks if not check.ok)
        return f"<mask {segments}{more}{window}: {failures or 'ok'}>"


class Verdict(NamedTuple):
    keys: Segment
    is_seen: bool
    reason: str


def explain_row(layout: Layout, token: int) -> str:
    if token >= layout.length:
        raise UsageError(f"`row={token}` is past the last token, {layout.length - 1}.")
    index = next(index for index, segment in enumerate(layout.segments) if token < segment.end)
    verdicts = [verdict for verdict in _verdicts(layout, index, token) if verdict.keys.start < verdict.keys.end]
    seen = sum(keys.end - keys.start for keys, is_seen, _ in verdicts if is_seen)
    place = layout.describe(layout.segments[index])
    text = f"Token {token} is in {place}. It sees {seen:,} of {layout.length:,} keys.\n"
    for keys, is_seen, reason in verdicts:
        verb = "sees" if is_seen else "cannot see"
        text += f"  {verb:<10}  {tokens_between(keys.start, keys.end)} ({layout.name(keys)}): {reason}\n"
    return text


def _verdicts(layout: Layout, index: int, token: int) -> Iterator[Verdict]:
    """Yield whether and why the token sees each run of keys. It is in the segment at `index`.

    The runs cover every key in order, and some may be empty.
    """
    own = layout.segments[index]
    seen = layout.visibility[index]
    for keys in layout.segments:
        if any(start <= keys.start < end for start, end in seen.spans):
            yield Verdict(keys, True, "this model has no mask" if layout.is_joint else _why_seen(own, keys))
        elif keys == own and seen.causal:
            first = max(own.start, token + 1 - layout.window) if layout.window else own.start
            yield Verdict(own._replace(end=first), False, f"it is outside the sliding window of {layout.window}")
            yield Verdict(own._replace(start=first, end=token + 1), True, "text sees itself and what comes earlier")
            yield Verdict(own._replace(start=token + 1), False, "text cannot see ahead")
        elif layout.document_of(keys.start) != layout.document_of(token):
            yield Verdict(keys, False, "it is in another document")
        else:
            yield Verdict(keys, False, "it comes later" if keys.valid else "padding is never a key")


def _why_seen(own: Segment, keys: Segment) -> str:
    if keys == own:
        return "its own image, which sees all of itself"
    return "it has the same image id" if keys.image_id == own.image_id >= 0 else "it comes earlier"
