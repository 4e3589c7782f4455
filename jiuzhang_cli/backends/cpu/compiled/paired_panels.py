"""Panel products by Winograd's inner product, which `paired_product.py` explains, for blocks of Strassen's factors.

A block's depth is cut into fifths. The first two are paired, the next two are paired with the other sign, and the last
is multiplied plainly. Each line of a block, whether a row of inputs or a column of weights, is first scaled to a size
of one. Two more values then follow it: the size that it had, and the sum of the products of its own pairs.
"""

import math

from numba.core import cgutils

from jiuzhang_cli.backends.cpu.compiled.encoder_product import TILE_OUTPUTS, Tile
from jiuzhang_cli.backends.cpu.compiled.language import I64, INT, VOID, Builder, Value, compiled, inlined, primitive
from jiuzhang_cli.backends.cpu.compiled.paired_product import emit_add_pair, scale_outputs
from jiuzhang_cli.backends.cpu.compiled.panels import ROW_RUN
from jiuzhang_cli.backends.cpu.compiled.scalars import write
from jiuzhang_cli.backends.cpu.compiled.sizes import FACTOR_STRIDE, PANEL, QUARTER_DEPTH
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    LANES,
    LEAST_SCALE,
    Vector,
    emit_fma,
    emit_get,
    emit_prefetch,
    emit_put,
    fma,
    get,
    put,
    splat,
    total,
)

ROWS = 4  # of a tile, which is as many as AVX2's registers have room for
FIFTH = QUARTER_DEPTH // 5
# A line's two more values lie just past its end, which is where `scale_outputs` writes them.
SIZE_AT = QUARTER_DEPTH
OWN_SUM_AT = QUARTER_DEPTH + 1
# A tile fetches its share of the next rows while it works.
SHARE_BYTES = 4 * ROWS * FACTOR_STRIDE * TILE_OUTPUTS // PANEL


@inlined
def squares_and_pairs(line: int, fifth: int, step: int) -> tuple[Vector, Vector]:
    """Sum a line's squares, and the products of its pairs. Its fifths and its vectors are so many floats apart."""
    squares = pairs = splat(0.0)
    for index in range(0, fifth, step):
        first, second = get(line, index), get(line, index + fifth)
        third, fourth = get(line, index + 2 * fifth), get(line, index + 3 * fifth)
        last = get(line, index + 4 * fifth)
        squares = squares + (fma(first, first, second * second) + fma(third, third, fma(fourth, fourth, last * last)))
        pairs = pairs + (first * second - third * fourth)
    return squares, pairs


@inlined
def scale_row(row: int) -> None:
    """Scale a row to a size of one in place, and write its two more values after it."""
    squares, pairs = squares_and_pairs(row, FIFTH, LANES)
    size = math.sqrt(total(squares) * (1 / QUARTER_DEPTH) + LEAST_SCALE)
    gain = splat(1 / size)
    for index in range(0, QUARTER_DEPTH, LANES):
        put(row, index, get(row, index) * gain)
    write(row, SIZE_AT, size)
    write(row, OWN_SUM_AT, total(pairs * gain * gain))


@compiled
def scale_panel(panel: int) -> None:
    """Scale each column of a panel to a size of one in place, and write its two more values after it."""
    for columns in range(panel, panel + 4 * PANEL, 4 * LANES):
        squares, pairs = squares_and_pairs(columns, FIFTH * PANEL, PANEL)
        scale_outputs(columns, QUARTER_DEPTH, PANEL, squares, pairs)


@primitive(VOID, *[INT] * 4)
def add_tile(builder: Builder, sums: Value, x: Value, weights: Value, upcoming: Value) -> None:
    """Add a tile's products to its sums, each brought back to the sizes that its row and its column had."""
    tile = Tile(builder, ROWS, x, I64(ROWS), I64(FACTOR_STRIDE), weights, PANEL)
    with cgutils.for_range(builder, I64(FIFTH)) as loop:
        ahead = builder.add(upcoming, builder.mul(loop.index, I64(SHARE_BYTES // FIFTH)))
        for line in range(0, SHARE_BYTES // FIFTH, 64):
            emit_prefetch(builder, builder.add(ahead, I64(line)))
        first, second, third, fourth, last = (builder.add(loop.index, I64(part * FIFTH)) for part in range(5))
        emit_add_pair(tile, first, second, 1)
        emit_add_pair(tile, third, fourth, -1)
        tile.add_column(last)
    for (row, lane), slot in tile.totals.items():
        own = builder.fadd(tile.weights_of(I64(OWN_SUM_AT))[lane], tile.input_of(row, I64(OWN_SUM_AT)))
        size = builder.fmul(tile.weights_of(I64(SIZE_AT))[lane], tile.input_of(row, I64(SIZE_AT)))
        index = I64(row * PANEL + lane)
        dot = builder.fsub(builder.load(slot), own)
        emit_put(builder, sums, index, emit_fma(builder, dot, size, emit_get(builder, sums, index)))


@compiled
def add_paired(sums: int, left: int, right: int, rows: int) -> None:
    """Add left[rows, depth] @ right[depth, PANEL] to the sums. Both have been scaled."""
    for row in range(0, rows, ROWS):
        x = left + 4 * row * FACTOR_STRIDE
        for tile in range(PANEL // TILE_OUTPUTS):
            lane = tile * TILE_OUTPUTS
            upcoming = x + 4 * ROW_RUN * FACTOR_STRIDE + tile * SHARE_BYTES
            add_tile(sums + 4 * (row * PANEL + lane), x, right + 4 * lane, upcoming)
