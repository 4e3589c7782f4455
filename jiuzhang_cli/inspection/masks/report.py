"""A mask in words, as a grid of characters, and as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from jiuzhang_cli.attention.checks import Check
from jiuzhang_cli.attention.layout import Layout, tokens_between
from jiuzhang_cli.attention.rule import Segment
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.inspection.masks.cells import FAULT, HIDDEN, KINDS, raster
from jiuzhang_cli.inspection.tables import table
from jiuzhang_cli.units import format_bytes

MOST_ROWS = 64

# Text, and its colour if it has one.
Piece = tuple[str, str]


@dataclass(frozen=True)
class Report:
    layout: Layout
    checks: Sequence[Check]
    wrong: np.ndarray | None = None  # the cells where someone's mask parts from the rule
    cache_bytes: int | None = None

    @property
    def density(self) -> float:
        return self.layout.allowed_cells / self.layout.length**2

    def as_json(self) -> dict[str, Any]:
        layout = self.layout
        segments = [
            {"name": layout.name(s), "kind": layout.kind(s), "start": s.start, "end": s.end, "image_id": s.image_id}
            for s in layout.segments
        ]
        fields = {"length": layout.length, "prefix_length": layout.prefix_length, "segments": segments}
        fields |= {"allowed_cells": layout.allowed_cells, "density": self.density, "padding_keys": layout.padding_keys}
        fields |= {} if self.cache_bytes is None else {"prefix_cache_bytes": self.cache_bytes}
        return fields | {"checks": [{"name": c.name, "ok": c.ok, "detail": c.detail} for c in self.checks]}

    def as_grid(self, columns: int) -> list[Piece]:
        return [*self._grid(columns), ("\n" + self._table() + "\n" + self._summary() + "\n", ""), *self._verdicts()]

    def _grid(self, columns: int) -> list[Piece]:
        layout = self.layout
        name_width, number_width = max(len(layout.name(s)) for s in layout.segments), len(str(layout.length - 1))
        margin = name_width + number_width + 3
        scale = -(-layout.length // max(8, min(MOST_ROWS, columns - margin)))
        picture = raster(layout, self.checks, self.wrong, scale)
        step = 2 if 2 * len(picture) <= columns - margin else 1
        # Where several segments start in one block, the longest names it.
        starts = {s.start // scale: layout.name(s) for s in sorted(layout.segments, key=lambda s: s.end - s.start)}
        header = ""
        for column, name in sorted(starts.items()):
            header = header[: column * step].ljust(column * step) + "|" + name
        pieces = [(" " * margin + header[: max(columns - margin, 8)] + "\n", "")]
        for row, kinds in enumerate(picture):
            pieces.append((f"{starts.get(row, ''):<{name_width}} {row * scale:>{number_width}} ", ""))
            for index, run in groupby(kinds):
                pieces.append(
                    (KINDS[index].character.rjust(step) * len(list(run)), "" if index == 0 else KINDS[index].colour)
                )
            pieces.append(("\n", ""))
        pieces[0] = (pieces[0][0][2 - step :], "")
        pieces.append(("\n", ""))
        for kind in KINDS if (picture == KINDS.index(FAULT)).any() else KINDS[:-1]:
            pieces += [
                (("" if kind == HIDDEN else "   ") + kind.character, "" if kind == HIDDEN else kind.colour),
                (f" {kind.meaning}", ""),
            ]
        blocks = f" Each character is a block of {scale} x {scale} tokens." if scale > 1 else ""
        return [*pieces, (f"\nRows are queries and columns are keys.{blocks}\n", "")]

    def _table(self) -> str:
        layout, rows = self.layout, [("segment", "kind", "span", "tokens", "image id", "part")]
        for s in layout.segments:
            part = "target" if layout.is_target(s) else "prefix"
            rows.append(
                (layout.name(s), layout.kind(s), f"[{s.start}, {s.end})", str(s.end - s.start), str(s.image_id), part)
            )
        return table(rows, left=6)

    def _summary(self) -> str:
        layout = self.layout
        cache = "" if self.cache_bytes is None else f"The prefix cache takes {format_bytes(self.cache_bytes)}.\n"
        cells = f"{layout.allowed_cells:,} of {layout.length**2:,} cells are allowed (density {self.density:.1%})"
        return f"{layout.length:,} tokens, {layout.prefix_length:,} in the prefix. {cells}.\n{cache}"

    def _verdicts(self) -> list[Piece]:
        return [
            (f"{'ok  ' if c.ok else 'FAIL'}  {c.name}: {c.detail}\n", "" if c.ok else FAULT.colour) for c in self.checks
        ]


def explain_row(layout: Layout, token: int) -> str:
    if token >= layout.length:
        raise UsageError(f"--row {token} is past the last token, {layout.length - 1}.")
    own, sight = next(pair for pair in zip(layout.segments, layout.sights, strict=True) if token < pair[0].end)

    def line(seen: bool, keys: Segment, why: str) -> str:
        verb = "sees" if seen else "cannot see"
        return f"  {verb:<10}  {tokens_between(keys.start, keys.end)} ({layout.name(keys)}): {why}\n"

    lines, count = [], 0
    for keys in layout.segments:
        if any(start <= keys.start < end for start, end in sight.spans):
            why = "its own image, which sees all of itself" if keys == own else "it has the same image id"
            lines.append(line(True, keys, why if keys.image_id == own.image_id >= 0 else "it comes earlier"))
            count += keys.end - keys.start
        elif keys == own and sight.causal:
            lines.append(line(True, own._replace(end=token + 1), "text sees itself and what comes earlier"))
            lines += (
                [line(False, own._replace(start=token + 1), "text cannot see ahead")] if token + 1 < own.end else []
            )
            count += token + 1 - own.start
        else:
            lines.append(line(False, keys, "it comes later" if keys.valid else "padding is never a key"))
    return f"Token {token} is in {layout.describe(own)}. It sees {count:,} of {layout.length:,} keys.\n" + "".join(
        lines
    )
