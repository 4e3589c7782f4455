"""Someone else's mask against the rule: where it first parts, and the likely fault."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np

from jiuzhang_cli.attention.checks import Check
from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.attention.rule import TEXT, Segment
from jiuzhang_cli.inspection.masks.dense import count_differences

# A mask with more than this share of its cells wrong is taken to be inverted.
NEARLY_ALL = 0.9


class WrongCell(NamedTuple):
    leading_index: list[int]  # of the mask, along the array's batch and head axes
    query: int
    key: int
    should_be_open: bool


@dataclass(frozen=True)
class Comparison:
    check: Check
    wrong: np.ndarray | None = None  # True for each wrong cell
    first: WrongCell | None = None
    faults: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        if self.wrong is None or self.first is None:
            return {"wrong_cells": 0, "first_wrong": None, "faults": []}
        first = self.first
        cell = {"index": first.leading_index, "query": first.query, "key": first.key, "expected": first.should_be_open}
        return {"wrong_cells": int(np.count_nonzero(self.wrong)), "first_wrong": cell, "faults": self.faults}


def compare(layout: Layout, masks: np.ndarray) -> Comparison:
    """Compare masks with the layout's rule. Of several along leading axes, the first that is wrong is reported."""
    for index in np.ndindex(masks.shape[:-2]):
        if not count_differences(layout, masks[index]):
            continue
        rule = layout.rows(0, layout.length)
        wrong = masks[index] != rule
        query, key = divmod(int(wrong.argmax()), layout.length)
        first = WrongCell(list(index), query, key, bool(rule[query, key]))
        faults = _likely_faults(layout, rule, masks[index], wrong)
        which_mask = f" at {list(index)}" if masks.size > rule.size else ""
        detail = (
            f"wrong cells: {np.count_nonzero(wrong):,}{which_mask}. The first is {_described(layout, first)}. "
            f"Likely fault: {'; '.join(faults) or 'none known'}"
        )
        return Comparison(Check("against", False, detail), wrong, first, faults)
    return Comparison(Check("against", True, "the mask equals the rule"))


def flipped(mask: np.ndarray) -> Iterator[tuple[list[str], np.ndarray]]:
    """Yield the names of each common mix-up, and the mask with that undone."""
    yield ["transposed"], mask.T
    yield ["inverted"], ~mask
    yield ["inverted", "transposed"], ~mask.T


def _described(layout: Layout, cell: WrongCell) -> str:
    def named(token: int) -> str:
        segment = next(segment for segment in layout.segments if token < segment.end)
        return f"{token} ({layout.name(segment)})"

    state = "open" if cell.should_be_open else "closed"
    return f"query {named(cell.query)}, key {named(cell.key)}, which should be {state}"


def _likely_faults(layout: Layout, rule: np.ndarray, theirs: np.ndarray, wrong: np.ndarray) -> list[str]:
    """Name the mistakes that would give their mask.

    An explanation that rebuilds it exactly beats one that only fits its symptoms.
    """
    for flips, undone in chain([([], theirs)], flipped(theirs)):
        faults, mistaken = _misreadings(layout, undone)
        if np.array_equal(mistaken.rows(0, layout.length), undone):
            return flips + faults
    wrong_count = np.count_nonzero(wrong)
    if not (wrong & ~_near_an_edge(rule)).any():
        return ["off by one"]
    if wrong_count > NEARLY_ALL * wrong.size:
        return ["inverted"]
    if np.count_nonzero(rule != theirs.T) < wrong_count / 2:
        return ["transposed"]
    faults, _ = _misreadings(layout, theirs)
    return faults


def _misreadings(layout: Layout, theirs: np.ndarray) -> tuple[list[str], Layout]:
    """Give the faults in metadata that their mask shows signs of, and the layout that has those faults."""
    if layout.window and layout.window < layout.length and theirs[-1].all():
        return ["sliding window ignored"], replace(layout, window=None)
    if layout.documents and theirs[layout.documents[1], : layout.documents[1]].any():
        return ["documents not kept apart"], replace(layout, documents=())
    faults = []
    segments = list(layout.segments)
    for index, segment in enumerate(layout.segments):
        own_cells = _cells(theirs, segment, segment)
        if not segment.valid:
            if own_cells.diagonal().all():
                faults.append(f"padding open: {layout.describe(segment)}")
                segments[index] = segment._replace(valid=True)
        elif segment.image_id == TEXT:
            continue
        elif (reader := _earlier_reader(theirs, segments, index)) is not None:
            faults.append(f"two images merged: {layout.name(layout.segments[reader])} and {layout.name(segment)}")
            segments[index] = segment._replace(image_id=segments[reader].image_id)
        elif len(own_cells) > 1 and np.array_equal(own_cells, np.tri(len(own_cells), dtype=bool)):
            faults.append(f"image left causal: {layout.name(segment)}")
            segments[index] = segment._replace(image_id=TEXT)
    return faults, replace(layout, segments=tuple(segments))


def _earlier_reader(theirs: np.ndarray, segments: list[Segment], index: int) -> int | None:
    """Find the index of an earlier image that, in their mask, sees all of this one."""
    image = segments[index]
    for earlier, reader in enumerate(segments[:index]):
        if reader.image_id not in (TEXT, image.image_id) and _cells(theirs, reader, image).all():
            return earlier
    return None


def _cells(mask: np.ndarray, queries: Segment, keys: Segment) -> np.ndarray:
    return mask[queries.start : queries.end, keys.start : keys.end]


def _near_an_edge(rule: np.ndarray) -> np.ndarray:
    """Mark the cells that a shift by one token could flip: those with a neighbour of the other value.

    The outside counts as closed.
    """
    padded = np.pad(rule, 1)
    near = np.zeros_like(rule)
    for row, column in product(range(3), repeat=2):
        near |= padded[row : row + len(rule), column : column + len(rule)] != rule
    return near
