"""Small matrix products that run at the processor's peak, on operands laid out for them in the cache."""

from typing import Any

from numba import types
from numba.core import cgutils

from jiuzhang_cli.backends.cpu.encoding import BFLOAT16, FLOAT16, FLOAT32
from jiuzhang_cli.backends.cpu.heavy_encoding import PANEL
from jiuzhang_cli.backends.cpu.kernels.vectors import (
    ELEMENT_BYTES,
    F32,
    FLOATS,
    I64,
    INTS,
    LANES,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_store,
    kernel,
    llvm,
    pointer,
    primitive,
    repeated,
)

# Rows of two vectors each: the most that fit in the registers, and two smaller counts for the remainder.
MOST_ROWS, FEWER_ROWS, FEWEST_ROWS = (12, 8, 4) if LANES == 16 else (6, 4, 2)


def register_tile(rows: int, row_stride: int, step: int, adds: bool, lookahead: int) -> Any:
    @primitive(types.void, *[types.int64] * 4)
    def emit(builder: Any, out: Any, left: Any, right: Any, depth: Any) -> None:
        places = [[I64(row * PANEL + lane) for lane in (0, LANES)] for row in range(rows)]
        starts = [[emit_load(builder, FLOAT32, out, at) if adds else FLOATS(None) for at in row] for row in places]
        sums = [[cgutils.alloca_once_value(builder, start) for start in row] for row in starts]
        with cgutils.for_range(builder, depth) as loop:
            column = builder.mul(loop.index, I64(PANEL))
            vectors = [emit_load(builder, FLOAT32, right, builder.add(column, I64(lane))) for lane in (0, LANES)]
            if lookahead:  # at the pace that the rows are consumed
                emit_prefetch(
                    builder, builder.add(left, builder.add(I64(lookahead), builder.mul(loop.index, I64(4 * rows))))
                )
            for row, slots in enumerate(sums):
                at = builder.add(builder.mul(loop.index, I64(step)), I64(row * row_stride))
                scalar = repeated(builder, builder.load(pointer(builder, left, F32, at), typ=F32))
                for vector, slot in zip(vectors, slots, strict=True):
                    builder.store(emit_fma(builder, scalar, vector, builder.load(slot)), slot)
        for row_places, slots in zip(places, sums, strict=True):
            for at, slot in zip(row_places, slots, strict=True):
                emit_store(builder, out, at, builder.load(slot))

    return emit


def panel_product(row_stride: int, step: int, adds: bool, lookahead: int = 0) -> Any:
    """A kernel for out[rows, PANEL] = left[rows, depth] @ right[depth, PANEL], or += if it `adds`.

    left[row, k] is at row * row_stride + k * step. Rows go in fours, so both need room for the count rounded up.
    """
    most, fewer, fewest = (
        register_tile(n, row_stride, step, adds, lookahead) for n in (MOST_ROWS, FEWER_ROWS, FEWEST_ROWS)
    )

    @kernel
    def product(out: int, left: int, right: int, rows: int, depth: int) -> None:
        for row in range(0, rows, MOST_ROWS):
            for column in range(0, PANEL, 2 * LANES):
                target, source = out + 4 * (row * PANEL + column), left + 4 * row * row_stride
                if rows - row > FEWER_ROWS:
                    most(target, source, right + 4 * column, depth)
                elif rows - row > FEWEST_ROWS:
                    fewer(target, source, right + 4 * column, depth)
                else:
                    fewest(target, source, right + 4 * column, depth)

    return product


def square_transposer(kind: int) -> Any:
    """Rows past `rows` repeat the last, and columns past `columns` are zero, so nothing outside is read."""

    @primitive(types.void, *[types.int64] * 5)
    def emit(builder: Any, out: Any, source: Any, stride: Any, rows: Any, columns: Any) -> None:
        last = builder.sub(rows, I64(1))
        starts = [builder.mul(llvm(builder, "llvm.smin.i64", I64, I64(row), last), stride) for row in range(LANES)]
        slots = [cgutils.alloca_once(builder, FLOATS) for _ in starts]
        with builder.if_else(builder.icmp_signed(">=", columns, I64(LANES)), likely=True) as branches:
            for branch, count in zip(branches, (None, columns), strict=True):
                with branch:
                    for start, slot in zip(starts, slots, strict=True):
                        builder.store(emit_load(builder, kind, source, start, count), slot)
        vectors, half = [builder.load(slot) for slot in slots], LANES // 2
        zips = [INTS([offset + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for offset in (0, half)]
        for _ in range(half.bit_length()):  # a perfect shuffle, done log2(LANES) times, is a transposition
            vectors = [
                builder.shuffle_vector(vectors[i], vectors[i + half], mask) for i in range(half) for mask in zips
            ]
        for column, vector in enumerate(vectors):
            emit_store(builder, out, I64(column * PANEL), vector)

    return emit


def panel_transposer(kind: int) -> Any:
    transpose, size = square_transposer(kind), ELEMENT_BYTES[kind]

    @kernel
    def transposed(out: int, source: int, first: int, stride: int, rows: int, columns: int) -> None:
        """Up to PANEL rows, from element `first`, become the columns of out[columns rounded up to LANES, PANEL]."""
        for row in range(0, PANEL, LANES):
            start = min(row, rows - 1)
            for column in range(0, columns, LANES):
                corner = source + size * (first + start * stride + column)
                transpose(out + 4 * (column * PANEL + row), corner, stride, rows - start, columns - column)

    return transposed


bfloat16_panel, float16_panel, float32_panel = map(panel_transposer, (BFLOAT16, FLOAT16, FLOAT32))


@kernel
def stored_panel(kind: int, out: int, source: int, first: int, stride: int, rows: int, columns: int) -> None:
    if kind == BFLOAT16:
        bfloat16_panel(out, source, first, stride, rows, columns)
    elif kind == FLOAT16:
        float16_panel(out, source, first, stride, rows, columns)
    else:
        float32_panel(out, source, first, stride, rows, columns)
