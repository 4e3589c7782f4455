"""Matrix products with many rows, whose sums are added in the order that `dots.py` gives.

Here the outputs lie along the vectors, which is what reaches a processor's peak. So the columns that one lane adds up
in `dots.py` are gathered into a small product of their own, and those products are added in pairs as the lanes are.
"""

from typing import Any

from numba.core import cgutils

from jiuzhang_cli.backends.cpu.compiled.arguments import Product, TurnRows
from jiuzhang_cli.backends.cpu.compiled.language import (
    I64,
    INT,
    VOID,
    Builder,
    Value,
    as_float32,
    ceil_divide,
    compiled,
    even_stretch,
    inlined,
    primitive,
)
from jiuzhang_cli.backends.cpu.compiled.panels import (
    FEWER_ROWS,
    FEWEST_ROWS,
    MOST_ROWS,
    NEAR_BYTES,
    Tile,
    emit_put_tile,
    emit_tile,
    emit_tile_loop,
    transposer,
)
from jiuzhang_cli.backends.cpu.compiled.products import blocked_product
from jiuzhang_cli.backends.cpu.compiled.scalars import stack_floats
from jiuzhang_cli.backends.cpu.compiled.sizes import LONGEST_STRETCH, PANEL, SKEW
from jiuzhang_cli.backends.cpu.compiled.vectors import LANES, emit_get, prefetch

HALVINGS = LANES.bit_length() - 1
# Lanes are stored and taken so that the two halves of every sum follow each other: 0, 8, 4, 12 and so on.
LANE_ORDER = tuple(int(f"{turn:0{HALVINGS}b}"[::-1], 2) for turn in range(LANES))
# How many waiting sums each of them completes.
MERGES = tuple((turn ^ (turn + 1)).bit_length() - 1 for turn in range(LANES))

# Floats from one lane's columns to the next's, in a tile of rows and in a panel of weights.
ROWS_STRIDE = LONGEST_STRETCH + SKEW
WEIGHTS_STRIDE = LONGEST_STRETCH // LANES * PANEL + SKEW
TILE_BYTES = 4 * LANES * ROWS_STRIDE
WAITING_BYTES = 4 * MOST_ROWS * PANEL

turn_tile = transposer(1, ROWS_STRIDE, vector_stride=LANES, order=LANE_ORDER)
turn_panel = transposer(PANEL // LANES, WEIGHTS_STRIDE, vector_stride=PANEL, order=LANE_ORDER)
room_for_waiting = stack_floats(HALVINGS * WAITING_BYTES // 4)


def turn_rows(start: int, end: int, a: TurnRows, scratch: int) -> None:
    """Rearrange the rows, so that a product reads them as one stream. An item is a tile of rows."""
    stretch = even_stretch(a.width)
    tiles = ceil_divide(a.rows, MOST_ROWS)
    for tile in range(start, end):
        row = tile * MOST_ROWS
        rows = min(MOST_ROWS, a.rows - row)
        for first in range(0, a.width, stretch):
            target = a.out + (first // stretch * tiles + tile) * TILE_BYTES
            turn_tile(as_float32(), target, a.x, row * a.width + first, a.width, rows, min(stretch, a.width - first))


def emit_add(builder: Builder, sums: Tile, address: Value) -> None:
    for index, slot in sums.items():
        builder.store(builder.fadd(builder.load(slot), emit_get(builder, address, I64(index))), slot)


def lane_tile(rows: int) -> Any:
    """Make a primitive that multiplies one lane's columns, and adds the sums of the `merges` waiting halves.

    The result then waits in its turn or, if it covers every lane, is added to `out`.
    """

    @primitive(VOID, *[INT] * 6)
    def emit(
        builder: Builder, out: Value, waiting: Value, merges: Value, left: Value, right: Value, depth: Value
    ) -> None:
        def waiting_at(level: Value) -> Value:
            return builder.add(waiting, builder.mul(level, I64(WAITING_BYTES)))

        sums = emit_tile(builder, rows)
        emit_tile_loop(builder, sums, left, right, depth, row_stride=1, step=LANES, lookahead=NEAR_BYTES)
        is_whole = builder.icmp_signed("==", merges, I64(HALVINGS))
        with cgutils.for_range(builder, builder.add(merges, builder.zext(is_whole, I64))) as loop:
            is_last = builder.icmp_signed("==", loop.index, I64(HALVINGS))
            emit_add(builder, sums, builder.select(is_last, out, waiting_at(loop.index)))
        emit_put_tile(builder, builder.select(is_whole, out, waiting_at(merges)), sums)

    return emit


most_rows = lane_tile(MOST_ROWS)
fewer_rows = lane_tile(FEWER_ROWS)
fewest_rows = lane_tile(FEWEST_ROWS)


@compiled
def multiply_panel(
    sums: int, x: int, weights: int, rows: int, length: int, upcoming: int, size: int, width: int
) -> None:
    """Add one stretch of a panel's products, and fetch the `upcoming` one, whose elements have `size` bytes."""
    waiting = room_for_waiting()
    depth = ceil_divide(length, LANES)
    tiles = ceil_divide(rows, MOST_ROWS)
    fetched_rows = ceil_divide(PANEL, tiles)
    fetched_bytes = ceil_divide(size * length, LANES)
    for tile in range(tiles):
        row = tile * MOST_ROWS
        for turn in range(LANES):
            for fetched in range(tile * fetched_rows, min((tile + 1) * fetched_rows, PANEL)):
                for offset in range(turn * fetched_bytes, (turn + 1) * fetched_bytes, 64):
                    prefetch(upcoming + size * fetched * width + offset)
            left = x + tile * TILE_BYTES + 4 * turn * ROWS_STRIDE
            for column in range(0, PANEL, 2 * LANES):
                out = sums + 4 * (row * PANEL + column)
                right = weights + 4 * (turn * WEIGHTS_STRIDE + column)
                if rows - row > FEWER_ROWS:
                    most_rows(out, waiting + 4 * column, MERGES[turn], left, right, depth)
                elif rows - row > FEWEST_ROWS:
                    fewer_rows(out, waiting + 4 * column, MERGES[turn], left, right, depth)
                else:
                    fewest_rows(out, waiting + 4 * column, MERGES[turn], left, right, depth)


@inlined
def rows_at(a: Product, first_row: int, first_column: int, stretch: int) -> int:
    """Find a block of rows where `turn_rows` has left it."""
    tiles = ceil_divide(a.rows, MOST_ROWS)
    return a.x + (first_column // stretch * tiles + first_row // MOST_ROWS) * TILE_BYTES


multiply = blocked_product(even_stretch, rows_at, turn_panel, multiply_panel)
