"""Someone else's mask against the rule: where it first parts, and the likely fault."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from jiuzhang_cli.attention.checks import Check
from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.attention.rule import TEXT


@dataclass(frozen=True)
class Comparison:
    check: Check
    wrong: np.ndarray | None
    fields: dict[str, Any]


def compare(layout: Layout, masks: np.ndarray) -> Comparison:
    """Of several masks along leading axes, the first that is wrong is reported."""
    rule = layout.rows(0, layout.length)
    for index in np.ndindex(masks.shape[:-2]):
        wrong = masks[index] != rule
        if count := int(np.count_nonzero(wrong)):
            query, key = divmod(int(wrong.argmax()), layout.length)
            faults = likely_faults(layout, rule, masks[index], wrong)
            names = [next(layout.name(s) for s in layout.segments if token < s.end) for token in (query, key)]
            detail = f"wrong cells: {count:,}" + (f" at {list(index)}" if masks.size > rule.size else "")
            detail += f". The first is query {query} ({names[0]}), key {key} ({names[1]}), which should be "
            detail += f"{'open' if rule[query, key] else 'closed'}. Likely fault: {'; '.join(faults) or 'none known'}"
            first = {"index": list(index), "query": query, "key": key, "expected": bool(rule[query, key])}
            fields = {"wrong_cells": count, "first_wrong": first, "faults": faults}
            return Comparison(Check("against", False, detail), wrong, fields)
    fields = {"wrong_cells": 0, "first_wrong": None, "faults": []}
    return Comparison(Check("against", True, "the mask equals the rule"), None, fields)


def likely_faults(layout: Layout, rule: np.ndarray, theirs: np.ndarray, wrong: np.ndarray) -> list[str]:
    """An explanation that rebuilds their mask exactly beats one that only fits its symptoms."""
    for inverted, transposed in product((False, True), repeat=2):
        mask = (theirs.T if transposed else theirs) ^ inverted
        faults, mistaken = misreadings(layout, mask)
        if np.array_equal(mistaken.rows(0, layout.length), mask):
            return ["inverted"] * inverted + ["transposed"] * transposed + faults
    if not (wrong & ~near_an_edge(rule)).any():
        return ["off by one"]
    if np.count_nonzero(wrong) > 0.9 * wrong.size:
        return ["inverted"]
    if 2 * np.count_nonzero(rule != theirs.T) < np.count_nonzero(wrong):
        return ["transposed"]
    return misreadings(layout, theirs)[0]


def misreadings(layout: Layout, theirs: np.ndarray) -> tuple[list[str], Layout]:
    """The faults in metadata that their mask shows signs of, and the layout that has them."""
    faults, segments = [], list(layout.segments)
    images = [index for index, segment in enumerate(segments) if segment.image_id >= 0]
    for index, segment in enumerate(layout.segments):
        own = slice(segment.start, segment.end)
        if not segment.valid:
            if theirs[own, own].diagonal().all():
                faults.append(f"padding open: {layout.describe(segment)}")
                segments[index] = segment._replace(valid=True)
        elif segment.image_id >= 0:
            earlier = (
                other for other in images if other < index and segments[other].image_id not in (TEXT, segment.image_id)
            )
            reader = next((i for i in earlier if theirs[segments[i].start : segments[i].end, own].all()), None)
            if reader is not None:
                faults.append(f"two images merged: {layout.name(layout.segments[reader])} and {layout.name(segment)}")
                segments[index] = segment._replace(image_id=segments[reader].image_id)
            elif segment.end - segment.start > 1 and np.array_equal(
                theirs[own, own], np.tri(own.stop - own.start, dtype=bool)
            ):
                faults.append(f"image left causal: {layout.name(segment)}")
                segments[index] = segment._replace(image_id=TEXT)
    return faults, Layout.of(segments, None)


def near_an_edge(rule: np.ndarray) -> np.ndarray:
    """The cells with a neighbour of the other value, which a shift by one token could flip. The outside is closed."""
    padded, near = np.pad(rule, 1), np.zeros_like(rule)
    for row, column in product(range(3), repeat=2):
        near |= padded[row : row + len(rule), column : column + len(rule)] != rule
    return near
