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


Fault = tuple[str, Block]


def shared_ids(layout: Layout) -> Iterator[Fault]:
    for (one, first), (other, second) in combinations(zip(layout.pictures, layout.segments, strict=True), 2):
        if one != other and first.image_id == second.image_id >= 0:
            names = f"{layout.describe(first)} and {layout.describe(second)}"
            yield f"{names} share id {first.image_id}, so the first can read the second", Block.of(first, second)


def prefix_leaks(layout: Layout) -> Iterator[Fault]:
    """Padding after the target is harmless: it is never a key, so nothing depends on what it sees."""
    targets = [segment for segment in layout.segments if layout.is_target(segment)]
    for queries, sight in zip(layout.segments, layout.sights, strict=True):
        for keys in targets if queries.valid and not layout.is_target(queries) else ():
            if any(start <= keys.start < end for start, end in sight.spans):
                names = f"{layout.describe(queries)} can see {layout.describe(keys)}"
                yield f"{names}, so a prefix cache would be wrong", Block.of(queries, keys)


def empty_rows(layout: Layout) -> Iterator[Fault]:
    for queries, sight in zip(layout.segments, layout.sights, strict=True):
        if not sight.cells:
            problem = f"{layout.describe(queries)} can see no key, so a softmax there divides by zero"
            yield problem, Block(queries.start, queries.end, 0, layout.length)


def padding_blocks(layout: Layout) -> list[Block]:
    return [Block(0, layout.length, keys.start, keys.end) for keys in layout.segments if not keys.valid]


def padding_check(layout: Layout, expected: int | None) -> Check:
    closed = f"closed key columns: {layout.padding_keys}"
    if expected is None:
        return Check("padding_count", True, f"{closed}; --expect-padding would compare that")
    ok = layout.padding_keys == expected
    return Check("padding_count", ok, f"{closed}, expected: {expected}", [] if ok else padding_blocks(layout))


def run_checks(layout: Layout, expected_padding: int | None) -> list[Check]:
    checks = []
    for name, find, all_clear in (
        ("distinct_image_ids", shared_ids, "each image has its own id"),
        ("prefix_isolated", prefix_leaks, "the prefix cannot see the target"),
        ("rows_have_keys", empty_rows, "every row has a key"),
    ):
        faults = list(find(layout))
        more = f" (and {len(faults) - 1} more like it)" if len(faults) > 1 else ""
        checks.append(Check(name, not faults, faults[0][0] + more if faults else all_clear, [b for _, b in faults]))
    return [*checks, padding_check(layout, expected_padding)]
