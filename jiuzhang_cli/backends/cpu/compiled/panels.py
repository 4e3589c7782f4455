"""Small matrix products that run at the processor's peak, on operands laid out for them in the cache."""

from collections.abc import Sequence
from typing import Any

from numba.core import cgutils

from jiuzhang_cli.backends.cpu.compiled.arguments import Format
from jiuzhang_cli.backends.cpu.compiled.dots import emit_row_starts
from jiuzhang_cli.backends.cpu.compiled.language import (
    F32,
    FORMAT,
    I64,
    INT,
    VOID,
    Builder,
    Value,
    ceil_divide,
    compiled,
    format_constant,
    inlined,
    pointer,
    primitive,
)
from jiuzhang_cli.backends.cpu.compiled.sizes import PANEL, tile_rows
from jiuzhang_cli.backends.cpu.compiled.vectors import (
    ELEMENT_BYTES,
    FLOATS,
    INTS,
    LANES,
    element_bytes,
    emit_fma,
    emit_get,
    emit_load,
    emit_prefetch,
    emit_put,
    emit_splat,
    ints,
    put,
    splat,
)

# A tile's rows have two vectors each: the most that fit in the registers, and two smaller counts for the remainder.
MOST_ROWS = tile_rows(LANES)
FEWER_ROWS = 2 * MOST_ROWS // 3
FEWEST_ROWS = MOST_ROWS // 3
# Steps of depth in one turn of a tile's loop. A processor predicts the end of a shorter loop better.
UNROLLED = 4
# Rows that are fetched no further ahead than this go to the first level of cache, and others to the second.
NEAR_BYTES = 2048
# After each run of this many rows, some rows of the next panel's weights are fetched.
ROW_RUN = 12

Tile = dict[int, Value]  # the variable of each vector of sums, by its index in out[row, PANEL]


def emit_tile_loop(
    builder: Builder, sums: Tile, left: Value, right: Value, depth: Value, row_stride: int, step: int, lookahead: int
) -> None:
    """Add left[row, depth] @ right[depth, two vectors] to the sums. left[row, k] is at row * row_stride + k * step."""
    rows = len(sums) // 2
    step_bytes = 4 * max(rows, step)

    def fetch_ahead(k: Value) -> None:
        """Ask for the rows at the pace that they are consumed."""
        reached = builder.add(left, builder.mul(k, I64(step_bytes)))
        for line in range(0, step_bytes * UNROLLED, 64):
            emit_prefetch(
                builder, builder.add(reached, I64(lookahead + line)), level=1 if lookahead <= NEAR_BYTES else 2
            )

    def accumulate(k: Value) -> None:
        right_row = builder.mul(k, I64(PANEL))
        vectors = {lane: emit_get(builder, right, builder.add(right_row, I64(lane))) for lane in (0, LANES)}
        for row in range(rows):
            index = builder.add(builder.mul(k, I64(step)), I64(row * row_stride))
            factor = emit_splat(builder, builder.load(pointer(builder, left, F32, index), typ=F32))
            for lane, vector in vectors.items():
                slot = sums[row * PANEL + lane]
                builder.store(emit_fma(builder, factor, vector, builder.load(slot)), slot)

    in_whole_turns = builder.and_(depth, I64(-UNROLLED))
    with cgutils.for_range_slice(builder, I64(0), in_whole_turns, I64(UNROLLED)) as (k, _):
        if lookahead:
            fetch_ahead(k)
        for offset in range(UNROLLED):
            accumulate(builder.add(k, I64(offset)))
    with cgutils.for_range_slice(builder, in_whole_turns, depth, I64(1)) as (k, _):
        accumulate(k)


def emit_tile(builder: Builder, rows: int, start: Value = None) -> Tile:
    """Make a tile's variables, from the sums at `start` or else from zero."""
    indexes = [row * PANEL + lane for row in range(rows) for lane in (0, LANES)]
    values = [FLOATS(None) if start is None else emit_get(builder, start, I64(index)) for index in indexes]
    return {index: cgutils.alloca_once_value(builder, value) for index, value in zip(indexes, values, strict=True)}


def emit_put_tile(builder: Builder, out: Value, sums: Tile) -> None:
    for index, slot in sums.items():
        emit_put(builder, out, I64(index), builder.load(slot))


def register_tile(rows: int, row_stride: int, step: int, adds: bool, lookahead: int) -> Any:
    @primitive(VOID, INT, INT, INT, INT)
    def emit(builder: Builder, out: Value, left: Value, right: Value, depth: Value) -> None:
        sums = emit_tile(builder, rows, out if adds else None)
        emit_tile_loop(builder, sums, left, right, depth, row_stride, step, lookahead)
        emit_put_tile(builder, out, sums)

    return emit


