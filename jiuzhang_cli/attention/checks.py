"""What can be wrong with a layout, and which cells show it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.attention.rule import Segment


class Block(NamedTuple):
    """Queries [top, bottom) by keys [left, right). A `triangle` holds only the cells on and under the diagonal."""

    top: int
    bottom: int
    left: int
    right: int
    triangle: bool = False

    @classmethod
    def of(cls, queries: Segment, keys: Segment) -> "Block":
        return cls(queries.start, queries.end, keys.start, keys.end)


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    blocks: list[Block] = field(default_factory=list)


class Fault(NamedTuple):
    detail: str
    block: Block


def run_checks(layout: Layout, expected_padding: int | None) -> list[Check]:
    isolation = "there is no prefix" if layout.is_joint else "the prefix cannot see the target"
    return [
        _check("distinct_image_ids", shared_ids(layout), if_none="each image has its own id"),
        _check("prefix_isolated", prefix_leaks(layout), if_none=isolation),
        _check("rows_have_keys", empty_rows(layout), if_none="every row has a key"),
        padding_check(layout, expected_padding),
    ]


def _check(name: str, found: Iterator[Fault], if_none: str) -> Check:
    """Sum up faults as one check, which describes the first and marks the cells of all."""
    faults = list(found)
    if not faults:
        return Check(name, True, if_none)
    more = f" (and {len(faults) - 1} more like it)" if len(faults) > 1 else ""
    return Check(name, False, faults[0].detail + more, [fault.block for fault in faults])


def shared_ids(layout: Layout) -> Iterator[Fault]:
    numbered = zip(layout.pictures, layout.segments, strict=True)
    for (first_picture, first), (second_picture, second) in combinations(numbered, 2):
        if first_picture != second_picture and first.image_id == second.image_id >= 0:
            names = f"{layout.describe(first)} and {layout.describe(second)}"
            detail = f"{names} share id {first.image_id}, so the first can read the second"
            yield Fault(detail, Block.of(first, second))


def prefix_leaks(layout: Layout) -> Iterator[Fault]:
    """Yield each place where the prefix sees the target, which would make a prefix cache wrong.

    Padding after the target is harmless: it is never a key, so nothing depends on what it sees.
    """
    if layout.is_joint:
        return
    targets = [segment for segment in layout.segments if layout.is_target(segment)]
    for queries, seen in zip(layout.segments, layout.visibility, strict=True):
        if not queries.valid or layout.is_target(queries):
            continue
        for keys in targets:
            if any(start <= keys.start < end for start, end in seen.spans):
                names = f"{layout.describe(queries)} can see {layout.describe(keys)}"
                yield Fault(f"{names}, so a prefix cache would be wrong", Block.of(queries, keys))


def empty_rows(layout: Layout) -> Iterator[Fault]:
    for queries, seen in zip(layout.segments, layout.visibility, strict=True):
        if not seen.cells:
            detail = f"{layout.describe(queries)} can see no key, so a softmax there divides by zero"
            yield Fault(detail, Block(queries.start, queries.end, 0, layout.length))


def padding_blocks(layout: Layout) -> list[Block]:
    return [Block(0, layout.length, keys.start, keys.end) for keys in layout.segments if not keys.valid]


def padding_check(layout: Layout, expected: int | None) -> Check:
    closed = f"closed key columns: {layout.padding_keys}"
    if expected is None:
        return Check("padding_count", True, f"{closed}; --expect-padding would compare that")
    ok = layout.padding_keys == expected
    return Check("padding_count", ok, f"{closed}, expected: {expected}", [] if ok else padding_blocks(layout))
