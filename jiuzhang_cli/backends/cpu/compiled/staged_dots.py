"""Dot products for more rows than decoding one sequence has, where arithmetic is the limit and not memory.

A stretch of the stored rows is widened once, into the first level of cache, and then meets every row of `x`.
Each sum adds in the same order as in `dots.py`, so the two give the same bits.
"""

from typing import Any

from numba.core import cgutils

from jiuzhang_cli.backends.cpu.compiled.arguments import Format
from jiuzhang_cli.backends.cpu.compiled.dots import (
    PREFETCH_BYTES,
    REGISTER_COLUMNS,
    REGISTER_ROWS,
    clear_rows,
    emit_row_starts,
    emit_totals,
    emit_vector_loop,
)
from jiuzhang_cli.backends.cpu.compiled.language import (
    FORMAT,
    I64,
    INT,
    VOID,
    Builder,
    Value,
    ceil_divide,
    compiled,
    even_stretch,
    primitive,
)
from jiuzhang_cli.backends.cpu.compiled.sizes import OUTPUT_BLOCK
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    ELEMENT_BYTES,
    FLOATS,
    LANES,
    element_bytes,
    emit_fma,
    emit_get,
    emit_load,
    emit_prefetch,
    emit_put,
)

# With no widening to do, a tile has registers for half as many rows again.
TALL_ROWS = REGISTER_ROWS * 3 // 2


def emit_staged_index(builder: Builder, index: Value, column: int) -> Value:
    """Give a vector's place in the widened stretch, which lies as [vector, column, lane]."""
    return builder.add(builder.mul(index, I64(REGISTER_COLUMNS)), I64(column * LANES))


@primitive(VOID, FORMAT, *[INT] * 5)
def stage(
    builder: Builder, format: Format, out: Value, stored: Value, count: Value, width: Value, length: Value
) -> None:
    """Widens `length` elements of each of REGISTER_COLUMNS stored rows."""
    starts = emit_row_starts(builder, stored, REGISTER_COLUMNS, count, builder.mul(width, I64(ELEMENT_BYTES[format])))

    def widen(index: Value, lanes: Value) -> None:
        for column, start in enumerate(starts):
            values = emit_load(builder, format, start, index, lanes)
            emit_put(builder, out, emit_staged_index(builder, index, column), values)

    emit_vector_loop(builder, length, widen)


def tile(rows: int) -> Any:
    """Make a primitive that adds to out[row, column] the products of `rows` rows of `x` with the staged stretch.

    Memory is fetched from `ahead` on, at a `pace` of so many bytes for each vector.
    """

    @primitive(VOID, *[INT] * 8)
    def emit(
        builder: Builder,
        out: Value,
        x: Value,
        row_count: Value,
        width: Value,
        staged: Value,
        length: Value,
        ahead: Value,
        pace: Value,
    ) -> None:
        x_rows = emit_row_starts(builder, x, rows, row_count, builder.mul(width, I64(4)))
        sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(REGISTER_COLUMNS)] for _ in x_rows]
        fetched = cgutils.alloca_once_value(builder, ahead)

        def accumulate(index: Value, lanes: Value) -> None:
            emit_prefetch(builder, builder.load(fetched))
            builder.store(builder.add(builder.load(fetched), pace), fetched)
            row_values = [emit_get(builder, start, index, lanes) for start in x_rows]
            for column in range(REGISTER_COLUMNS):
                weights = emit_get(builder, staged, emit_staged_index(builder, index, column))
                for values, row_sums in zip(row_values, sums, strict=True):
                    slot = row_sums[column]
                    builder.store(emit_fma(builder, values, weights, builder.load(slot)), slot)

        emit_vector_loop(builder, length, accumulate)
        emit_totals(builder, out, sums)

    return emit


tall_tile = tile(TALL_ROWS)
short_tile = tile(REGISTER_ROWS)


@compiled
def staged_dots(format: Format, out: int, x: int, rows: int, stored: int, count: int, width: int, scratch: int) -> None:
    """Write out[row, column] for up to OUTPUT_BLOCK stored rows. `out` needs room for whole tiles."""
    size = element_bytes(format)
    stretch = even_stretch(width)
    clear_rows(out, rows + TALL_ROWS)
    # Between them, the tiles of one stretch fetch as much as that stretch has.
    pace = ceil_divide(REGISTER_COLUMNS * LANES * size, ceil_divide(rows, TALL_ROWS))
    for column in range(0, count, REGISTER_COLUMNS):
        columns = stored + column * width * size
        for first in range(0, width, stretch):
            length = min(stretch, width - first)
            stage(format, scratch, columns + first * size, count - column, width, length)
            ahead = columns + REGISTER_COLUMNS * (width + first) * size + PREFETCH_BYTES
            for row in range(0, rows, TALL_ROWS):
                target = out + 4 * (row * OUTPUT_BLOCK + column)
                source = x + 4 * (row * width + first)
                if rows - row > REGISTER_ROWS:
                    tall_tile(target, source, rows - row, width, scratch, length, ahead, pace)
                else:
                    short_tile(target, source, rows - row, width, scratch, length, ahead, pace)
                ahead += pace * length // LANES