def panel_product(row_stride: int, step: int, adds: bool, lookahead: int = 0) -> Any:
    """Make a function for out[rows, PANEL] = left[rows, depth] @ right[depth, PANEL], or += if it `adds`.

    left[row, k] is at row * row_stride + k * step. Rows go in fours, so both need room for the count rounded up.
    """
    most_rows = register_tile(MOST_ROWS, row_stride, step, adds, lookahead)
    fewer_rows = register_tile(FEWER_ROWS, row_stride, step, adds, lookahead)
    fewest_rows = register_tile(FEWEST_ROWS, row_stride, step, adds, lookahead)

    @compiled
    def product(out: int, left: int, right: int, rows: int, depth: int) -> None:
        for row in range(0, rows, MOST_ROWS):
            source = left + 4 * row * row_stride
            for column in range(0, PANEL, 2 * LANES):
                target = out + 4 * (row * PANEL + column)
                if rows - row > FEWER_ROWS:
                    most_rows(target, source, right + 4 * column, depth)
                elif rows - row > FEWEST_ROWS:
                    fewer_rows(target, source, right + 4 * column, depth)
                else:
                    fewest_rows(target, source, right + 4 * column, depth)

    return product


@inlined
def fetched_beside(row: int, rows: int) -> tuple[int, int]:
    """Choose the next panel's rows to fetch beside the run that starts at `row`, so that all runs share them."""
    each_run = ceil_divide(PANEL, ceil_divide(rows, ROW_RUN))
    first = row // ROW_RUN * each_run
    return first, min(first + each_run, PANEL)


@compiled
def clear_sums(sums: int, rows: int) -> None:
    """Clear as much as a panel product of so many rows adds to."""
    for index in range(0, 4 * ceil_divide(rows, 4) * PANEL, LANES):
        put(sums, index, splat(0.0))


def emit_transposed(builder: Builder, vectors: list[Value]) -> list[Value]:
    half = LANES // 2
    interleavings = [INTS([first + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for first in (0, half)]
    for _ in range(half.bit_length()):  # a perfect shuffle, done log2(LANES) times, is a transposition
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [builder.shuffle_vector(a, b, interleaving) for a, b in pairs for interleaving in interleavings]
    return vectors


is_bfloat16 = format_constant({Format.bfloat16: 1})


def transposer(vectors: int, lane_stride: int, vector_stride: int, order: Sequence[int] = range(LANES)) -> Any:
    """Make a function that turns stored rows, so that each of their columns becomes so many `vectors`.

    A column that was in lane `order[l]` of its row's vector `v` goes to float l * lane_stride + v * vector_stride.
    """

    def place(column: int) -> Value:
        return I64(order.index(column % LANES) * lane_stride + column // LANES * vector_stride)

    @primitive(VOID, *[INT] * 4)
    def two_squares(builder: Builder, out: Value, source: Value, stride: Value, rows: Value) -> None:
        """Turn bfloat16 values. Two neighbours move as one word and are widened later, which halves the shuffles."""
        starts = emit_row_starts(builder, source, LANES, rows, builder.mul(stride, I64(2)))
        words = [builder.bitcast(emit_get(builder, start, I64(0)), INTS) for start in starts]
        for pair, vector in enumerate(emit_transposed(builder, words)):
            first = builder.shl(vector, ints(16))
            second = builder.and_(vector, ints(-1 << 16))
            emit_put(builder, out, place(2 * pair), builder.bitcast(first, FLOATS))
            emit_put(builder, out, place(2 * pair + 1), builder.bitcast(second, FLOATS))

    @primitive(VOID, FORMAT, *[INT] * 5)
    def square(
        builder: Builder, format: Format, out: Value, source: Value, stride: Value, rows: Value, columns: Value
    ) -> None:
        """Turn one square. Rows past `rows` repeat the last, and columns past `columns` are zero."""
        starts = emit_row_starts(builder, source, LANES, rows, builder.mul(stride, I64(ELEMENT_BYTES[format])))
        slots = [cgutils.alloca_once(builder, FLOATS) for _ in starts]

        def load_rows(count: Value) -> None:
            for start, slot in zip(starts, slots, strict=True):
                builder.store(emit_load(builder, format, start, I64(0), count), slot)

        with builder.if_else(builder.icmp_signed(">=", columns, I64(LANES)), likely=True) as (whole, partial):
            with whole:
                load_rows(None)
            with partial:
                load_rows(columns)
        for column, vector in enumerate(emit_transposed(builder, [builder.load(slot) for slot in slots])):
            emit_put(builder, out, place(column), vector)

    @compiled
    def transpose(format: Format, out: int, source: int, first: int, stride: int, rows: int, columns: int) -> None:
        """Turn the rows from element `first` on. `out` needs room for the columns rounded up to whole vectors."""
        in_pairs = columns - columns % (2 * LANES) if is_bfloat16(format) else 0
        for lane in range(0, vectors * LANES, LANES):
            row = min(lane, rows - 1)
            for column in range(0, in_pairs, 2 * LANES):
                corner = source + 2 * (first + row * stride + column)
                two_squares(out + 4 * (column // LANES * vector_stride + lane), corner, stride, rows - row)
            for column in range(in_pairs, columns, LANES):
                corner = source + element_bytes(format) * (first + row * stride + column)
                target = out + 4 * (column // LANES * vector_stride + lane)
                square(format, target, corner, stride, rows - row, columns - column)

    return transpose


# Up to PANEL stored rows become the columns of out[column, PANEL].
transpose_panel = transposer(PANEL // LANES, lane_stride=PANEL, vector_stride=LANES * PANEL)
