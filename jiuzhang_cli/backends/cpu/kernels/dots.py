"""The inner loop of decoding: dot products of a few float32 rows with stored rows, which stream from memory once."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from jiuzhang_cli.backends.cpu.encoding import BFLOAT16, FLOAT16, FLOAT32, OUTPUT_BLOCK
from jiuzhang_cli.backends.cpu.kernels.scalars import read, stack_floats, write
from jiuzhang_cli.backends.cpu.kernels.vectors import (
    ELEMENT_BYTES,
    F32,
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    emit_fma,
    emit_load,
    emit_prefetch,
    kernel,
    llvm,
    pointer,
    primitive,
)

# A tile keeps TILE_ROWS x TILE_COLUMNS sums in registers, of which AVX-512 has twice as many.
TILE_ROWS = 4 if LANES == 16 else 2
TILE_COLUMNS = 4
# Hardware prefetch stops at every page, so the stream is requested at least this far ahead.
PREFETCH_BYTES = 4096
STREAM_PREFETCH_BYTES = 1024


def four_totals(builder: Any, sums: list[Any]) -> Any:
    """The lane totals of four vectors as one short vector. Folding them together takes a third of the shuffles."""
    run = LANES
    while run > 1:
        low = [lane for lane in range(2 * LANES) if lane % run < run // 2]
        halves = (INTS(low), INTS([lane + run // 2 for lane in low]))
        pairs = zip(sums[::2], sums[1::2] or sums, strict=True)
        sums = [builder.fadd(*(builder.shuffle_vector(a, b, half) for half in halves)) for a, b in pairs]
        run //= 2
    return builder.shuffle_vector(sums[0], sums[0], ir.VectorType(I32, 4)([0, 1, 2, 3]))


def tile(kind: int, rows: int, apart: bool = False) -> Any:
    """Every sum adds in the same order whatever `rows` is, so a row's result does not depend on its neighbours.

    The stored rows are `gap` rows from each other. If they are far `apart`, each is a stream with its own prefetch.
    """

    @primitive(types.void, *[types.int64] * 7)
    def emit(
        builder: Any, out: Any, x: Any, row_count: Any, stored: Any, stored_count: Any, width: Any, gap: Any
    ) -> None:
        def starts(address: Any, wanted: int, count: Any, stride: Any) -> list[Any]:
            """Past `count`, the last row repeats, so an edge tile reads nothing outside its matrix."""
            last = builder.sub(count, I64(1))
            indexes = (llvm(builder, "llvm.smin.i64", I64, I64(index), last) for index in range(wanted))
            return [builder.add(address, builder.mul(index, stride)) for index in indexes]

        def accumulate(index: Any, count: Any = None) -> None:
            columns = [emit_load(builder, kind, start, index, count) for start in stored_rows]
            for start, row_sums in zip(x_rows, sums, strict=True):
                values = emit_load(builder, FLOAT32, start, index, count)
                for column, slot in zip(columns, row_sums, strict=True):
                    builder.store(emit_fma(builder, values, column, builder.load(slot)), slot)

        stride = builder.mul(width, I64(ELEMENT_BYTES[kind]))
        x_rows = starts(x, rows, row_count, builder.mul(width, I64(4)))
        stored_rows = starts(stored, TILE_COLUMNS, stored_count, builder.mul(stride, gap))
        sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in stored_rows] for _ in x_rows]
        ahead = builder.add(stored, builder.add(builder.mul(stride, I64(TILE_COLUMNS)), I64(PREFETCH_BYTES)))
        whole = builder.and_(width, I64(-LANES))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(LANES)) as (index, _):
            consumed = builder.mul(index, I64(TILE_COLUMNS * ELEMENT_BYTES[kind]))
            if apart:
                offset = builder.add(builder.mul(index, I64(ELEMENT_BYTES[kind])), I64(STREAM_PREFETCH_BYTES))
                for start in stored_rows:
                    emit_prefetch(builder, builder.add(start, offset), level=1)
            else:
                for line in range(0, LANES * TILE_COLUMNS * ELEMENT_BYTES[kind], 64):
                    emit_prefetch(builder, builder.add(ahead, builder.add(consumed, I64(line))))
            accumulate(index)
        with builder.if_then(builder.icmp_signed("<", whole, width), likely=False):
            accumulate(whole, builder.sub(width, whole))
        for row, row_sums in enumerate(sums):
            totals = four_totals(builder, [builder.load(slot) for slot in row_sums])
            target = pointer(builder, out, F32, I64(row * OUTPUT_BLOCK))
            builder.store(totals, builder.bitcast(target, totals.type.as_pointer()), align=4)

    return emit


def dots_of(kind: int) -> Any:
    one_row, several_rows, element_bytes = tile(kind, 1), tile(kind, TILE_ROWS), ELEMENT_BYTES[kind]

    @kernel
    def dots(out: int, x: int, rows: int, stored: int, count: int, width: int) -> None:
        """out[row, column] for up to OUTPUT_BLOCK stored rows. `out` needs room for whole tiles."""
        for column in range(0, count, TILE_COLUMNS):
            columns = stored + column * width * element_bytes
            for row in range(0, rows, TILE_ROWS):
                target = out + 4 * (row * OUTPUT_BLOCK + column)
                if rows - row == 1:
                    one_row(target, x + 4 * row * width, 1, columns, count - column, width, 1)
                else:
                    several_rows(target, x + 4 * row * width, rows - row, columns, count - column, width, 1)

    return dots


bfloat16_dots, float16_dots, float32_dots = map(dots_of, (BFLOAT16, FLOAT16, FLOAT32))
bfloat16_streams, float16_streams, float32_streams = (
    tile(kind, 1, apart=True) for kind in (BFLOAT16, FLOAT16, FLOAT32)
)
four_sums = stack_floats(TILE_COLUMNS)


@kernel
def streamed_dots(kind: int, out: int, x: int, weight: int, first: int, count: int, width: int) -> None:
    """One row with `count` stored ones, read as four distant streams: a core draws more bandwidth that way."""
    gap, sums, row_bytes = -(-count // TILE_COLUMNS), four_sums(), width * (4 if kind == FLOAT32 else 2)
    for row in range(gap):
        stored, streams = weight + (first + row) * row_bytes, -(-(count - row) // gap)
        if kind == BFLOAT16:
            bfloat16_streams(sums, x, 1, stored, streams, width, gap)
        elif kind == FLOAT16:
            float16_streams(sums, x, 1, stored, streams, width, gap)
        else:
            float32_streams(sums, x, 1, stored, streams, width, gap)
        for stream in range(streams):
            write(out, row + stream * gap, read(sums, stream))
